"""Which ingest service reads each stream's source."""

from collections.abc import Mapping

from dualplane.policy.cluster.membership import Member, Membership
from dualplane.policy.cluster.records import Records
from dualplane.schemas.records.bookmarks import BookmarkRecord
from dualplane.schemas.records.cluster import Assignment, StreamRecord
from dualplane.schemas.site.spec import StreamSpec

USUAL_CORES = 0.03  # For decoding a source that has not been measured.


def assign_sources(
    assignments: Mapping[str, Assignment], records: Records, membership: Membership
) -> dict[str, Assignment]:
    """The assignments that change."""
    ingests = {member.name: member for member in membership.alive("ingest")}
    players = {name: ingest.name for ingest in ingests.values() for name in ingest.streams if ingest.runs(name)}
    cores = _decoding_by_ingest(assignments, ingests)
    changes: dict[str, dict[str, str | None]] = {}
    for name, stream in records.of(StreamRecord).items():
        assignment = assignments[name]
        holder = ingests.get(assignment.ingest or "")
        report = holder and holder.streams.get(name)
        if assignment.finished_source and records.was_deleted(BookmarkRecord, name):
            changes[name] = {"finished_source": None}  # The stream was deleted and made again between two rounds.
        elif not is_to_be_read(stream.spec, assignment):
            if assignment.ingest:
                changes[name] = {"ingest": None}
        elif report and report.state == "finished" and report.epoch == records.epoch(name):
            changes[name] = {"ingest": None, "finished_source": stream.spec.source}
        elif (playing := players.get(name)) and not (holder and holder.runs(name)):
            changes[name] = {"ingest": playing}  # It was only cut off, and the source goes on in the same run.
        elif ingests and _needs_ingest(assignment, membership):
            chosen = min(ingests, key=lambda each: (cores[each] + USUAL_CORES) / ingests[each].heartbeat.cores)
            cores[chosen] += USUAL_CORES
            changes[name] = {"ingest": chosen, "finished_source": None}
    return {name: assignments[name].model_copy(update=fields) for name, fields in changes.items()}


def is_to_be_read(spec: StreamSpec, assignment: Assignment) -> bool:
    if assignment.paused and spec.delivery == "live":  # A lossless one waits at its full queue, and keeps its place.
        return False
    return spec.source is not None and (spec.loops or assignment.finished_source != spec.source)


def _decoding_by_ingest(assignments: Mapping[str, Assignment], ingests: Mapping[str, Member]) -> dict[str, float]:
    cores = dict.fromkeys(ingests, 0.0)
    for name, assignment in assignments.items():
        if ingest := ingests.get(assignment.ingest or ""):
            report = ingest.streams.get(name)
            cores[ingest.name] += (report.decode_cores if report else None) or USUAL_CORES
    return cores


def _needs_ingest(assignment: Assignment, membership: Membership) -> bool:
    if assignment.ingest is not None:
        return membership.is_dead("ingest", assignment.ingest)
    # Not before a worker is ready, or a live source's first frames would all be late.
    worker = membership.find("worker", assignment.worker)
    return worker is not None and worker.runs(assignment.name)
