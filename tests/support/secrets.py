"""Looks for marked secrets in files, in every form that they might be kept in."""

import base64
import contextlib
import hashlib
from urllib.parse import quote, quote_plus

from dualplane.runtime.control.keys import KEYS_BY_ROLE, Keys
from dualplane.runtime.control.store import Store

KEYS = Keys({purpose: purpose * 8 for purpose in KEYS_BY_ROLE["gateway"]})


def forms(secret):
    raw = secret.encode()
    yield from (raw, raw.hex().encode(), quote(secret, safe="").encode(), quote_plus(secret).encode())
    for shift in range(3):  # It may start anywhere in what was encoded.
        whole = raw[shift:][: (len(raw) - shift) // 3 * 3]
        yield from (base64.b64encode(whole), base64.urlsafe_b64encode(whole))
    for digest in (hashlib.md5(raw), hashlib.sha1(raw), hashlib.sha256(raw)):
        yield from (digest.digest(), digest.hexdigest()[:16].encode())


def found_in(data, secrets):
    return {secret for secret in secrets if any(form in data for form in forms(secret))}


def leaks(folder, secrets):
    """By file, those that it holds."""
    found = {}
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            if path.is_file() and (held := found_in(path.read_bytes(), secrets)):
                found[str(path.relative_to(folder))] = held
    return found


async def opened_records(local):
    """Those of a cluster in memory, as its gateway has them."""
    await (control := local.control()).connect()
    await (store := Store(control, Keys.of("gateway", local._settings))).refresh()
    await control.close()
    return store.records
