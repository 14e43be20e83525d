"""Fits the time that a batch takes on one device, from a few timed batches of any kind of work.

Transfer and compute each follow `a + b * size + count * (c + d * size)`, where the size is the bytes or the
operations of one unit. The regression is on log time, so an error of a tenth weighs the same at any scale.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from dualplane.schemas.records.profiles import Cost, Sample, Workload

_SHORTEST_S = 1e-9
_NOISE = 0.05
"""The usual error of a sample, in log time."""
_FIRST_SHARES = (0.01, 0.01, 0.01, 0.97)
"""What the samples cannot tell apart is put down to `count * size`."""
_STIFFNESS = 1e-4
"""How hard a term is held to its first share: enough to decide a tie, and no more."""
_MAX_STEPS = 25
_SETTLED = 1e-3


@dataclass(frozen=True)
class StageFit:
    """The fitted time of one stage: transfer or compute."""

    size_of: Callable[[Workload], float]
    terms_s: Sequence[float]
    offsets: Mapping[Workload, float]
    """By how much each measured workload is slower than the terms say, in log time."""

    def cost(self, workload: Workload) -> Cost:
        a, b, c, d = self.terms_s
        size, factor = self.size_of(workload), math.exp(self._offset(workload))
        return Cost(fixed_s=factor * (a + b * size), each_s=factor * (c + d * size))

    def _offset(self, workload: Workload) -> float:
        """Caches and kernels treat like work alike, so the nearest workloads count most."""
        weights = [1 / (_distance(workload, known) ** 2 + 1e-9) for known in self.offsets]
        return statistics.fmean(self.offsets.values(), weights)


@dataclass(frozen=True)
class DeviceModel:
    """Predicts how long a batch of any workload takes on one device."""

    transfer: StageFit
    compute: StageFit

    def cost(self, workload: Workload) -> Cost:
        transfer, compute = self.transfer.cost(workload), self.compute.cost(workload)
        return Cost(fixed_s=transfer.fixed_s + compute.fixed_s, each_s=transfer.each_s + compute.each_s)


def fit(samples: Sequence[Sample]) -> DeviceModel:
    if not samples:
        raise ValueError("a fit needs at least one sample")
    return DeviceModel(
        _fit_stage(samples, [sample.transfer_s for sample in samples], _bytes),
        _fit_stage(samples, [sample.compute_s for sample in samples], _operations),
    )


def _bytes(workload: Workload) -> float:
    return max(workload.input_bytes, 1.0)


def _operations(workload: Workload) -> float:
    return max(workload.operations, 1.0)


def _distance(one: Workload, other: Workload) -> float:
    return math.hypot(math.log(_bytes(one) / _bytes(other)), math.log(_operations(one) / _operations(other)))


def _fit_stage(samples: Sequence[Sample], times_s: Sequence[float], size_of: Callable[[Workload], float]) -> StageFit:
    sizes = [size_of(sample.workload) for sample in samples]
    rows = [(1.0, size, sample.count, sample.count * size) for sample, size in zip(samples, sizes, strict=True)]
    times_s = [max(time_s, _SHORTEST_S) for time_s in times_s]
    terms_s = _regress(rows, times_s)
    errors = defaultdict(list)
    for sample, row, time_s in zip(samples, rows, times_s, strict=True):
        errors[sample.workload].append(math.log(time_s / _dot(terms_s, row)))
    # Of two middle errors the smaller, since the other may be an outlier.
    offsets = {
        workload: min(statistics.median_low(each), statistics.median_high(each), key=abs)
        for workload, each in errors.items()
    }
    return StageFit(size_of, terms_s, offsets)


def _regress(rows: Sequence[Sequence[float]], times_s: Sequence[float]) -> list[float]:
    """Gauss-Newton. It moves the logarithms of the terms, so that none turns negative."""
    first = [
        share * statistics.median_low(time_s / row[at] for row, time_s in zip(rows, times_s, strict=True))
        for at, share in enumerate(_FIRST_SHARES)
    ]
    terms, places = first, range(len(first))
    for weigh in (_huber, _cauchy):
        for _ in range(_MAX_STEPS):
            curvature = [[_STIFFNESS * (i == j) for j in places] for i in places]
            pull = [_STIFFNESS * math.log(first[i] / terms[i]) for i in places]
            for row, time_s in zip(rows, times_s, strict=True):
                expected_s = _dot(terms, row)
                shares = [terms[i] * row[i] / expected_s for i in places]
                error = math.log(time_s / expected_s)
                weight = weigh(error)
                for i in places:
                    pull[i] += weight * shares[i] * error
                    for j in places:
                        curvature[i][j] += weight * shares[i] * shares[j]
            step = _solve(curvature, pull)
            longest = max(map(abs, step))
            terms = [terms[i] * math.exp(step[i] / max(longest, 1.0)) for i in places]
            if longest < _SETTLED:
                break
    return terms


def _huber(error: float) -> float:
    """A far sample pulls no harder than a near one. This finds the trend from a poor start."""
    return _NOISE / max(abs(error), _NOISE)


def _cauchy(error: float) -> float:
    """A far sample hardly pulls at all. This needs a good start."""
    return 1 / (1 + (error / (3 * _NOISE)) ** 2)


def _solve(matrix: Sequence[Sequence[float]], right: Sequence[float]) -> list[float]:
    """Gauss-Jordan. The matrix is positive definite, so no pivot is zero."""
    rows = [[*row, value] for row, value in zip(matrix, right, strict=True)]
    for at in range(len(rows)):
        pivot = [value / rows[at][at] for value in rows[at]]
        rows = [[value - row[at] * unit for value, unit in zip(row, pivot, strict=True)] for row in rows]
        rows[at] = pivot
    return [row[-1] for row in rows]


def _dot(one: Sequence[float], other: Sequence[float]) -> float:
    return sum(x * y for x, y in zip(one, other, strict=True))
