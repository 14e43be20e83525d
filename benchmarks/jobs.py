"""The job queue's policy beside simpler ones, on three public traces. See docs/results/jobs.md."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.data import data_folder
from dualplane.forecast.traces.reader import read_trace
from dualplane.policy.jobs.facts import JobFacts
from dualplane.policy.jobs.queue import QueuedJob, Rules, price
from dualplane.simulator.replay import cluster
from dualplane.simulator.replay.cluster import ReplayJob, Throughputs, replay_jobs
from dualplane.simulator.replay.engine import (
    COST_OF_WAITING,
    FIFO,
    TYPE_BLIND,
    Policy,
    ReplayMetrics,
    by_submit,
    metrics_of,
    simulate,
    wait_cut,
    work_gain,
)
from dualplane.simulator.replay.inputs import read_quotas, read_throughputs
from dualplane.simulator.replay.plot import plot_waits

TRACES = {"venus": "helios-venus-september.csv.gz", "philly": "philly.csv.gz", "alibaba": "alibaba-2020-sample.csv.gz"}
KINDS = ("k80", "p100", "v100")


def by_gpu_time(job: QueuedJob) -> float:
    return job.gpus * min(job.run_s.values())


def fastest(wait_s: float, run_s: float, load: float, speed: float) -> float:
    return COST_OF_WAITING + wait_s if wait_s else run_s


def cheapest(wait_s: float, run_s: float, load: float, speed: float) -> float:
    return COST_OF_WAITING + wait_s if wait_s else run_s * (1 + price(load, speed))


class ExactRunTimes:
    """Knows the true run times, which shows the most that prediction could gain."""

    def __init__(self, kinds: Sequence[str]) -> None:
        self._kinds = kinds

    def run_s(self, job: ReplayJob) -> Mapping[str, float]:
        return {kind: job.work_s / job.speeds[kind] for kind in self._kinds}

    def note_end(self, job: ReplayJob, kind: str, run_s: float) -> None:
        """There is nothing to learn."""


ARMS = {
    "dualplane": Policy(),
    "fifo": FIFO,
    "fifo_fastest_first": Policy(by_submit, Rules(fastest, depth=1)),
    "type_blind": TYPE_BLIND,
    "fastest_first": Policy(rules=Rules(fastest)),
    "price_only": Policy(rules=Rules(cheapest)),
    "true_durations": Policy(estimator=ExactRunTimes),
}
HEADLINES = ("wait_cut_vs_fifo", "wait_cut_vs_type_blind", "work_per_gpu_gain")

_DRAWN = ("dualplane", "fifo", "type_blind", "fastest_first", "lending")
_REFERENCE_WAITS_S = {"fifo_in_quotas": 10_844, "true_gpu_time_in_quotas": 1_766, "fifo_in_one_pool": 528}
"""Of an independent simulation of Venus."""
_TIMED_JOBS = 100_000


def headlines(ours: ReplayMetrics, fifo: ReplayMetrics, blind: ReplayMetrics) -> dict[str, float | None]:
    return dict(zip(HEADLINES, (wait_cut(ours, fifo), wait_cut(ours, blind), work_gain(ours, blind)), strict=True))


def medians(results: list[dict[str, Any]]) -> dict[str, float]:
    return {key: statistics.median(each[key] for each in results) for key in HEADLINES}


def compare(
    jobs: list[JobFacts], quotas: dict[str, int], throughputs: Throughputs, seed: int, picture: Path | None
) -> dict[str, Any]:
    pools = cluster.in_equal_parts(quotas, KINDS)
    shared = cluster.pooled(pools)
    replayed = replay_jobs(jobs, pools, throughputs, seed)
    runs = {name: simulate(replayed, pools, policy) for name, policy in ARMS.items()}
    runs["lending"] = simulate(replayed, shared, Policy()) if len(pools) > 1 else runs["dualplane"]
    if picture:
        plot_waits({name: runs[name] for name in _DRAWN}, "Venus, September 2020; GPU speeds modelled", picture)
    figures = {name: metrics_of(each) for name, each in runs.items()}
    ours = figures["dualplane"]
    return {
        "jobs": len(replayed),
        "jobs_narrowed": sum(job.is_narrowed for job in replayed),
        "gpus": shared[cluster.EVERYONE],
        **headlines(ours, figures["fifo"], figures["type_blind"]),
        "p99_wait_s": ours.p99_wait_s,
        "policies": {name: each._asdict() for name, each in figures.items()},
    }


def reference_waits(jobs: list[JobFacts], quotas: dict[str, int]) -> dict[str, dict[str, float]]:
    """One kind of GPU, strict order and no backfill."""
    pools = cluster.in_equal_parts(quotas, [cluster.ONE_KIND])
    replayed = replay_jobs(jobs, pools, None)
    shortest_first = Policy(by_gpu_time, FIFO.rules, ExactRunTimes)
    cases = (pools, FIFO), (pools, shortest_first), (cluster.pooled(pools), FIFO)
    waits_s = (metrics_of(simulate(replayed, *case)).mean_wait_s for case in cases)
    return {
        name: {"mean_wait_s": wait_s, "reference_s": reference_s, "error": wait_s / reference_s - 1}
        for (name, reference_s), wait_s in zip(_REFERENCE_WAITS_S.items(), waits_s, strict=True)
    }


def seconds_for_many(jobs: list[JobFacts], throughputs: Throughputs) -> float:
    """Processor time for sizing, forecasts and the policy, on the trace repeated as often as it takes."""
    span_s = jobs[-1].submit_s - jobs[0].submit_s
    laps = (divmod(number, len(jobs)) for number in range(_TIMED_JOBS))
    many = [jobs[row]._replace(submit_s=jobs[row].submit_s + lap * span_s) for lap, row in laps]
    began_s = time.process_time()
    pools = cluster.in_equal_parts(cluster.quotas_from_demand(many), KINDS)
    simulate(replay_jobs(many, pools, throughputs), pools, Policy())
    return time.process_time() - began_s


def measure(folder: Path, seed: int, picture: Path | None) -> dict[str, Any]:
    throughputs = read_throughputs(folder / "gavel-throughputs.json.gz")
    traces = {name: read_trace(folder / file) for name, file in TRACES.items()}
    published = read_quotas(folder / "helios-venus-tenants.csv")
    results = {}
    for name, jobs in traces.items():
        print(f"replaying {name}", file=sys.stderr)
        quotas = published if name == "venus" else cluster.quotas_from_demand(jobs)
        results[name] = compare(jobs, quotas, throughputs, seed, picture if name == "venus" else None)
    return {
        **medians([*results.values()]),
        "gpu_speeds": "modelled from Gavel's measured throughputs; no trace records them",
        "seed": seed,
        "traces": results,
        "reference_waits": reference_waits(traces["venus"], published),
        "seconds_for_100000_jobs": seconds_for_many(traces["alibaba"], throughputs),
    }


def show(result: dict[str, Any]) -> None:
    print(f"GPU speeds are {result['gpu_speeds']}")
    for name, trace in {**result["traces"], "median": result}.items():
        print(f"{name}: " + ", ".join(f"{key} {trace[key]:.3f}" for key in HEADLINES))
        for arm, each in trace.get("policies", {}).items():
            waits = f"mean wait {each['mean_wait_s']:9,.0f} s, p99 {each['p99_wait_s']:9,.0f} s"
            print(f"  {arm:22} {waits}, work per GPU {each['work_per_gpu']:.2f}")
    for name, each in result["reference_waits"].items():
        print(f"{name}: {each['mean_wait_s']:,.0f} s, {each['error']:+.2%} from the reference")
    print(f"{_TIMED_JOBS:,} jobs took {result['seconds_for_100000_jobs']:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="for the program that each job draws")
    parser.add_argument("--plot", type=Path, help="draw the waits on Venus into this file")
    options = parser.parse_args()
    result = measure(data_folder() / "traces", options.seed, options.plot)
    if options.json:
        print(json.dumps(result))
    else:
        show(result)


if __name__ == "__main__":
    main()
