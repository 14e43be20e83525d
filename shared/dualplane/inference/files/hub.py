"""Downloads through the Hugging Face hub's own client and cache. This adds only progress and plain errors."""

import contextlib
import errno
import io
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dualplane.schemas.errors import DualplaneError, InvalidInput, NotFound, Unavailable, one_line

Progress = Callable[[str, int, int | None], None]
"""Is told what is being done, the bytes done, and their total if it is known."""

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


@dataclass(frozen=True)
class HubFile:
    """A file in a repository on the hub."""

    repo: str
    file: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.repo}/{self.file}"


def download(wanted: HubFile, progress: Progress) -> Path:
    import huggingface_hub
    from huggingface_hub.utils.logging import set_verbosity

    # It logs every retry, and advice about tokens, straight to stderr.
    set_verbosity(logging.CRITICAL)
    bar = _bar_class(f"Downloading {wanted}", progress)
    try:
        _check_reachable(wanted)
        return Path(huggingface_hub.hf_hub_download(wanted.repo, wanted.file, revision=wanted.revision, tqdm_class=bar))
    except Exception as error:  # noqa: BLE001 - Each transport of each release raises its own types.
        raise _explain(wanted, error) from None


def _check_reachable(wanted: HubFile) -> None:
    """With no network and no cached copy, the client would retry in silence for over 20 seconds."""
    import huggingface_hub
    from huggingface_hub.constants import HF_HUB_ETAG_TIMEOUT
    from huggingface_hub.errors import HfHubHTTPError

    if isinstance(huggingface_hub.try_to_load_from_cache(wanted.repo, wanted.file, revision=wanted.revision), str):
        return
    url = huggingface_hub.hf_hub_url(wanted.repo, wanted.file, revision=wanted.revision)
    with contextlib.suppress(HfHubHTTPError):  # Any answer will do; the download retries or reports it.
        huggingface_hub.get_hf_file_metadata(url, timeout=HF_HUB_ETAG_TIMEOUT)


def _explain(wanted: HubFile, error: Exception) -> DualplaneError:
    from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError

    if isinstance(error, HFValidationError):
        return InvalidInput(f"{wanted.repo!r} is not a repository's name; write hf:OWNER/REPO/FILE.onnx")
    if isinstance(error, RemoteEntryNotFoundError):
        return NotFound(f"{wanted.repo} on the hub has no file {wanted.file}; check the name and its folders")
    # Some refusals come wrapped in "not in the local cache".
    cause = error.__cause__ or error
    responses = [getattr(each, "response", None) for each in (error, cause)]
    if any(response is not None and response.status_code in (401, 403, 404) for response in responses):
        return NotFound(f"the hub does not offer {wanted}; check the name, or set HF_TOKEN if it is private")
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return Unavailable(f"cannot store {wanted} ({error.strerror}); set HF_HOME to a writable folder with room")
    return Unavailable(
        f"cannot download {wanted} from the Hugging Face hub ({one_line(cause, 120)}); "
        "check the network, or use a local ONNX file"
    )


def _bar_class(what: str, progress: Progress) -> Any:
    """The client reports progress only to a tqdm class. This one draws nothing and passes the counts on."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True, "file": io.StringIO()})  # type: ignore[no-untyped-call]
            self._done = options.get("initial", 0)
            progress(what, self._done, self.total)

        def update(self, n: float | None = 1) -> None:
            self._done += int(n or 0)
            progress(what, self._done, self.total)

        def update_transfer(self, n: float | None = 1) -> None:
            """Without this method the client opens a second bar, for the bytes on the wire."""

    return Bar
