"""The keys that seal secrets. There is one for each kind of reader, so that none can open another's."""

import contextlib
import hmac
import os
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from dualplane.runtime.files.writing import make_folder, sync_path
from dualplane.runtime.service.settings import Settings
from dualplane.runtime.service.timing import wait_until
from dualplane.schemas.errors import InvalidInput, Unavailable
from dualplane.schemas.records.keys import Purpose, key_setting

KEYS_BY_ROLE: dict[str, tuple[Purpose, ...]] = {
    "gateway": ("cameras", "outputs", "jobs", "history"),
    "history": ("history",),
    "ingest": ("cameras",),
    "outputs": ("outputs", "history"),
    "runner": ("jobs",),
}
OUTPUTS_BROKER_USER = "dualplane-outputs"
HISTORY_BROKER_USER = "dualplane-history"
_LEAST_CHARACTERS = 32
_KEY_WAIT_S = 60.0
"""For a gateway that starts beside a service to make its key."""


class Keys:
    """Each comes from its setting, or else from the file that a gateway with the same `DIR` has made."""

    def __init__(self, given: Mapping[Purpose, str | None], folder: Path | None = None) -> None:
        self._given = dict(given)
        self._folder = folder

    @classmethod
    def of(cls, role: str, settings: Settings) -> Self:
        given: dict[Purpose, str | None] = {}
        for purpose in KEYS_BY_ROLE[role]:
            setting = getattr(settings, f"{purpose}_key")
            key = given[purpose] = setting.get_secret_value().strip() if setting else None
            if key is not None and len(key) < _LEAST_CHARACTERS:
                raise InvalidInput(f"{key_setting(purpose)} is too short; make one with `openssl rand -hex 32`")
        return cls(given, settings.dir / "keys")

    def find(self, purpose: Purpose) -> str | None:
        """A file is read each time, since the gateway may make it after we have started."""
        if purpose not in self._given:
            return None
        return self._given[purpose] or self._read(purpose)

    def outputs_broker_password(self) -> str | None:
        """Derived from the key that the gateway and the outputs service share, so there is no other secret to set."""
        return self._derive("outputs", b"dualplane rabbitmq login 1")

    def history_broker_password(self) -> str | None:
        return self._derive("history", b"dualplane rabbitmq login 1")

    def history_token(self) -> str | None:
        """What the history service asks of its callers."""
        return self._derive("history", b"dualplane history token 1")

    def link_key(self) -> str | None:
        """Signs the links to pictures."""
        return self._derive("history", b"dualplane picture link 1")

    def make_missing(self) -> None:
        """For the gateway, which then keeps to these keys whatever becomes of the files."""
        for purpose in self._given:
            self._given[purpose] = self.find(purpose) or self._make(purpose)

    def _derive(self, purpose: Purpose, use: bytes) -> str | None:
        key = self.find(purpose)
        return key and hmac.new(key.encode(), use, "sha256").hexdigest()

    def _read(self, purpose: Purpose) -> str | None:
        try:
            key = (self._folder / purpose).read_text(errors="replace").strip() if self._folder else ""
        except OSError:
            return None
        return key if len(key) >= _LEAST_CHARACTERS else None

    def _make(self, purpose: Purpose) -> str:
        assert self._folder
        path = self._folder / purpose
        try:
            _create_private(path, secrets.token_hex(32))
            return path.read_text().strip()
        except OSError as error:
            raise Unavailable(
                f"cannot keep a key in {path} ({error.strerror}); mend that, or set {key_setting(purpose)}"
            ) from None


async def broker_login(role: str, settings: Settings) -> tuple[str, str] | None:
    """The login that gateways make for history or outputs, to read its own queues. None if the address has one."""
    if "@" in settings.required("amqp_url"):
        return None
    keys, is_history = Keys.of(role, settings), role == "history"
    find_password = keys.history_broker_password if is_history else keys.outputs_broker_password
    await wait_until(lambda: bool(find_password()), _KEY_WAIT_S)
    if password := find_password():
        return HISTORY_BROKER_USER if is_history else OUTPUTS_BROKER_USER, password
    raise InvalidInput(f"this service needs the gateway's DUALPLANE_{role.upper()}_KEY, or its file keys/{role} in DIR")


def _create_private(path: Path, text: str) -> None:
    """On disk before anything is sealed with it. Of two gateways that share the folder, the first one's stays."""
    make_folder(path.parent, 0o700)
    with contextlib.suppress(FileNotFoundError):
        if len(path.read_text(errors="replace").strip()) < _LEAST_CHARACTERS:
            path.unlink()
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(f"{text}\n")
        draft.flush()
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
    sync_path(path.parent)
