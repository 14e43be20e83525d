"""A history of jobs, indexed so that it can say what was known at any moment, and how fast each kind of device is."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualplane.policy.jobs.facts import JobFacts

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

SHORTEST_S = 1.0
"""A shorter duration counts as this, so that it has a logarithm."""
NO_ROW = -1
"""The row of a missing neighbour. Each column ends with a value for it."""

_CHUNK = 512
_MOST_DEVICES = 32
_MOST_DEVICES_BY_IMAGE = 8
_SHRINKAGE = 0.5
"""Draws the devices together: one run on each of two counts for two thirds of their difference."""
_SPREAD_LN = 0.3
"""How far an image's slowness on a device is expected to lie from that of all images."""

REQUEST, USER, TENANT, IMAGE = RELATIONS = range(4)
_KEYS: tuple[Callable[[JobFacts], Hashable], ...] = (
    lambda job: (job.tenant, job.user, job.image, job.gpus, job.cpus),
    lambda job: (job.tenant, job.user),
    lambda job: job.tenant,
    lambda job: job.image,
)


class JobQueries(NamedTuple):
    """Jobs to predict, as columns. They hold nothing that was unknown at submit."""

    at_s: Floats
    earlier: Ints
    """How many jobs of the timeline were submitted before each."""
    groups: Ints
    """A column for each relation."""
    gpus: Floats
    cpus: Floats
    device: Ints
    slowness: Floats


Estimator = Callable[[JobQueries], Floats]
"""Answers each query with a row of the 10%, 50% and 90% quantiles of ln(seconds)."""


class GroupIndex:
    """The rows of each group, in the order of one event: their submit, their start or their end."""

    def __init__(self, groups: Ints, order: Ints) -> None:
        ranks = np.argsort(groups[order], kind="stable")
        self.rows = np.append(order[ranks], NO_ROW)
        self._stride = len(order) + 1
        self._keys = groups[order[ranks]] * self._stride + ranks

    def place(self, groups: Ints, events: Ints | int) -> Ints:
        """Where in `rows` each group stands after so many events in the whole timeline."""
        return np.searchsorted(self._keys, groups * self._stride + events)

    def count(self, groups: Ints, events: Ints) -> Ints:
        return self.place(groups, events) - self.place(groups, 0)

    def latest(self, groups: Ints, events: Ints, count: int) -> Ints:
        """For each group its last rows, the newest first."""
        places = self.place(groups, events)[:, None] - 1 - np.arange(count)
        return self.rows[np.where(places >= self.place(groups, 0)[:, None], places, NO_ROW)]


