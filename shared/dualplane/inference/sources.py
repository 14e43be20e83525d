"""From a model's `source` to one ONNX file on this machine. Importing this needs only the base install."""

import hashlib
import re
from pathlib import Path

from dualplane.inference.catalog.models import CATALOG, cached_model
from dualplane.inference.files.hub import HubFile, Progress, download
from dualplane.schemas.errors import InvalidInput, NotFound, suggest

__all__ = ["CATALOG", "Progress", "fetch_model", "is_local", "sha256_of"]

_HUB_PREFIX = "hf:"
_FORMS = "an ONNX file, hf:OWNER/REPO/FILE.onnx or a catalog name"


def is_local(source: str) -> bool:
    """Whether the source is written as a path. A bare word is taken for a catalog name, known or not."""
    if source in CATALOG or source.startswith(_HUB_PREFIX):
        return False
    return bool(re.search(r"[/\\]|\.[A-Za-z]\w*$", source))


def fetch_model(source: str, base: Path = Path(), progress: Progress | None = None) -> Path:
    """Blocks while it downloads or converts. A relative path starts at `base`."""
    progress = progress or (lambda what, done, total: None)
    if not (source in CATALOG or source.startswith(_HUB_PREFIX) or is_local(source)):
        raise NotFound(f"the catalog has no model {source!r}, and a file needs a path; {suggest(source, CATALOG)}")
    try:
        if source in CATALOG:
            return cached_model(source, progress)
        path = _local_file(source, base) if is_local(source) else download(_hub_file(source), progress)
        from dualplane.inference.files.onnx_file import check_onnx_file
    except ModuleNotFoundError as error:
        raise InvalidInput(
            f"fetching a model needs the package {error.name}; install dualplane[cpu] or dualplane[gpu]"
        ) from None
    check_onnx_file(path)
    return path


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hub_file(source: str) -> HubFile:
    parts = source.removeprefix(_HUB_PREFIX).split("/")
    if len(parts) < 3 or {"", ".", ".."} & set(parts) or not parts[-1].lower().endswith(".onnx"):
        raise InvalidInput(f"{source!r} does not name an ONNX file on the hub; write hf:OWNER/REPO/FILE.onnx")
    return HubFile("/".join(parts[:2]), "/".join(parts[2:]))


def _local_file(source: str, base: Path) -> Path:
    if "://" in source:
        raise InvalidInput(f"a model's source cannot be a URL; give {_FORMS}")
    try:
        path = base / Path(source).expanduser()
        if path.is_dir():
            raise InvalidInput(f"{path} is a folder; name the ONNX file in it")
        if not path.is_file():
            raise NotFound(f"there is no model file {path}; give {_FORMS}")
    except (OSError, RuntimeError) as error:
        raise NotFound(f"cannot look for {source!r} ({error}); check the path") from None
    return path
