"""The rules by which a worker is chosen for a stream: filters that give their reason, and then a score.

A reason completes a sentence that begins with the worker's name, as in "gpu-a is draining".
"""

from collections.abc import Callable

from dualplane.policy.placement.loads import Capacity, Demand, WorkerLoad
from dualplane.policy.tenancy.guarantees import has_any_type

ADMISSION_LIMIT = 0.9
"""The share of a worker that may be reserved. Queueing delay grows without bound as load nears 1."""


def unschedulable(demand: Demand, worker: WorkerLoad) -> str | None:
    return worker.unschedulable


def lacks_allowed_device(demand: Demand, worker: WorkerLoad) -> str | None:
    if demand.device_types is None or has_any_type(worker.member.devices, demand.device_types):
        return None
    return f"has no device that the ceiling of tenant {demand.tenant} allows"


def cannot_load_model(demand: Demand, worker: WorkerLoad) -> str | None:
    if failures := worker.member.load_failures:
        for name, identity in zip(demand.model_names, demand.identities, strict=True):
            if identity in failures:
                return f"cannot load model {name}: {failures[identity]}"
    return None


FILTERS: tuple[Callable[[Demand, WorkerLoad], str | None], ...] = (
    unschedulable,
    lacks_allowed_device,
    cannot_load_model,
)
"""No stream is placed on, failed over to or moved to a worker that one of these rules out."""


def why_ruled_out(demand: Demand, worker: WorkerLoad) -> str | None:
    for rule in FILTERS:
        if reason := rule(demand, worker):
            return reason
    return None


def too_slow(demand: Demand, capacity: Capacity) -> str | None:
    """Counts only if another worker is quick enough, since late answers are better than none."""
    is_late = capacity.quickest_s > demand.deadline_s
    return f"cannot run {demand.work} within {demand.deadline_s:g} s" if is_late else None


def lacks_room(demand: Demand, worker: WorkerLoad, capacity: Capacity) -> str | None:
    """Counts only at admission: a stream that was admitted fails over even to a full worker."""
    free, fps = max(0.0, ADMISSION_LIMIT - worker.reserved), demand.reserved_fps
    if fps * capacity.frame_cost <= free:
        return None
    return f"has room for {free / capacity.frame_cost:.3g} of the {fps:g} frames/s asked of {demand.work}"


def score(demand: Demand, worker: WorkerLoad, capacity: Capacity) -> tuple[int, int]:
    """The lowest wins: how busy it would be with the stream, and then how many streams it has."""
    compute = worker.expected + demand.expected_fps * capacity.frame_cost
    link = worker.expected_link + demand.expected_bytes_per_s / worker.link_bytes_per_s
    # In tenths, so that noise in the measurements does not pile light streams on one worker.
    return round(10 * max(compute, link)), worker.streams
