"""The tokens of a cluster on this machine, made once and kept in its folder."""

import os
import secrets
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from dualplane.runtime.files.writing import write_private
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.records.cluster import check_admin_token


def new_token() -> str:
    return secrets.token_hex(24)


class TokensFile(BaseModel):
    """What `tokens.json` holds."""

    version: Literal[1, 2] = 2
    admin: str | None = Field(default=None, repr=False)
    """Only in version 1. It now has a file of its own, which the gateway rewrites when it is replaced."""
    files: str = Field(default_factory=new_token, repr=False)


def admin_token_file(folder: Path) -> Path:
    return folder / "admin.token"


def given_admin_token() -> str | None:
    token = os.environ.get("DUALPLANE_ADMIN_TOKEN")
    if token is not None:
        check_admin_token(token := token.strip(), "DUALPLANE_ADMIN_TOKEN")
    return token


def keep_tokens(folder: Path, given_admin: str | None) -> TokensFile:
    path, admin_file = folder / "tokens.json", admin_token_file(folder)
    try:
        stored = TokensFile.model_validate_json(path.read_bytes()) if path.exists() else None
    except ValidationError:
        raise InvalidInput(f"{path} is damaged or from a newer release; delete it to get new tokens") from None
    if not (admin_file.exists() and admin_file.read_bytes().strip()):
        # An earlier release's first, so that the gateway knows it as the one that a given token replaces.
        write_private(admin_file, (stored and stored.admin) or given_admin or new_token())
    tokens = TokensFile(files=stored.files) if stored else TokensFile()
    if tokens != stored:
        write_private(path, tokens.model_dump_json(exclude_none=True))
    return tokens
