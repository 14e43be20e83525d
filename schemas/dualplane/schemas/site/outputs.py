"""Where events go: webhooks and MQTT brokers."""

import base64
import operator
import re
from typing import Annotated, Literal, NamedTuple, Self
from urllib.parse import unquote, urlsplit, urlunsplit

from pydantic import Field, field_validator, model_validator

from dualplane.schemas.codec import Value
from dualplane.schemas.names import PlainName
from dualplane.schemas.site.schedules import Cooldown, Schedule
from dualplane.schemas.site.secrets import Secret
from dualplane.schemas.units import DAY_S, Seconds

EventType = Literal["enter", "leave", "dwell", "cross", "camera"]

DEFAULT_TOPIC = "dualplane"

_PORTS = {"http": 80, "https": 443, "mqtt": 1883, "mqtts": 8883}
_KEY_PREFIX = "whsec_"
_TYPES_WITH = {
    "zones": ("enter", "leave", "dwell"),
    "lines": ("cross",),
    "labels": ("enter", "leave", "dwell", "cross"),
}


class Endpoint(NamedTuple):
    """An output's URL, taken apart."""

    url: str
    """Without credentials, though its path may still hold a token."""
    host: str
    port: int
    is_mqtt: bool
    is_tls: bool
    username: str | None
    password: str | None


def parse_endpoint(url: str) -> Endpoint:
    """Its errors repeat no part of the URL."""
    form = "not a valid URL; write https://HOST/PATH or mqtt://HOST:PORT, and put any login in username and password"
    try:
        parts = urlsplit(url.strip())
        port, host = parts.port, (parts.hostname or "").encode("idna").decode()
    except ValueError:
        raise ValueError(form) from None
    is_host = re.fullmatch(r"[\w.:%-]+", host) and port != 0
    if parts.scheme not in _PORTS or not is_host or not url.strip().isprintable():
        raise ValueError(form)
    is_mqtt, rest = parts.scheme.startswith("mqtt"), parts.path + parts.query + parts.fragment
    if "@" in rest and (is_mqtt or ":" in parts.netloc or parts.fragment):
        raise ValueError("an '@' comes after the host; put a login in username and password, or write it as %40")
    if is_mqtt and rest.strip("/"):
        raise ValueError("an MQTT address has no path; put the prefix in topic")
    bare = urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], parts.path, parts.query, ""))
    username, password = (part and unquote(part) for part in (parts.username, parts.password))
    return Endpoint(bare, host, port or _PORTS[parts.scheme], is_mqtt, parts.scheme.endswith("s"), username, password)


def signing_key(secret: str) -> bytes:
    if not secret.startswith(_KEY_PREFIX):
        return secret.encode()
    encoded = secret.removeprefix(_KEY_PREFIX).rstrip("=")
    try:
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        raise ValueError(f"after {_KEY_PREFIX}, the secret must be base64; copy it again") from None


