"""Keeps each converted model, so that it is built once and then needs no network."""

import os
from pathlib import Path

from dualplane.inference.catalog.entries import CATALOG
from dualplane.inference.files.hub import Progress, download
from dualplane.schemas.errors import Unavailable

_LOCK_TIMEOUT_S = 1800


def cache_dir() -> Path:
    import platformdirs

    return Path(os.environ.get("DUALPLANE_CACHE") or platformdirs.user_cache_dir("dualplane")).expanduser()


def cached_model(name: str, progress: Progress) -> Path:
    import filelock

    path = cache_dir().absolute() / "models" / f"{name}.{CATALOG[name].edition}.onnx"
    try:
        if path.is_file():
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock"), timeout=_LOCK_TIMEOUT_S):
            if not path.is_file():  # Whoever held the lock may have built it.
                _store(path, _build(name, progress))
    except filelock.Timeout:
        raise Unavailable(f"another process is still fetching {name}; wait for it, or stop it") from None
    except OSError as error:
        raise Unavailable(
            f"cannot write to {path.parent} ({error.strerror}); set DUALPLANE_CACHE to a folder with room"
        ) from None
    return path


def _build(name: str, progress: Progress) -> bytes:
    from dualplane.inference.catalog.convert import convert

    entry = CATALOG[name]
    class_names = download(entry.class_names, progress) if entry.class_names else None
    weights = download(entry.weights, progress)
    progress(f"Converting {name}", 0, None)
    data = convert(name, weights, class_names)
    progress(f"Converting {name}", len(data), len(data))
    return data


def _store(path: Path, data: bytes) -> None:
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # Before the rename, or a power cut could leave a cut-off model in place.
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
