"""The cluster's first admin token. It starts as a setting, and the store says which value is current."""

import logging
import secrets
from pathlib import Path

from dualplane.gateway.auth.access import digest
from dualplane.runtime.control.plane import Conflict
from dualplane.runtime.control.store import Store
from dualplane.runtime.files.writing import write_private
from dualplane.runtime.service.settings import Settings
from dualplane.schemas.errors import InvalidInput, Unavailable
from dualplane.schemas.records.cluster import ADMIN_TOKEN_NAME, AdminTokenRecord, check_admin_token

log = logging.getLogger(__name__)

_NONE_YET = AdminTokenRecord(name=ADMIN_TOKEN_NAME, sha256="")
_ATTEMPTS = 5


def merge_tokens(earlier: AdminTokenRecord, later: AdminTokenRecord) -> AdminTokenRecord:
    """The later one's token counts, unless it is known to have been replaced. What either has replaced stays so."""
    replaced = {*earlier.replaced, *later.replaced}
    current = next((each.sha256 for each in (later, earlier) if each.sha256 and each.sha256 not in replaced), "")
    replaced |= {earlier.sha256, later.sha256} - {current, ""}
    return AdminTokenRecord(name=ADMIN_TOKEN_NAME, sha256=current, replaced=tuple(sorted(replaced)))


def _record_of(token: str) -> AdminTokenRecord:
    return AdminTokenRecord(name=ADMIN_TOKEN_NAME, sha256=digest(token))


def _check(token: str, source: str, *, is_first: bool) -> None:
    """The first release took any value, and a cluster that has one must still start."""
    try:
        check_admin_token(token, source)
    except InvalidInput as error:
        if not (is_first and token):
            raise
        log.warning("%s, or run `dualplane token rotate-admin`", error)


class AdminToken:
    """Knows the current admin token, and replaces it.

    The gateway's folder has a copy of the hashes, so that not even a lost store brings a replaced token back.
    """

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._copy = settings.dir / "admin-token-hashes.json"
        self._known = _NONE_YET
        self._last_read: AdminTokenRecord | None = None
        self._in_clear: dict[str, str] = {}
        """By their hashes, the values that were configured or that we made, and that may be the current one."""

    def current(self) -> AdminTokenRecord:
        if (stored := self._stored) and stored is not self._last_read:
            self._known, self._last_read = merge_tokens(self._known, stored), stored
        return self._known

    async def start(self) -> None:
        """A value that the cluster has never seen replaces the current one. The store must have been read."""
        if copy := _read(self._copy):
            try:
                self._known = AdminTokenRecord.model_validate_json(copy)
            except ValueError:
                log.warning("%s is damaged, and is written anew from the store", self._copy)
        for source, token in self._configured().items():
            known = self.current()
            if digest(token) in known.replaced:
                log.info("the token in %s has been replaced, and stays invalid", source)
            elif digest(token) != known.sha256:
                _check(token, source, is_first=not known.sha256)
                self._known = merge_tokens(known, _record_of(token))
            self._in_clear[digest(token)] = token
        await self._store_current()
        self._try_to_write_files()

    async def rotate(self) -> str:
        """Call while editing."""
        token = secrets.token_hex(24)
        self._in_clear[digest(token)] = token  # First: a write that gets no answer may still have been stored.
        await self._store.put(merge_tokens(self.current(), _record_of(token)))
        self._try_to_write_files()
        return token

    async def confirm(self) -> None:
        """Raises `Conflict` unless what we know is the latest."""
        await self._store.put(self.current())

    async def reconcile(self) -> None:
        await self._store_current()
        self._write_files()

    async def _store_current(self) -> None:
        for _ in range(_ATTEMPTS):
            if self.current() == self._stored:
                return
            try:
                await self.confirm()
                await self._store.announce()
            except Conflict:
                await self._store.refresh()
        raise Unavailable("the stored admin token cannot be read; upgrade this gateway to the release of the others")

    @property
    def _stored(self) -> AdminTokenRecord | None:
        return self._store.records.of(AdminTokenRecord).get(ADMIN_TOKEN_NAME)

    def _configured(self) -> dict[str, str]:
        """By where each comes from. The setting is last, so that a new one also replaces the file's."""
        configured, file = {}, self._settings.admin_token_file
        if file and (token := _read(file)):
            configured[str(file)] = token
        if self._settings.admin_token or not configured:
            configured["DUALPLANE_ADMIN_TOKEN"] = self._settings.required("admin_token").strip()
        if self._settings.required("files_token") in configured.values():
            raise InvalidInput("the admin token is also DUALPLANE_FILES_TOKEN, which workers have; give each its own")
        return configured

    def _try_to_write_files(self) -> None:
        """A full disk must not keep a token alive. `reconcile` tries again, and reports it."""
        try:
            self._write_files()
        except Unavailable as error:
            log.warning("%s", error)

    def _write_files(self) -> None:
        known, file = self.current(), self._settings.admin_token_file
        self._in_clear = {sha256: token for sha256, token in self._in_clear.items() if sha256 not in known.replaced}
        if file and (token := self._in_clear.get(known.sha256)):
            _write(file, token)
        _write(self._copy, known.model_dump_json())


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise Unavailable(f"cannot read {path} ({error.strerror}); check its permissions") from None


def _write(path: Path, text: str) -> None:
    try:
        if _read(path) != text:
            write_private(path, text)
    except OSError as error:
        raise Unavailable(f"cannot write {path} ({error.strerror}); make room, or check its permissions") from None
