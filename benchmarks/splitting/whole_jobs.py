"""Jobs with a known end, which the benchmark's own threads put through the worker's splitting rules."""

import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import track

from benchmarks.data import data_folder
from benchmarks.intervals import mean_interval, median_interval
from benchmarks.splitting.drivers import Adaptive, Static, divided, rate, sampled
from benchmarks.splitting.executors import Executor, executors
from benchmarks.splitting.jobs import Inference, Job, SparseProduct, Stencil
from dualplane.inference.devices import Device, choose_device
from dualplane.inference.sources import fetch_model
from dualplane.policy.profiles.fitting import DeviceModel, fit
from dualplane.schemas.records.profiles import Cost, Sample

_SLOW_SHARE = 1 / 3
_TURN_S = 0.05
_LONG_TURN_S = 0.25
_FEWEST_ROUNDS = 5
_STATIC_SHARES = (0.0, 0.5, 0.8, 1.0, 1.2)  # Times the slow device's share of the summed rates.
_RECOVERED = 0.9
_WINDOW_S = 0.5
_GIVE_UP_S = 5.0
_READAPT_TRIALS = 5


class Kind(NamedTuple):
    """No job in `profiled` has the workload of one in `sizes`, and no count is in both lists."""

    profiled: Sequence[Callable[[], Job]]
    profiled_counts: Sequence[int]
    unseen_counts: Sequence[int]
    sizes: Mapping[str, Callable[[], Job]]
    units_are_alike: bool = False
    """In every size, so that a chunk need be timed only once."""


Timed = dict[tuple[Executor, int], float]
"""The seconds for a chunk of so many units."""


def kinds(folder: Path, devices: Sequence[Device]) -> dict[str, Kind]:
    images = [path.read_bytes() for path in sorted((data_folder() / "coco" / "images").iterdir())]
    model = fetch_model("resnet-18")

    def inference(side: int, frames: int) -> Callable[[], Job]:
        return lambda: Inference(model, side, images, frames, devices)

    def stencil(side: int) -> Callable[[], Job]:
        return lambda: Stencil(folder, side, devices)

    def sparse(rows: int, entries: int) -> Callable[[], Job]:
        return lambda: SparseProduct(folder, rows, entries, devices)

    return {
        "inference": Kind(
            [inference(side, 8) for side in (128, 288)],
            (1, 2, 8),
            (3, 4, 6),
            {f"{frames} frames": inference(224, frames) for frames in (1, 4, 16, 48)},
            units_are_alike=True,
        ),
        "stencil": Kind(
            [stencil(side) for side in (768, 3072, 6144)],
            (16, 128, 768),
            (48, 256, 512),
            {f"{side}x{side}": stencil(side) for side in (1024, 2048, 4096, 8192)},
        ),
        "sparse": Kind(
            [sparse(200_000, entries) for entries in (16, 64)],
            (2000, 20_000, 200_000),
            (5000, 10_000, 100_000),
            {f"{rows} rows": sparse(rows, 32) for rows in (20_000, 100_000, 500_000, 2_500_000)},
        ),
    }


