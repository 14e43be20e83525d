"""What a worker's devices can do together, and what takes from it."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dualplane.policy.cluster.membership import Member, Membership


class Capacity(NamedTuple):
    """Of one worker, for one kind of stream."""

    frame_cost: float
    """The share of the worker that one frame a second takes."""
    quickest_s: float


class Heat(NamedTuple):
    """The lesser is the better place for more work."""

    throttled: bool
    temperature_c: float


def capacity(worker: Member, frame_s: Sequence[float], deadline_s: float) -> Capacity:
    """`frame_s` is by device. One that would miss the deadline gets no frames, unless it is the quickest."""
    quickest_s = min(frame_s)
    if quickest_s <= 0:
        return Capacity(0.0, 0.0)
    rates = (
        device.slots / taken_s
        for device, taken_s in zip(worker.devices, frame_s, strict=True)
        if taken_s <= max(deadline_s, quickest_s)
    )
    return Capacity(1 / sum(rates), quickest_s)


def heats(workers: Sequence[Member]) -> Mapping[str, Heat]:
    """Each worker's hottest device. One that tells no temperature is taken to be as warm as the others."""
    told = {
        worker.name: max(temperatures_c)
        for worker in workers
        if (temperatures_c := [c for device in worker.devices if (c := device.health.temperature_c) is not None])
    }
    usual_c = statistics.fmean(told.values()) if told else 0.0
    return {
        worker.name: Heat(any(device.health.throttled for device in worker.devices), told.get(worker.name, usual_c))
        for worker in workers
    }


def decoding_cores(ingest: Member) -> float:
    return sum(report.decode_cores or 0.0 for report in ingest.heartbeat.streams)


def taken_by_decoding(membership: Membership) -> Iterator[tuple[Member, float]]:
    """Each worker, with the share of it that goes to cameras being decoded on the same host's cores."""
    cores, slots = defaultdict[str, float](float), Counter[str]()
    for ingest in membership.alive("ingest"):
        cores[ingest.heartbeat.host] += decoding_cores(ingest)
    workers = membership.alive("worker")
    for worker in workers:
        slots[worker.heartbeat.host] += sum(device.slots for device in worker.devices if device.id == "cpu")
    for worker in workers:
        host = worker.heartbeat.host
        yield worker, min(cores[host] / slots[host], 1.0) * _cpu_share(worker) if cores[host] and slots[host] else 0.0


def taken_by_chores(worker: Member) -> float:
    """The share of it that goes to receiving and answering, which a model's service time leaves out."""
    return worker.heartbeat.chores and worker.heartbeat.chores * _cpu_share(worker)


def _cpu_share(worker: Member) -> float:
    """Of all that the worker can do: on average over the models that it has loaded, or else by slots."""
    known = [times_s for identity in worker.models if (times_s := worker.times_s(identity))]
    shares = []
    for times_s in known or [{device.id: 1.0 for device in worker.devices}]:
        rates = {device.id: device.slots / times_s[device.id] for device in worker.devices}
        shares.append(rates.get("cpu", 0.0) / sum(rates.values()))
    return statistics.fmean(shares)
