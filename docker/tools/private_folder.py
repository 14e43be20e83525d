"""Fills a volume with files that one user alone can read. Needs root."""

import os
from collections.abc import Mapping
from pathlib import Path

DUALPLANE_UID = 10001


def fill(folder: Path, uid: int, files: Mapping[str, str]) -> None:
    """Containers may be reading the folder, so each file appears whole."""
    os.chown(folder, uid, uid)
    folder.chmod(0o700)
    for name, text in files.items():
        partial = folder / f".{name}.partial"
        with open(partial, "w", opener=lambda path, flags: os.open(path, flags, 0o400)) as file:
            file.write(text)
            file.flush()
            os.fchown(file.fileno(), uid, uid)
            os.fsync(file.fileno())
        partial.replace(folder / name)
    for stale in folder.iterdir():
        if stale.name not in files:
            stale.unlink()
    names = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(names)  # Or a power cut could take back a secret that is already in use.
    finally:
        os.close(names)
