"""Files that hold secrets."""

import os
from pathlib import Path

from dualplane.runtime.durable_files import make_folder, move_into_place


def write_private(path: Path, text: str) -> None:
    """Replaces the file in one step, with one that only its owner can read."""
    make_folder(path.parent, 0o700)
    draft = path.with_name(f"{path.name}.new")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(text.encode())
    move_into_place(draft, path)
