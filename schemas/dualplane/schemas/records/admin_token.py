"""The cluster's first admin token: what is stored of it, and what makes a value good enough."""

import re
from typing import ClassVar

from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.records.base import Record

ADMIN_TOKEN_NAME = "first"

_LEAST_CHARACTERS = 16
_LEAST_DIFFERENT = 6
# What a browser accepts as a WebSocket's subprotocol, which is how the dashboard sends it.
_ALLOWED = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")


class AdminTokenRecord(Record):
    """The hash of the cluster's first admin token. There is one such record."""

    kind: ClassVar[str] = "admin_token"
    sha256: str
    replaced: tuple[str, ...] = ()
    """The hashes of its earlier values, which never count again, even if a gateway is still set to one."""


def check_admin_token(token: str, source: str) -> None:
    """`source` says where the value comes from."""
    if not token:
        fault = "is empty"
    elif len(token) < _LEAST_CHARACTERS or len(set(token)) < _LEAST_DIFFERENT:
        fault = f"is too easy to guess: it needs {_LEAST_CHARACTERS} characters, {_LEAST_DIFFERENT} of them different"
    elif not _ALLOWED.fullmatch(token):
        fault = "has a character that a browser cannot send, such as a space, '/' or '='"
    else:
        return
    raise InvalidInput(f"the admin token in {source} {fault}; make one with `openssl rand -hex 24`")