class Timeline:
    """A history of jobs as columns. `jobs` are sorted by submit time; one that has not started has infinite `wait_s`.

    The speeds of devices are taken from the jobs that ended by `speeds_at_s`, so ask nothing before that moment.
    """

    def __init__(self, jobs: Sequence[JobFacts], speeds_at_s: float = -math.inf) -> None:
        self.size = len(jobs)
        self.submit_s = np.array([*(job.submit_s for job in jobs), math.inf])
        if (np.diff(self.submit_s) < 0).any():
            raise ValueError("the jobs are not sorted by submit time")
        self.start_s = self.submit_s + np.array([*(job.wait_s for job in jobs), 0.0])
        self.duration_s = np.array([*(math.inf if j.duration_s is None else j.duration_s for j in jobs), math.inf])
        self.duration_ln: Floats = np.log(np.maximum(self.duration_s, SHORTEST_S))
        # Strictly after the submit, or a job of no duration would be its own finished neighbour.
        self.end_s = np.maximum(self.start_s + self.duration_s, np.nextafter(self.submit_s, math.inf))
        self.gpus = np.array([*(job.gpus for job in jobs), 0.0])
        self.cpus = np.array([*(job.cpus for job in jobs), 0.0])
        self._ids = {job.id: row for row, job in enumerate(jobs)}

        self._codes: list[dict[Hashable, int]] = [{} for _ in RELATIONS]
        self.groups = np.stack([_encode([*map(_KEYS[r], jobs)], self._codes[r]) for r in RELATIONS], axis=1)
        self._devices: dict[Hashable, int] = {}
        self.device = _encode([job.device for job in jobs], self._devices)
        known = np.isfinite(self.end_s) & (self.end_s <= speeds_at_s)
        images = self.groups[:, IMAGE]
        runs = FinishedJobs(images[known], self.groups[known, REQUEST], self.device[known], self.duration_ln[known])
        self._slowness = image_slowness(runs, len(self._codes[IMAGE]), len(self._devices) + 1)
        self.slowness = self._slowness[images, self.device]

        by_start, by_end = (np.argsort(times[:-1], kind="stable") for times in (self.start_s, self.end_s))
        self._starts_s, self._ends_s = self.start_s[by_start], self.end_s[by_end]
        self.submitted, self.started, self.finished = (
            [GroupIndex(self.groups[:, relation], order) for relation in RELATIONS]
            for order in (np.arange(self.size), by_start, by_end)
        )

    def submits_by(self, at_s: Floats) -> Ints:
        return np.searchsorted(self.submit_s, at_s, side="right")

    def starts_by(self, at_s: Floats) -> Ints:
        return np.searchsorted(self._starts_s, at_s, side="right")

    def ends_by(self, at_s: Floats) -> Ints:
        return np.searchsorted(self._ends_s, at_s, side="right")

    def queries(self, rows: Ints) -> JobQueries:
        """For the timeline's own jobs, each on the device that it got."""
        columns = (self.groups, self.gpus, self.cpus, self.device, self.slowness)
        groups, gpus, cpus, device, slowness = (column[rows] for column in columns)
        return JobQueries(self.submit_s[rows], rows, groups, gpus, cpus, device, slowness)  # type: ignore[arg-type]

    def query(self, job: JobFacts, devices: Sequence[str]) -> JobQueries:
        """One job, which the timeline need not hold, on each of these devices."""
        each = len(devices)
        at_s = np.full(each, job.submit_s)
        earlier = np.full(each, self._ids[job.id]) if job.id in self._ids else self.submits_by(at_s)
        groups = np.tile([self._codes[r].get(_KEYS[r](job), NO_ROW) for r in RELATIONS], (each, 1))
        device = np.array([self._devices.get(name, NO_ROW) for name in devices])
        gpus, cpus = np.full(each, job.gpus), np.full(each, job.cpus)
        return JobQueries(at_s, earlier, groups, gpus, cpus, device, self._slowness[groups[:, IMAGE], device])

    def predict(self, estimator: Estimator, rows: Ints) -> Floats:
        chunks = (self.queries(rows[first : first + _CHUNK]) for first in range(0, len(rows), _CHUNK))
        return np.concatenate([np.empty((0, 3)), *map(estimator, chunks)])

    def seen_ln(self, rows: Ints, at_s: Floats | float) -> Floats:
        """The duration of each that had ended by then, and else its age."""
        seen_ln: Floats = np.minimum(self.duration_ln[rows], self.age_ln(rows, at_s))
        return seen_ln

    def age_ln(self, rows: Ints, at_s: Floats | float) -> Floats:
        age_ln: Floats = np.log(np.maximum(at_s - self.start_s[rows], SHORTEST_S))
        return age_ln


def _encode(keys: list[Hashable], codes: dict[Hashable, int]) -> Ints:
    return np.array([*(codes.setdefault(key, len(codes)) for key in keys), NO_ROW])


class FinishedJobs(NamedTuple):
    """Finished jobs, as columns. A request has one image."""

    images: Ints
    requests: Ints
    devices: Ints
    durations_ln: Floats

    def commonest_devices(self, most: int) -> Ints:
        counts = np.bincount(self.devices)
        return np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), most)]

    def centred(self, column: Floats | NDArray[np.bool_]) -> Floats:
        """Each value less the mean of its request."""
        means = np.bincount(self.requests, column)[self.requests] / np.bincount(self.requests)[self.requests]
        centred: Floats = column - means
        return centred


def image_slowness(runs: FinishedJobs, images: int, devices: int) -> Floats:
    """What each device adds to ln(duration), in a row for each image and a last one for an image that has not run.

    Only runs of the same request are compared, since a device that is given the long jobs is not slow for that.
    The more the runs scatter, the more of them it takes to tell an image from the rest.
    """
    overall = _device_slowness(runs, devices)
    slowness = np.tile(overall, (images + 1, 1))
    common = runs.commonest_devices(_MOST_DEVICES_BY_IMAGE)
    if len(common) < 2:
        return slowness
    unexplained_ln = runs.centred(runs.durations_ln - overall[runs.devices])
    centred = [runs.centred(runs.devices == device) for device in common]
    scatter = unexplained_ln @ unexplained_ln / max(len(runs.requests) - len(np.unique(runs.requests)), 1)
    shrinkage = max(float(scatter) / _SPREAD_LN**2, _SHRINKAGE) * np.eye(len(common))
    overlaps = np.array([[np.bincount(runs.images, a * b, images + 1) for a in centred] for b in centred]).T
    gradients = np.array([np.bincount(runs.images, each * unexplained_ln, images + 1) for each in centred]).T
    slowness[:, common] += np.linalg.solve(overlaps + shrinkage, gradients[..., None])[..., 0]
    return slowness


def _device_slowness(runs: FinishedJobs, devices: int) -> Floats:
    slowness = np.zeros(devices)
    common = runs.commonest_devices(_MOST_DEVICES)
    if len(common) > 1:
        centred = np.stack([runs.centred(runs.devices == device) for device in common], axis=1)
        overlaps = centred.T @ centred + _SHRINKAGE * np.eye(len(common))
        slowness[common] = np.linalg.solve(overlaps, centred.T @ runs.durations_ln)
    return slowness
