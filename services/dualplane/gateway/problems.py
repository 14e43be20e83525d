"""What is wrong with the cluster's services and capacity, each with its fix. Pure."""

from collections.abc import Iterator

from dualplane.policy.capacity import decoding_cores
from dualplane.policy.inventory import overbooking_now
from dualplane.policy.placement import ADMISSION_LIMIT
from dualplane.policy.records import Records
from dualplane.policy.roster import Roster
from dualplane.policy.tenancy import tenant_specs
from dualplane.schemas.status import Problem, WorkerStatus


def find_problems(records: Records, roster: Roster, workers: list[WorkerStatus]) -> Iterator[Problem]:
    yield from _absences(roster)
    yield from _overloads(roster, workers)
    if reason := overbooking_now(tenant_specs(records), records, roster):
        yield Problem.of("tenants", f"{reason}, so they have shrunk; add devices, or lower a guarantee")


def _absences(roster: Roster) -> Iterator[Problem]:
    if not roster.alive("scheduler"):
        yield Problem.of("scheduler", "none is running, so no stream can be placed; run `dualplane serve scheduler`")
    if not roster.alive("migrator"):
        yield Problem.of("migrator", "none is running, so no stream can move; run `dualplane serve migrator`")
    for member in roster.members():
        subject = f"{member.heartbeat.role} {member.name}"
        if member.has_twin:
            yield Problem.of(subject, "two processes have this name; give each its own DUALPLANE_NAME")
        if roster.is_heard(member):
            yield from (Problem.of(subject, message) for message in member.heartbeat.problems)
        else:
            yield Problem.of(subject, "it has gone silent; check the process and its link to NATS")


def _overloads(roster: Roster, workers: list[WorkerStatus]) -> Iterator[Problem]:
    for ingest in roster.alive("ingest"):
        if (cores := decoding_cores(ingest)) > ADMISSION_LIMIT * ingest.heartbeat.cores:
            message = (
                f"decoding takes {cores:.1f} of its {ingest.heartbeat.cores} cores; use sub-streams, or add an ingest"
            )
            yield Problem.of(f"ingest {ingest.name}", message)
    for worker in workers:
        if worker.load > 1.1:  # A lossless backlog rightly keeps it near 1.
            message = f"its streams ask for {worker.load:.0%} of its time; lower their rates, or add a worker"
            yield Problem.of(f"worker {worker.name}", message)
        if worker.link_load > 1.1:
            message = f"its streams ask for {worker.link_load:.0%} of its lanes; shrink their frames, or add a lane"
            yield Problem.of(f"worker {worker.name}", message)
