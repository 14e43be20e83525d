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
    second_spec_field: str | None = None
    """It may be None. Its secrets are sealed among the others, under its name."""


_LAYOUTS: dict[type[Value], _Layout] = {
    StreamRecord: _Layout("cameras", "name", "spec", "declared"),
    StreamAssignment: _Layout("cameras", "stream", "spec"),
    OutputRecord: _Layout("outputs", "name", "spec"),
    JobRecord: _Layout("jobs", "name", "work"),
    JobAssignment: _Layout("jobs", "job", "work"),
}


def has_clear_secrets(holder: Value) -> bool:
    layout = _LAYOUTS.get(type(holder))
    if layout is None or getattr(holder, "sealed", None) is not None:
        return False
    secret, _ = _take_secrets(holder, layout)
    return bool(secret)


def seal(holder: V, keys: Keys) -> V:
    """One that is sealed already stays as it is, so an edit loses nothing that we cannot open."""
    if not has_clear_secrets(holder):
        return holder
    layout, nonce = _LAYOUTS[type(holder)], secrets.token_bytes(_NONCE_BYTES)
    secret, specs = _take_secrets(holder, layout)
    name = getattr(holder, layout.name_field).encode()
    ciphertext = _cipher(keys, layout.purpose).encrypt(nonce, _padded(secret), name)
    return holder.model_copy(update=specs | {"sealed": _VERSION + nonce + ciphertext})


def unseal(holder: V, keys: Keys) -> V:
    """As it was before it was sealed. Raises `CannotOpen`."""
    sealed: bytes | None = getattr(holder, "sealed", None)
    if sealed is None:
        return holder
    purpose, name_field, spec_field, second = _LAYOUTS[type(holder)]
    if not sealed.startswith(_VERSION):
        raise CannotOpen("its secrets were sealed by a later release; upgrade dualplane")
    nonce, ciphertext = sealed[1 : 1 + _NONCE_BYTES], sealed[1 + _NONCE_BYTES :]
    try:
        secret, _ = msgpack.unpackb(
            _cipher(keys, purpose).decrypt(nonce, ciphertext, getattr(holder, name_field).encode())
        )
    except (InvalidTag, ValueError):
        raise CannotOpen(wrong_key(purpose)) from None
    by_field = {second: secret.pop(second)} if second and second in secret else {}
    by_field[spec_field] = secret
    specs = {field: getattr(holder, field).model_copy(update=values) for field, values in by_field.items()}
    return holder.model_copy(update=specs | {"sealed": None})


def _take_secrets(holder: Value, layout: _Layout) -> tuple[Fields, Fields]:
    """What is to be sealed, and by their fields the specs that are stored in its place."""
    secret: Fields = {}
    specs: Fields = {}
    for field in filter(None, (layout.spec_field, layout.second_spec_field)):
        values, placeholders = secret_fields(spec := getattr(holder, field))
        if values:
            secret |= values if field == layout.spec_field else {field: values}
            specs[field] = spec.model_copy(update=placeholders)
    return secret, specs


def _cipher(keys: Keys, purpose: Purpose) -> AESGCM:
    if (key := keys.find(purpose)) is None:
        raise CannotOpen(no_key(purpose))
    return AESGCM(HKDF(SHA256(), 32, salt=None, info=f"dualplane sealed {purpose} 1".encode()).derive(key.encode()))


def _padded(secret: Fields) -> bytes:
    padding = bytes(-len(msgpack.packb([secret, b""])) % _PADDED_TO_BYTES)
    packed: bytes = msgpack.packb([secret, padding])
    return packed
