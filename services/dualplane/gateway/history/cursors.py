"""The cursors that callers get. Pure.

They are encrypted, since the history numbers all tenants' events together, and the numbers would tell how many the
others have.
"""

import base64
import hmac
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from dualplane.schemas.errors import InvalidInput

_PREFIX = "c"
"""So that none starts with a dash, like a flag."""


class PageCursor(NamedTuple):
    """Where the next page starts."""

    asked_at_ms: int
    """Of the first page, so that `2h` or `today` means the same on every page."""
    position: str


def write_cursor(cursor: PageCursor, key: str, streams: str) -> str:
    sealed = _cipher(key).encrypt(cursor.asked_at_ms.to_bytes(6) + cursor.position.encode(), [streams.encode()])
    return _PREFIX + base64.urlsafe_b64encode(sealed).decode().rstrip("=")


def read_cursor(text: str, key: str, streams: str) -> PageCursor:
    try:
        sealed = base64.urlsafe_b64decode(text.strip().removeprefix(_PREFIX) + "==")
        opened = _cipher(key).decrypt(sealed, [streams.encode()])
    except (ValueError, InvalidTag):
        raise InvalidInput(
            "cursor: it is not from these streams' events; give the `next` of the page before, and the same filters"
        ) from None
    return PageCursor(int.from_bytes(opened[:6]), opened[6:].decode())


def _cipher(key: str) -> AESSIV:
    return AESSIV(hmac.digest(key.encode(), b"dualplane cursor 1", "sha256"))
