"""Writes files that survive a power cut, and files that hold secrets. These calls block."""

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


def move_into_place(temporary: Path, target: Path) -> None:
    """Afterwards `target` is there and whole."""
    sync_path(temporary)
    temporary.replace(target)
    sync_path(target.parent)


def write_private(path: Path, text: str) -> None:
    """Replaces the file in one step, with one that only its owner can read."""
    make_folder(path.parent, 0o700)
    temporary = path.with_name(f"{path.name}.new")
    with os.fdopen(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(text.encode())
    move_into_place(temporary, path)
