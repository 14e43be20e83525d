"""What the gateways store, so that a problem outlasts their restart, and what they learn of the brokers."""

from typing import ClassVar, Literal

from dualplane.schemas.codec import Value
from dualplane.schemas.records.base import Record

AlarmKind = Literal["unreachable", "unwritable", "disk", "memory", "node", "api"]


class ServiceRecord(Record):
    """A service that has been heard, and has not stopped in good order. Its name is `ROLE/NAME`."""

    kind: ClassVar[str] = "service"
    host: str
    died_at: float | None = None
    """Unix time. None while it lives, and if it ended while no gateway listened."""

    @property
    def role(self) -> str:
        return self.name.partition("/")[0]

    @property
    def service(self) -> str:
        return self.name.partition("/")[2]


class OnsetRecord(Record):
    """When each present problem began, in Unix time. There is one such record."""

    kind: ClassVar[str] = "onsets"
    since: dict[str, float] = {}


class Alarm(Value):
    """What is wrong with one RabbitMQ."""

    kind: AlarmKind
    broker: str
    line: str
    """The cause and the fix."""

    @property
    def stops_frames(self) -> bool:
        return self.kind not in ("node", "api")
