"""What `dualplane doctor` asks of the services, and what it is told."""

from typing import ClassVar, Literal

from dualplane.schemas.api.bodies import Broker
from dualplane.schemas.api.status import Problem
from dualplane.schemas.codec import Message, Value
from dualplane.schemas.control.heartbeat import LaneReport, Nic

CheckupDepth = Literal["clock", "links", "throughput"]
"""Each includes those before it."""


class LaneCheck(LaneReport):
    """One link to RabbitMQ, with its interface and what a test of it found."""

    nic: Nic | None = None
    tested_send_bytes_per_s: float | None = None
    tested_receive_bytes_per_s: float | None = None
    """What a test got through, beside the streams."""
    test_failure: str | None = None


class DeviceCheck(Value):
    """Whether a device works."""

    id: str
    name: str
    failure: str | None = None
    """Without one, it has just run a small model and given the right answer."""


class Findings(Value):
    """What a service found when it checked its network and devices."""

    management: Nic | None = None
    """The interface that leads to NATS."""
    lanes: list[LaneCheck] = []
    devices: list[DeviceCheck] = []


class CheckupRequest(Message):
    """A gateway asks a service to check itself."""

    kind: ClassVar[str] = "examine"
    ticket: str
    gateway: str
    depth: CheckupDepth


class CheckupReply(Message):
    """The service's answer to a `CheckupRequest`."""

    kind: ClassVar[str] = "examined"
    ticket: str
    now: float
    """Unix time, by the service's clock."""
    findings: Findings = Findings()


class ServiceCheck(Findings):
    """One service's findings, with its distance and its clock as the gateway sees them."""

    role: str
    name: str
    host: str
    answered: bool = True
    round_trip_s: float | None = None
    """From the gateway, through NATS."""
    skew_s: float | None = None
    """How far its clock is ahead of the gateway's, give or take half the round trip."""


class Checkup(Value):
    """The report that `dualplane doctor` shows."""

    services: list[ServiceCheck]
    broker: Broker | None
    alarms: list[str]
    warnings: list[Problem]
    problems: list[Problem]
