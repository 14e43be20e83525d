"""The tokens of a cluster on this machine, made once and kept in its folder."""

import secrets
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from dualplane.cli.local.private_files import write_private
from dualplane.schemas.errors import InvalidInput


def _new_token() -> str:
    return secrets.token_hex(24)


class Tokens(BaseModel):
    version: Literal[1] = 1
    admin: str = Field(default_factory=_new_token, repr=False)
    files: str = Field(default_factory=_new_token, repr=False)


def keep_tokens(folder: Path) -> Tokens:
    path = folder / "tokens.json"
    if not path.exists():
        write_private(path, Tokens().model_dump_json())
    try:
        return Tokens.model_validate_json(path.read_bytes())
    except ValidationError:
        raise InvalidInput(f"{path} is damaged or from a newer release; delete it to get new tokens") from None
