"""What is wrong with the cluster's services, brokers, keys and capacity, each with its fix. Pure."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.lanes import slow_lanes
from dualplane.policy.placement.loads import decoding_cores
from dualplane.policy.placement.rules import ADMISSION_LIMIT
from dualplane.policy.tenancy.entitlements import overbooking_now, tenant_specs
from dualplane.schemas.api import causes
from dualplane.schemas.api.status import Problem, WorkerStatus
from dualplane.schemas.control.heartbeat import Alarm
from dualplane.schemas.names import is_internal
from dualplane.schemas.records.cluster import OutputRecord, ServiceRecord, StreamRecord
from dualplane.schemas.records.keys import Purpose, key_fix

NO_OUTPUT_IS_SENT = "no event is sent to a webhook or to MQTT"
NO_HISTORY_IS_STORED = "events, counts and uptime can be neither stored nor asked for"
_WITHOUT_ANY = {
    "scheduler": "no stream can be placed",
    "migrator": "no stream can move",
    "worker": "no frame is answered",
    "ingest": "no source is read",
    "outputs": NO_OUTPUT_IS_SENT,
    "history": NO_HISTORY_IS_STORED,
}
_ALWAYS_NEEDED = ("scheduler", "migrator")
_NAMES_SHOWN = 4


def service_problems(
    records: Records,
    membership: Membership,
    workers: Sequence[WorkerStatus],
    missing: Sequence[ServiceRecord],
    streams_lacking: Mapping[str, list[str]],
) -> Iterator[Problem]:
    """`streams_lacking` has, by role, the streams that get no answers because none of that role is running."""
    if records.of(OutputRecord):
        streams_lacking = {**streams_lacking, "outputs": []}
    yield from _missing_services(membership, missing, streams_lacking)
    yield from _reported_faults(membership)
    yield from _lost_store(records, membership)
    yield from _overloads(membership, workers)
    if reason := overbooking_now(tenant_specs(records), records, membership):
        line = f"{reason}, so they have shrunk; add devices, or lower a guarantee"
        yield Problem.of("tenants", line, cause=causes.OVERLOAD)


def _missing_services(
    membership: Membership, missing: Sequence[ServiceRecord], streams_lacking: Mapping[str, list[str]]
) -> Iterator[Problem]:
    needed = (*_ALWAYS_NEEDED, *streams_lacking)
    lacking = [role for role in _WITHOUT_ANY if role in needed and not membership.alive(role)]
    living_hosts = {member.heartbeat.host for member in membership.members() if membership.is_heard(member)}
    by_cause = defaultdict[str, list[ServiceRecord]](list)
    for each in missing:
        by_cause[each.name if each.host in living_hosts else each.host].append(each)
    for services in by_cause.values():
        roles = [role for role in lacking if any(each.role == role for each in services)]
        yield _gone_silent(services, roles, [stream for role in roles for stream in streams_lacking.get(role, ())])
    for role in lacking:
        # One that was heard before we were cut off from NATS has a moment to come back.
        if not any(each.role == role for each in missing) and not membership.is_awaited(role):
            line = f"none is running, so {_WITHOUT_ANY[role]}; run `dualplane serve {role}`"
            line += ", or do without by giving the gateways DUALPLANE_KEEP_HISTORY=false" if role == "history" else ""
            problem = Problem.of(role, line, cause=causes.SERVICE_DOWN)
            yield problem.model_copy(update={"streams": streams_lacking.get(role, [])})


def _gone_silent(services: Sequence[ServiceRecord], lacking: Sequence[str], streams: list[str]) -> Problem:
    first = services[0]
    named = [f"{each.role} {each.service}" for each in services]
    names = dict.fromkeys(each.service for each in services)
    forget = " and ".join(f"`dualplane worker forget {shlex.quote(name)}`" for name in names)
    if len(services) == 1:
        subject, message, check = named[0], "it has gone silent", f"start it on {first.host}"
    else:
        subject, message, check = f"host {first.host}", f"{_listed(named)} have gone silent", "start the box"
    for role in lacking:
        message += f", and with no {role} running {_WITHOUT_ANY[role]}"
    return Problem(
        subject=subject,
        message=message,
        fix=f"{check}, or check its link to NATS. If it is gone for good, run {forget}",
        cause=causes.WORKER_DOWN if any(each.role == "worker" for each in services) else causes.SERVICE_DOWN,
        since=min((each.died_at for each in services if each.died_at), default=None),
        streams=list(dict.fromkeys(streams)),
    )


def _reported_faults(membership: Membership) -> Iterator[Problem]:
    """Services that fail to reach the same thing make one problem."""
    outages = defaultdict[tuple[str, str], dict[str, str]](dict)
    for member in filter(membership.is_heard, membership.members()):
        beat, subject = member.heartbeat, f"{member.heartbeat.role} {member.name}"
        if member.has_name_clash:
            line = "two processes have this name; give each its own DUALPLANE_NAME"
            yield Problem.of(subject, line, cause=causes.SERVICE_FAULT)
        yield from (Problem.of(subject, line, cause=causes.SERVICE_FAULT) for line in beat.problems)
        yield from (Problem.of(subject, line, cause=causes.SLOW_LINK) for line in slow_lanes(beat.lanes))
        down = {lane.address: lane.reason for lane in beat.lanes if lane.reason}
        for address, line in (down or ({"": beat.broker_outage} if beat.broker_outage else {})).items():
            outages[causes.BROKER_LINK, address][subject] = line
        if beat.store_outage:
            outages[causes.STORE_LINK, ""][subject] = beat.store_outage
    for (cause, _), lines in outages.items():
        yield Problem.of(_listed(list(lines)), next(iter(lines.values())), cause=cause)


def _lost_store(records: Records, membership: Membership) -> Iterator[Problem]:
    unknown = {
        name
        for worker in membership.alive("worker")
        for name, report in worker.streams.items()
        # A newer epoch only means that our copy of the store is behind.
        if not is_internal(name) and records.revision(StreamRecord, name) is None and report.epoch < records.begins_at
    }
    if unknown:
        yield Problem(
            subject="NATS",
            message="its store was lost, and streams run that it does not know",
            fix="apply the site file, make the tokens again, and restart the workers that still run other streams",
            cause=causes.STORE_LOST,
            streams=sorted(unknown),
        )


def _overloads(membership: Membership, workers: Sequence[WorkerStatus]) -> Iterator[Problem]:
    for ingest in membership.alive("ingest"):
        used, cores = decoding_cores(ingest), ingest.heartbeat.cores
        if used > ADMISSION_LIMIT * cores:
            message = f"decoding takes {used:.1f} of its {cores} cores; use sub-streams, or add an ingest"
            yield Problem.of(f"ingest {ingest.name}", message, cause=causes.OVERLOAD)
    for worker in workers:
        if worker.load > 1.1:  # A lossless backlog rightly keeps it near 1.
            message = f"its streams ask for {worker.load:.0%} of its time; lower their rates, or add a worker"
            yield Problem.of(f"worker {worker.name}", message, cause=causes.OVERLOAD)
        if worker.link_load > 1.1:
            message = f"its streams ask for {worker.link_load:.0%} of its lanes; shrink their frames, or add a lane"
            yield Problem.of(f"worker {worker.name}", message, cause=causes.OVERLOAD)


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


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


def key_problems(records: Records) -> Iterator[Problem]:
    """One problem, however much a lost key has sealed. The gateway's records stay sealed only if it lacks the key."""
    sealed: dict[Purpose, list[str]] = {
        "cameras": [name for name, stream in records.of(StreamRecord).items() if stream.sealed],
        "outputs": [name for name, output in records.of(OutputRecord).items() if output.sealed],
    }
    if purposes := [purpose for purpose, names in sealed.items() if names]:
        counts = " and ".join(f"{len(sealed[purpose])} of the {purpose}" for purpose in purposes)
        yield Problem(
            subject="secrets",
            message=f"those of {counts} were sealed with a key that the gateway does not have",
            fix=key_fix(*purposes),
            cause=causes.KEY_LOST,
            streams=sorted(sealed["cameras"]),
        )
