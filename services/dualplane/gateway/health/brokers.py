"""RabbitMQ's alarms as problems. Pure."""

from collections.abc import Iterator, Sequence

from dualplane.schemas.api import causes
from dualplane.schemas.api.status import Problem
from dualplane.schemas.records.health import Alarm


def takes_no_frames(alarms: Sequence[Alarm], brokers: int) -> bool:
    return len({alarm.broker for alarm in alarms if alarm.stops_frames}) >= brokers


def broker_problems(alarms: Sequence[Alarm], brokers: int) -> Iterator[Problem]:
    is_out = takes_no_frames(alarms, brokers)
    for alarm in alarms:
        if not (is_out and alarm.stops_frames):
            cause = causes.BROKER_DEGRADED
        else:
            cause = causes.BROKER_ALARM if alarm.kind in ("disk", "memory") else causes.BROKER_DOWN
        yield Problem.of("RabbitMQ" if brokers == 1 else f"RabbitMQ {alarm.broker}", alarm.line, cause=cause)
