"""Seals the secret fields of records, and opens them for their readers.

A sealed value is its version in one byte, a random nonce of 12, and the fields as padded msgpack under AES-256-GCM.
It opens only under the name that it was sealed for, so it cannot be moved to another camera, output or job.
"""

import secrets
from typing import NamedTuple, TypeVar

import msgpack
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from dualplane.policy.cluster.secret_fields import Fields, secret_fields
from dualplane.runtime.control.keys import Keys
from dualplane.schemas.codec import Value
from dualplane.schemas.control.jobs import JobAssignment
from dualplane.schemas.control.messages import StreamAssignment
from dualplane.schemas.errors import Refused
from dualplane.schemas.records.cluster import OutputRecord, StreamRecord
from dualplane.schemas.records.jobs import JobRecord
from dualplane.schemas.records.keys import Purpose, no_key, wrong_key

V = TypeVar("V", bound=Value)

_VERSION = b"\x01"
_NONCE_BYTES = 12
_PADDED_TO_BYTES = 128  # Or the size would tell a password's length.


class CannotOpen(Refused):
    """This service lacks the key that a secret was sealed with."""


class _Layout(NamedTuple):
    """Which key seals a kind of record, and which of its fields have its name and its secrets."""

    purpose: Purpose
    name_field: str
    spec_field: str


_LAYOUTS: dict[type[Value], _Layout] = {
    StreamRecord: _Layout("cameras", "name", "spec"),
    StreamAssignment: _Layout("cameras", "stream", "spec"),
    OutputRecord: _Layout("outputs", "name", "spec"),
    JobRecord: _Layout("jobs", "name", "work"),
    JobAssignment: _Layout("jobs", "job", "work"),
}


def has_clear_secrets(holder: Value) -> bool:
    layout = _LAYOUTS.get(type(holder))
    if layout is None or getattr(holder, "sealed", None) is not None:
        return False
    secret, _ = secret_fields(getattr(holder, layout.spec_field))
    return bool(secret)


def seal(holder: V, keys: Keys) -> V:
    """One that is sealed already stays as it is, so an edit loses nothing that we cannot open."""
    if not has_clear_secrets(holder):
        return holder
    purpose, name_field, spec_field = _LAYOUTS[type(holder)]
    spec, nonce = getattr(holder, spec_field), secrets.token_bytes(_NONCE_BYTES)
    secret, placeholders = secret_fields(spec)
    ciphertext = _cipher(keys, purpose).encrypt(nonce, _padded(secret), getattr(holder, name_field).encode())
    return holder.model_copy(
        update={spec_field: spec.model_copy(update=placeholders), "sealed": _VERSION + nonce + ciphertext}
    )


def unseal(holder: V, keys: Keys) -> V:
    """As it was before it was sealed. Raises `CannotOpen`."""
    sealed: bytes | None = getattr(holder, "sealed", None)
    if sealed is None:
        return holder
    purpose, name_field, spec_field = _LAYOUTS[type(holder)]
    if not sealed.startswith(_VERSION):
        raise CannotOpen("its secrets were sealed by a later release; upgrade dualplane")
    nonce, ciphertext = sealed[1 : 1 + _NONCE_BYTES], sealed[1 + _NONCE_BYTES :]
    try:
        secret, _ = msgpack.unpackb(
            _cipher(keys, purpose).decrypt(nonce, ciphertext, getattr(holder, name_field).encode())
        )
    except (InvalidTag, ValueError):
        raise CannotOpen(wrong_key(purpose)) from None
    return holder.model_copy(update={spec_field: getattr(holder, spec_field).model_copy(update=secret), "sealed": None})


def _cipher(keys: Keys, purpose: Purpose) -> AESGCM:
    if (key := keys.find(purpose)) is None:
        raise CannotOpen(no_key(purpose))
    return AESGCM(HKDF(SHA256(), 32, salt=None, info=f"dualplane sealed {purpose} 1".encode()).derive(key.encode()))


def _padded(secret: Fields) -> bytes:
    padding = bytes(-len(msgpack.packb([secret, b""])) % _PADDED_TO_BYTES)
    packed: bytes = msgpack.packb([secret, padding])
    return packed