class OutputSpec(Value):
    """A webhook or an MQTT broker, and what it is sent."""

    url: Secret = Field(repr=False)
    """`http://` or `https://` for a webhook, `mqtt://` or `mqtts://` for an MQTT broker."""
    streams: str = "*"
    """A pattern over the names of the tenant's streams."""
    events: tuple[EventType, ...] = ()
    """Only these types. By default, all."""
    zones: Annotated[tuple[PlainName, ...], Field(max_length=1000)] = ()
    """Only events in the zones of these names."""
    lines: Annotated[tuple[PlainName, ...], Field(max_length=1000)] = ()
    """Only crossings of the lines of these names. With `zones`, an event may be of either."""
    labels: Annotated[tuple[str, ...], Field(max_length=1000)] = ()
    """Only events of objects with these labels."""
    schedule: Schedule | None = None
    """Only what happens at these times of the week, in the site's time zone."""
    cooldown: Cooldown | None = None
    """After an event is sent, none of the same stream, zone or line and type is sent for so long."""
    send: Literal["events", "results"] = "events"
    """`results` sends whole results: every one, or with a filter those that have such an event."""
    picture: Literal["link", "inline", "none"] = "link"
    """How an event's picture is sent: as a signed link, or as the link and the JPEG in base64."""
    link_expires: Annotated[Seconds, Field(ge=10, le=366 * DAY_S)] = DAY_S
    """For how long after it is sent a link opens its picture."""
    secret: Secret | None = Field(None, repr=False)
    """Signs a webhook's requests."""
    username: str | None = None
    password: Secret | None = Field(None, repr=False)
    topic: Annotated[str, Field(max_length=200)] | None = None
    """What each MQTT topic starts with. By default, `dualplane`."""
    picture_topic: Annotated[str, Field(max_length=200)] | None = None
    """Also publish each event's picture as a bare JPEG, on topics that start with this."""

    @property
    def endpoint(self) -> Endpoint:
        """With the login, wherever it was written. Only for a spec whose variables have been read."""
        assert isinstance(self.url, str)
        assert self.password is None or isinstance(self.password, str)
        endpoint = parse_endpoint(self.url)
        username, password = self.username or endpoint.username, self.password or endpoint.password
        return endpoint._replace(username=username, password=password)

    @field_validator("url")
    @classmethod
    def _is_endpoint(cls, url: Secret) -> Secret:
        if isinstance(url, str):
            parse_endpoint(url)
        return url

    @field_validator("topic", "picture_topic")
    @classmethod
    def _is_prefix(cls, topic: str | None) -> str | None:
        if topic is not None and not (re.fullmatch(r"[^$+#][^+#]*", topic.rstrip("/")) and topic.isprintable()):
            raise ValueError("not a topic's prefix; write one such as site/cameras, with no '+', '#' or leading '$'")
        return topic and topic.rstrip("/")

    @model_validator(mode="after")
    def _filters_have_an_effect(self) -> Self:
        for key, types in _TYPES_WITH.items():
            if getattr(self, key) and self.events and not set(types) & set(self.events):
                raise ValueError(f"none of its events has {key}; add {types[0]} to events, or remove {key}")
        if self.cooldown and self.events and set(self.events) == {"camera"}:
            raise ValueError("a cool-down never holds back a camera's change of state; remove cooldown")
        if self.cooldown and self.send == "results" and not (self.events or self.zones or self.lines or self.labels):
            raise ValueError("a cool-down is for events, and this sends every result; add events, or remove cooldown")
        return self

    @model_validator(mode="after")
    def _pictures_have_their_own_topics(self) -> Self:
        topic = self.topic or DEFAULT_TOPIC
        if self.picture_topic and f"{self.picture_topic}/".startswith(f"{topic}/"):
            raise ValueError(f"subscribers of {topic}/# expect JSON; write a picture_topic such as {topic}-pictures")
        return self

    @model_validator(mode="after")
    def _keys_fit_the_url(self) -> Self:
        if isinstance(self.secret, str) and not signing_key(self.secret):
            raise ValueError("the secret is empty; give one or remove it")
        if not isinstance(self.url, str):
            return self
        endpoint = parse_endpoint(self.url)
        if endpoint.is_mqtt and self.secret is not None:
            raise ValueError("only a webhook is signed; remove secret, or did you mean 'password'?")
        if not endpoint.is_mqtt and (self.topic or self.picture_topic):
            raise ValueError("only MQTT has a topic; remove it")
        if (endpoint.username and self.username) or (endpoint.password and self.password):
            raise ValueError("the login is both in the URL and beside it; remove one")
        if (self.password or endpoint.password) and not (self.username or endpoint.username):
            raise ValueError("a password needs a username; add one")
        return self


class Selection(Value):
    """What an output takes from the results. Each has a queue, so that an edit leaves what waits as it was."""

    pattern: str
    events: tuple[EventType, ...] = ()
    send: Literal["events", "results"] = "events"
    zones: tuple[str, ...] = Field((), exclude_if=operator.not_)
    lines: tuple[str, ...] = Field((), exclude_if=operator.not_)
    labels: tuple[str, ...] = Field((), exclude_if=operator.not_)
    schedule: Schedule | None = Field(None, exclude_if=operator.not_)
    cooldown: float | None = Field(None, exclude_if=operator.not_)
    number: int | None = None
    """Tells apart an output's queues for equal selections. None for the queue of an output stored without one."""

    @property
    def holds_back(self) -> bool:
        return bool(self.schedule or self.cooldown)

    @property
    def wants_every_result(self) -> bool:
        return self.send == "results" and not (self.events or self.zones or self.lines or self.labels)
