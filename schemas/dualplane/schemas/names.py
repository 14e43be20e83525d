"""Names of tenants, models, streams and subscriptions, and patterns over stream names."""

import re
import unicodedata
from collections.abc import Callable
from typing import Annotated

from pydantic import AfterValidator

from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.limits import MAX_NAME_CHARACTERS
from dualplane.schemas.refusals import named_character, pattern_advice

DEFAULT_TENANT = "default"
INTERNAL_PREFIX = "~"
"""Starts the name of a stream that the cluster keeps for itself. Users cannot type one."""

_JOB_PREFIX = f"{INTERNAL_PREFIX}job:"
_PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
_MAX_PLAIN_CHARACTERS = 63
_FORM = "write TENANT/NAME, or only NAME"
_EVENTS = "events."
_MAX_ROUTING_KEY_BYTES = 255 - len(_EVENTS)


def plain_name(text: str) -> str:
    """Checks the name of a tenant or a model."""
    if not _PLAIN_NAME.fullmatch(text):
        advice = pattern_advice(_PLAIN_NAME.pattern, unicodedata.normalize("NFC", text))
        raise ValueError(f"the name {_shown(text)} {advice}")
    _check_length(text, _MAX_PLAIN_CHARACTERS)
    return text


def scoped_name(text: str) -> str:
    """`TENANT/NAME` of a stream or a subscription. A bare name belongs to the default tenant."""
    tenant, name = _parts(text)
    if "*" in name:
        raise ValueError(f"{text!r} contains '*', which only patterns may")
    return f"{plain_name(tenant)}/{name}"


def stream_pattern(text: str) -> str:
    """Like a scoped name, with `*` for any text in the name, or for any tenant. `*` alone is every stream."""
    tenant, name = _parts("*/*" if text == "*" else text)
    return f"{tenant if tenant == '*' else plain_name(tenant)}/{name}"


def subscription_name(tenant: str, durable: str) -> str:
    """`durable` may be written with or without its tenant."""
    return checked(scoped_name, f"{tenant}/{durable.removeprefix(f'{tenant}/')}")


def checked(check: Callable[[str], str], text: str) -> str:
    """Runs one of the checks above outside a pydantic model."""
    try:
        return check(text)
    except ValueError as error:
        raise InvalidInput(str(error)) from None


def _parts(text: str) -> tuple[str, str]:
    # Normalised, so that an accent typed on macOS and on Linux names the same stream.
    tenant, slash, name = unicodedata.normalize("NFC", text).partition("/")
    if not slash:
        tenant, name = DEFAULT_TENANT, tenant
    _check_length(name, MAX_NAME_CHARACTERS)
    if fault := _fault_of(name):
        raise ValueError(f"the name {_shown(text)} {fault}")
    return tenant, name


def _fault_of(name: str) -> str | None:
    if not name.isprintable():
        hidden = next(character for character in name if not character.isprintable())
        return f"cannot have {named_character(hidden)}; type it again without that"
    if (size := len(routing_key(f"/{name}").encode())) > _MAX_ROUTING_KEY_BYTES:
        counted = "an accented letter takes 2 or more, and '.', '#' and '%' take 3"
        return f"takes {size} bytes ({counted}); shorten it to {_MAX_ROUTING_KEY_BYTES}"
    faults = {
        f"has nothing where the name belongs; {_FORM}": not name,
        "cannot be only one or two dots; choose another": name in (".", ".."),
        f"has more than one '/'; {_FORM}": "/" in name,
        "cannot start or end with a space; remove that": name != name.strip(),
        f"cannot start with '{INTERNAL_PREFIX}'; remove that": name.startswith(INTERNAL_PREFIX),
    }
    return next((fault for fault, applies in faults.items() if applies), None)


def _check_length(name: str, most: int) -> None:
    if len(name) > most:
        raise ValueError(f"the name {_shown(name)} has {len(name)} characters; use at most {most}")


def _shown(text: str) -> str:
    return repr(text if len(text) <= _MAX_PLAIN_CHARACTERS else f"{text[:40]}...")


def tenant_of(scoped: str) -> str:
    return scoped.partition("/")[0]


def name_of(scoped: str) -> str:
    return scoped.partition("/")[2]


def is_internal(stream: str) -> bool:
    return name_of(stream).startswith(INTERNAL_PREFIX)


def job_stream(tenant: str, job: str) -> str:
    return f"{tenant}/{_JOB_PREFIX}{job}"


def job_of(stream: str) -> str | None:
    return name_of(stream).removeprefix(_JOB_PREFIX) if name_of(stream).startswith(_JOB_PREFIX) else None


def matches(pattern: str, stream: str) -> bool:
    if tenant_of(pattern) not in ("*", tenant_of(stream)) or is_internal(stream) != is_internal(pattern):
        return False
    # By hand, because a regular expression with many stars can take exponential time.
    first, *rest = name_of(pattern).split("*")
    name = name_of(stream)
    if not rest or not name.startswith(first):
        return name == first and not rest
    name = name.removeprefix(first)
    for piece in rest[:-1]:
        if piece not in name:
            return False
        name = name[name.index(piece) + len(piece) :]
    return name.endswith(rest[-1])


def routing_key(stream: str) -> str:
    """The stream's name as one word of an AMQP topic. Internal streams get two, to stay out of `*`."""
    word = name_of(stream).replace("%", "%25").replace(".", "%2E").replace("#", "%23")
    if job_of(stream):
        return f"job.{word}"
    return f"internal.{word}" if is_internal(stream) else word


def events_key(key: str) -> str:
    """The same route, for only those results that have an event."""
    return _EVENTS + key


def is_partial(pattern: str) -> bool:
    """Whether it may match several of a tenant's streams, but not all."""
    return "*" in name_of(pattern) and bool(name_of(pattern).strip("*"))


def binding_key(pattern: str) -> str:
    """The one key that covers the pattern. Topics match whole words only, so for a partial one it covers more."""
    if "*" not in name_of(pattern):
        return routing_key(pattern)
    return "internal.*" if is_internal(pattern) else "*"


PlainName = Annotated[str, AfterValidator(plain_name)]
ScopedName = Annotated[str, AfterValidator(scoped_name)]
Pattern = Annotated[str, AfterValidator(stream_pattern)]
