"""How messages' subjects and records' keys are spelt in NATS, whose permissions can only match whole words."""

import re
from collections.abc import Iterable

NAMESPACE = "dualplane"

_EMPTY = "="


def message_subject(namespace: str, sender: str, words: Iterable[str]) -> str:
    """The sender's role is part of it, so that a permission can say who may send what."""
    return ".".join([namespace, sender, *words])


def stream_name(namespace: str) -> str:
    return f"KV_{namespace}"


def key_prefix(namespace: str) -> str:
    return f"$KV.{namespace}."


def key_subject(namespace: str, key: str) -> str:
    """`KIND/NAME` is two words, `KIND` and `/NAME`, so that a permission can name a kind."""
    kind, slash, name = key.partition("/")
    return f"{key_prefix(namespace)}{escape(kind)}.{escape(slash + name)}"


def key_of(subject: str) -> str:
    return "".join(map(_unescape, subject.split(".")[2:]))


def is_first_format(subject: str) -> bool:
    """Whether it is a key of the first storage format, which had each key in one word."""
    return subject.count(".") == 2


def read_subject(namespace: str, *, imported: bool) -> str:
    """In an account without JetStream, NATS refuses the usual subject itself. So it is imported under another."""
    return f"{namespace}.read" if imported else f"$JS.API.STREAM.MSG.GET.{stream_name(namespace)}"


def escape(text: str) -> str:
    """Keys allow few characters, and '.', '*' and '>' have meanings in subjects."""
    return re.sub(rb"[^A-Za-z0-9_/-]", lambda match: b"=%02X" % match[0][0], text.encode()).decode() or _EMPTY


def _unescape(word: str) -> str:
    raw = re.sub(rb"=([0-9A-F]{2})", lambda match: bytes([int(match[1], 16)]), word.encode())
    return "" if word == _EMPTY else raw.decode(errors="replace")