def time_chunk(job: Job, executor: Executor, count: int) -> Sample:
    """Chunks follow each other through the job, as they will in use, and for several periods of a quota."""

    def timed() -> tuple[float, float]:
        started_s, moving = time.perf_counter(), []
        while not moving or time.perf_counter() - started_s < _TURN_S:
            moving.append(job.run(executor.device, len(moving) % (job.units // count) * count, count))
        return (time.perf_counter() - started_s) / len(moving), statistics.median(moving)

    turns = [executor.thread.submit(timed).result()]
    if turns[0][0] < _LONG_TURN_S:  # One stall can spoil a short turn.
        turns += [executor.thread.submit(timed).result() for _ in range(2)]
    taken_s, moving = statistics.median_low(turns)
    return Sample(workload=job.workload, count=count, transfer_s=taken_s * moving, compute_s=taken_s * (1 - moving))


def profile(kind: Kind, pair: Sequence[Executor]) -> dict[Executor, DeviceModel]:
    samples: dict[Executor, list[Sample]] = {executor: [] for executor in pair}
    for make in kind.profiled:
        job = make()
        for executor in pair:
            samples[executor] += [time_chunk(job, executor, count) for count in kind.profiled_counts]
    return {executor: fit(samples[executor]) for executor in pair}


def time_new(job: Job, executor: Executor, counts: Sequence[int], timed: Timed) -> list[int]:
    """Adds those that `timed` lacks, and returns them."""
    new = [count for count in counts if count <= job.units and (executor, count) not in timed]
    for count in new:
        sample = time_chunk(job, executor, count)
        timed[executor, count] = sample.transfer_s + sample.compute_s
    return new


def errors_of(job: Job, costs: Mapping[Executor, Cost], counts: Sequence[int], timed: Timed) -> list[float]:
    new = [(executor, count) for executor in costs for count in time_new(job, executor, counts, timed)]
    return [abs(costs[executor].of(count) / timed[executor, count] - 1) for executor, count in new]


def best_chunk(job: Job, executor: Executor, timed: Timed) -> int:
    counts = sorted({max(1, min(job.units, job.most) // part) for part in (1, 4, 16, 64)})
    time_new(job, executor, counts, timed)
    return min(counts, key=lambda count: timed[executor, count] / count)


def compare(job: Job, costs: Mapping[Executor, Cost], chunks: Mapping[Executor, int], seconds: float) -> dict[str, Any]:
    """The arms take short turns, in a new order each round. Those that learn start each turn afresh."""
    pair = list(costs)
    singles = {executor.name: sampled(job, executor, chunks, costs[executor]) for executor in pair}
    first, second = (rate(single, _TURN_S) for single in singles.values())
    statics = [divided(job, pair, times * second / (first + second), chunks) for times in _STATIC_SHARES]
    best_static = max(statics, key=lambda static: rate(static, 2 * _TURN_S))
    unknowing = dict.fromkeys(pair, Cost(each_s=2 / (first + second)))
    arms: dict[str, Callable[[], Static | Adaptive]] = {
        pair[0].name: lambda: singles[pair[0].name],
        pair[1].name: lambda: singles[pair[1].name],
        "dualplane": lambda: Adaptive(job, costs),
        "best_static": lambda: best_static,
        "online_only": lambda: Adaptive(job, unknowing),
    }
    job.forget()
    Adaptive(job, costs).run()
    if not job.is_right():
        sys.exit("the split job gave a wrong answer")
    rounds, rng, end_s = [], random.Random(0), time.perf_counter() + seconds
    while len(rounds) < _FEWEST_ROUNDS or time.perf_counter() < end_s:
        rounds.append({name: rate(arms[name](), _TURN_S) for name in rng.sample(list(arms), len(arms))})
    rates = {name: median_interval(each[name] for each in rounds) for name in arms}
    against = {
        "share_of_sum": list(singles),
        "vs_best_device": [max(singles, key=lambda name: rates[name]["value"])],
        "vs_best_static": ["best_static"],
        "vs_online_only": ["online_only"],
    }
    return {"units_per_s": rates} | {
        key: median_interval(each["dualplane"] / sum(each[name] for name in names) for each in rounds)
        for key, names in against.items()
    }


def readapt_s(job: Job, costs: Mapping[Executor, Cost], chunks: Mapping[Executor, int]) -> float:
    """Until the end of the first half second in which the job again runs at 90% of the summed rates."""
    slowed = next(executor for executor in costs if executor.device.kind == "cpu")
    share, driver = slowed.share, Adaptive(job, costs)
    slowed.throttle(share / 2)
    summed = sum(rate(sampled(job, executor, chunks, cost), _WINDOW_S / 2) for executor, cost in costs.items())
    slowed.throttle(share)
    rate(driver, _WINDOW_S)
    slowed.throttle(share / 2)
    started_s = time.perf_counter()
    while rate(driver, _WINDOW_S) < _RECOVERED * summed and time.perf_counter() - started_s < _GIVE_UP_S:
        pass
    taken_s = time.perf_counter() - started_s
    slowed.throttle(share)
    return taken_s


def measure(name: str, kind: Kind, pair: Sequence[Executor], seconds: float) -> dict[str, Any]:
    models, sizes, errors = profile(kind, pair), {}, []
    timed: Timed = {}
    for size, make in track(kind.sizes.items(), name, console=Console(stderr=True), transient=True):
        job = make()
        costs = {executor: model.cost(job.workload) for executor, model in models.items()}
        if not kind.units_are_alike:
            timed.clear()
        errors += errors_of(job, costs, kind.unseen_counts, timed)
        chunks = {executor: best_chunk(job, executor, timed) for executor in pair}
        sizes[size] = compare(job, costs, chunks, seconds)
        # The time to adapt is counted in whole jobs, so a longer one would hide it.
        if len(sizes) == 1 or job.units / sizes[size]["units_per_s"]["dualplane"]["value"] < _WINDOW_S:
            largest_short = (job, costs, chunks)
    return {key: sizes[size][key] for key in ("share_of_sum", "vs_best_static", "vs_online_only")} | {
        "vs_best_device": min((each["vs_best_device"] for each in sizes.values()), key=lambda each: each["value"]),
        "readapt_s": median_interval(readapt_s(*largest_short) for _ in range(_READAPT_TRIALS)),
        "profile_error": mean_interval(errors),
        "largest_profile_error": round(max(errors), 3),
        "sizes": sizes,
    }


def measure_jobs(folder: Path, names: Sequence[str], seconds: float, gpu: str) -> dict[str, Any]:
    cpu = choose_device("cpu")
    devices = {"gpu": choose_device(gpu), "cpu": cpu} if gpu else {"fast": cpu, "slow": cpu}
    with executors(devices) as pair:
        if not gpu:
            pair[1].throttle(_SLOW_SHARE)
        known = kinds(folder, list(devices.values()))
        return {name: measure(name, known[name], pair, seconds) for name in names}
