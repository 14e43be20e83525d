"""Broker addresses: one URL, or several separated by commas. Each of RabbitMQ's is a lane, and may have options."""

import contextlib
import re
from collections import defaultdict
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError
from yarl import URL

from dualplane.schemas.errors import InvalidInput, first_mistake, suggest
from dualplane.schemas.names import PlainName

DEFAULT_PORT = 8470
"""The gateway's."""
DEFAULT_BROKER = "rabbitmq"
MAX_LANES = 32

_LOCAL_OPTIONS = ("via", "mbps")
_DEFAULT_PORTS = {"amqp": 5672, "amqps": 5671}


class LaneOptions(BaseModel, frozen=True, allow_inf_nan=False):
    """The query options of a lane's URL."""

    via: Annotated[str, Field(min_length=1)] | None = None
    """The local interface or address that its connections are bound to."""
    connections: Annotated[int, Field(ge=1, le=32)] = 1
    mbps: Annotated[float, Field(gt=0)] | None = None
    broker: PlainName = DEFAULT_BROKER
    """Lanes with the same name lead to the same queues: one node, or the nodes of one cluster."""


def without_credentials(urls: str) -> str:
    """Safe to show, even when the URL is so malformed that a parser would take the password for a host."""
    return ",".join(re.sub(r"^(\w+://)?.*@", r"\1", url.strip()) for url in re.split(r",(?=\s*\w+://)", urls))


def parse_urls(urls: str, variable: str = "DUALPLANE_AMQP_URL") -> list[URL]:
    with contextlib.suppress(ValueError):
        parsed = [URL(url.strip()) for url in urls.split(",")]
        if len(parsed) > MAX_LANES:
            raise InvalidInput(f"{variable} has {len(parsed)} addresses; keep to {MAX_LANES}")
        if all(url.scheme in _DEFAULT_PORTS and url.host for url in parsed):
            return parsed
    login = "USER:PASSWORD@" if variable == "DUALPLANE_AMQP_URL" else ""
    raise InvalidInput(f"the broker's address must read amqp://{login}HOST:PORT; check {variable}")


def host_and_port(url: URL) -> tuple[str, int]:
    return url.host or "", url.port or _DEFAULT_PORTS[url.scheme]


def options_of(url: URL) -> LaneOptions:
    if unknown := next((key for key in url.query if key not in LaneOptions.model_fields), None):
        # Without echoing it: a `?` in a password that was not percent-encoded ends up here.
        raise InvalidInput(f"a lane has an unknown option; {suggest(unknown, LaneOptions.model_fields)}")
    try:
        return LaneOptions.model_validate(dict(url.query))
    except ValidationError as error:
        raise InvalidInput(f"a lane has a bad option, {first_mistake(error)}") from None


def by_broker(urls: str, variable: str = "DUALPLANE_AMQP_URL") -> dict[str, str]:
    """Each broker's URLs, by the broker's name."""
    grouped = defaultdict[str, list[str]](list)
    for url in parse_urls(urls, variable):
        grouped[options_of(url).broker].append(str(url))
    return {broker: ",".join(grouped[broker]) for broker in sorted(grouped)}


def admin_urls_of(broker: str, admin_urls: str) -> str:
    with contextlib.suppress(ValueError):
        parsed = [URL(url.strip()) for url in admin_urls.split(",")]
        if own := [str(url.with_query(None)) for url in parsed if url.query.get("broker", DEFAULT_BROKER) == broker]:
            return ",".join(own)
    named = "" if broker == DEFAULT_BROKER else f"?broker={broker}"
    raise InvalidInput(f"DUALPLANE_AMQP_ADMIN_URL has no address for {broker}; add http://HOST:PORT{named}")


def apply_lanes(urls: str, lanes: str | None) -> str:
    """`lanes` instead of `urls`, each with its broker's credentials."""
    if not lanes:
        return urls
    logins = {options_of(url).broker: url for url in parse_urls(urls)}
    chosen = [(url, options_of(url).broker) for url in parse_urls(lanes, "DUALPLANE_LANES")]
    # A worker or a subscriber that left one out would never see what goes through it.
    if {broker for _, broker in chosen} != set(logins):
        names = ", ".join(f"broker={name}" for name in sorted(logins))
        raise InvalidInput(f"DUALPLANE_LANES must have a lane to each of the cluster's brokers, and no other: {names}")
    if any(url.scheme == "amqp" and logins[name].scheme == "amqps" for url, name in chosen):
        raise InvalidInput("the cluster uses TLS, so write amqps:// in DUALPLANE_LANES")
    return ",".join(str(url.with_user(logins[name].user).with_password(logins[name].password)) for url, name in chosen)


def shareable_urls(urls: str) -> str:
    """Without the credentials, and without what holds only on this box."""
    parts = [url.partition("?") for url in without_credentials(urls).split(",")]
    kept = [(base, [each for each in query.split("&") if each and not _is_local(each)]) for base, _, query in parts]
    return ",".join(f"{base}?{'&'.join(options)}" if options else base for base, options in kept)


def _is_local(option: str) -> bool:
    return option.partition("=")[0] in _LOCAL_OPTIONS
