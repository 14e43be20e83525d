"""File operations whose result survives a power cut. They block."""

import os
from pathlib import Path


def sync_path(path: Path) -> None:
    """For a folder, this syncs the names in it. A new file is lost without that."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path, mode: int = 0o777) -> None:
    """With any parents that it lacks."""
    if not folder.is_dir():
        if not folder.parent.exists():
            make_folder(folder.parent)
        folder.mkdir(mode, exist_ok=True)
        sync_path(folder.parent)


def move_into_place(draft: Path, target: Path) -> None:
    """Afterwards `target` is there and whole."""
    sync_path(draft)
    draft.replace(target)
    sync_path(target.parent)
