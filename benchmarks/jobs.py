"""The job queue's policy beside simpler ones, on three public traces. See docs/results/jobs.md."""

import argparse
import functools
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.data import data_folder
from benchmarks.intervals import mean_interval
from dualplane.forecast.evaluation import Evaluation, can_train
from dualplane.forecast.model import DurationModel
from dualplane.forecast.simple import simple_estimator
from dualplane.forecast.traces.reader import read_trace
from dualplane.policy.jobs.facts import JobFacts
from dualplane.policy.jobs.queue import QueuedJob, Rules
from dualplane.simulator.replay.baselines import FIFO, SIMPLE_RULES
from dualplane.simulator.replay.cluster import BOX_GPUS, ONE_KIND, ReplayCluster, replay_jobs, sized_for
from dualplane.simulator.replay.engine import ReplayRun, Submission, simulate
from dualplane.simulator.replay.forecasts import Forecasts
from dualplane.simulator.replay.inputs import read_quotas, read_throughputs
from dualplane.simulator.replay.metrics import ReplayMetrics, last_attempts, metrics_of
from dualplane.simulator.replay.plot import plot_waits

TRACES = {"philly": "philly.csv.gz", "alibaba": "alibaba-2020-sample.csv.gz", "venus": "helios-venus-september.csv.gz"}
KINDS = ("k80", "p100", "v100")
SEEDS = 5
ARMS = {"dualplane": Rules(), **SIMPLE_RULES, "price_only": Rules(patience_s=None), "fifo": FIFO}
HEADLINES = ("wait_cut_vs_best_simple", "work_per_gpu_gain")

_SIZING_SEED = 1000
_WAITING_SHARE = 0.2
_DRAWN = ("dualplane", "fastest_first", "type_blind", "fifo_backfill_fastest")
_REFERENCE_WAITS_S = {"fifo_in_quotas": 10_844, "true_gpu_time_in_quotas": 1_766, "fifo_in_one_pool": 528}
"""Of an independent simulation of Venus."""


class Workload(NamedTuple):
    """A trace made ready: the network that was trained on its past, and a cluster on which its jobs queue."""

    name: str
    network: bytes
    first: int
    """The first job that is judged. The network knows nothing that happened after its submit."""
    cluster: ReplayCluster


@functools.cache
def trace_of(name: str) -> list[JobFacts]:
    return read_trace(data_folder() / "traces" / TRACES[name])


def forecasts_of(name: str, first: int, seed: int) -> Forecasts:
    throughputs = read_throughputs(data_folder() / "traces" / "gavel-throughputs.json.gz")
    return Forecasts(replay_jobs(trace_of(name), KINDS, BOX_GPUS, throughputs, seed), first, seed)


def venus_quotas() -> dict[str, int]:
    return read_quotas(data_folder() / "traces" / "helios-venus-tenants.csv")


def prepare(name: str, networks: Path) -> Workload:
    evaluation = Evaluation.of([job.facts for job in replay_jobs(trace_of(name), KINDS, BOX_GPUS, None)])
    if not (file := networks / f"{name}.onnx").exists():
        from dualplane.forecast.training import TrainingConfig, train

        print(f"training on {name}", file=sys.stderr)
        file.write_bytes(train(evaluation.timeline, evaluation.split, TrainingConfig()))
    network, first = file.read_bytes(), int(evaluation.split.test[0])
    forecasts = forecasts_of(name, first, _SIZING_SEED)
    cluster = sized_for(forecasts.jobs, KINDS, forecasts.since_s)
    if name == "venus":
        cluster = cluster._replace(quotas=venus_quotas())
    return Workload(name, network, first, crowded(cluster, forecasts.by(DurationModel(network).on), forecasts.since_s))


def crowded(cluster: ReplayCluster, submissions: list[Submission], since_s: float) -> ReplayCluster:
    """The largest, in steps of one box of each kind, on which a fifth of the jobs wait under a simple rule."""

    @functools.cache
    def is_crowded(gpus: int) -> bool:
        runs = simulate(submissions, cluster._replace(gpus=dict.fromkeys(KINDS, gpus)), SIMPLE_RULES["fastest_first"])
        return metrics_of(runs, since_s).waited >= _WAITING_SHARE

    gpus = cluster.gpus[KINDS[0]]
    while is_crowded(gpus):
        gpus += BOX_GPUS
    while not is_crowded(gpus):
        gpus -= BOX_GPUS
    return cluster._replace(gpus=dict.fromkeys(KINDS, gpus))


def told_the_truth(submission: Submission) -> Submission:
    job, queued = submission
    return Submission(job, queued._replace(run_s={kind: job.run_s(kind) for kind in job.speeds}, low=1.0, high=1.0))


def trial(workload: Workload, seed: int, picture: Path | None) -> dict[str, dict[str, float]]:
    """Every arm, on the same jobs, boxes and forecasts."""
    print(f"replaying {workload.name} with seed {seed}", file=sys.stderr)
    forecasts, network = forecasts_of(workload.name, workload.first, seed), DurationModel(workload.network).on
    forecasts.follow(network, workload.cluster)
    submissions, since_s = forecasts.by(network), forecasts.since_s
    cases = {name: (submissions, rules) for name, rules in ARMS.items()} | {
        "simple_estimator": (forecasts.by(simple_estimator), Rules()),
        "no_interval": ([Submission(job, queued._replace(low=1.0, high=1.0)) for job, queued in submissions], Rules()),
        "true_durations": ([*map(told_the_truth, submissions)], Rules()),
    }
    figures, drawn = {}, {}
    for name, (told, rules) in cases.items():
        runs = simulate(told, workload.cluster, rules)
        figures[name] = metrics_of(runs, since_s)._asdict() | waits_by_half(runs, since_s)
        if picture and name in _DRAWN:
            drawn[name] = runs
    if picture:
        plot_waits(drawn, since_s, f"Venus, September 2020, seed {seed}; GPU speeds modelled", picture)
    return figures


def waits_by_half(runs: list[ReplayRun], since_s: float) -> dict[str, float]:
    """In a queue that grows without end, the later jobs wait about three times as long as the earlier."""
    whole = last_attempts(runs, since_s)
    halves = np.array_split([run.wait_s for run in sorted(whole, key=lambda run: run.job.facts.submit_s)], 2)
    return {"first_half_wait_s": float(halves[0].mean()), "second_half_wait_s": float(halves[1].mean())}


def summary(workload: Workload, trials: list[dict[str, dict[str, float]]]) -> dict[str, Any]:
    """Each ratio is the mean of the seeds' ratios."""

    def ratios(key: str, arm: str) -> list[float]:
        return [each["dualplane"][key] / each[arm][key] for each in trials]

    best = min(SIMPLE_RULES, key=lambda arm: sum(each[arm]["mean_wait_s"] for each in trials))
    rivals = {"best_simple": best} | {arm: arm for arm in trials[0] if arm != "dualplane"}
    intervals = {
        **{
            f"wait_cut_vs_{name}": mean_interval(1 - r for r in ratios("mean_wait_s", arm))
            for name, arm in rivals.items()
        },
        "work_per_gpu_gain": mean_interval(r - 1 for r in ratios("work_per_gpu", "type_blind")),
        "work_per_gpu_gain_vs_best_simple": mean_interval(r - 1 for r in ratios("work_per_gpu", best)),
        "p99_wait_s": mean_interval(each["dualplane"]["p99_wait_s"] for each in trials),
    }
    arms = {
        arm: {key: mean_interval(each[arm][key] for each in trials) for key in got} for arm, got in trials[0].items()
    }
    judged = trace_of(workload.name)[workload.first :]
    return {
        "jobs": len(judged),
        "jobs_narrowed": sum(job.gpus > BOX_GPUS for job in judged),
        "gpus": workload.cluster.gpus,
        "best_simple": best,
        **{key: interval["value"] for key, interval in intervals.items()},
        "policies": {arm: {key: interval["value"] for key, interval in got.items()} for arm, got in arms.items()},
        "intervals": intervals | {"policies": arms},
    }


def by_gpu_time(job: QueuedJob) -> float:
    return job.needs.gpus * job.run_s[ONE_KIND]


def reference_waits() -> dict[str, dict[str, float]]:
    """One kind of GPU, strict order, and each quota as a single box of its own."""
    jobs, quotas = trace_of("venus"), venus_quotas()

    def total_wait_s(own: list[JobFacts], gpus: int, rules: Rules) -> float:
        forecasts = Forecasts(replay_jobs([job._replace(tenant="") for job in own], [ONE_KIND], gpus, None), 0)
        told = [*map(told_the_truth, forecasts.by(simple_estimator))]
        return sum(run.wait_s for run in simulate(told, ReplayCluster({ONE_KIND: gpus}, box_gpus=gpus), rules))

    apart = [([job for job in jobs if job.tenant == tenant], gpus) for tenant, gpus in quotas.items()]
    cases = (apart, FIFO), (apart, FIFO._replace(rank=by_gpu_time)), ([(jobs, sum(quotas.values()))], FIFO)
    waits_s = (sum(total_wait_s(*pool, rules) for pool in pools) / len(jobs) for pools, rules in cases)
    return {
        name: {"mean_wait_s": wait_s, "reference_s": reference_s, "error": wait_s / reference_s - 1}
        for (name, reference_s), wait_s in zip(_REFERENCE_WAITS_S.items(), waits_s, strict=True)
    }


def measure(seeds: range, networks: Path, picture: Path | None) -> dict[str, Any]:
    began_s = time.monotonic()
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        preparing = [pool.submit(prepare, name, networks) for name in TRACES]
        reference, started = pool.submit(reference_waits), []
        for workload in (each.result() for each in preparing):
            drawn = {seeds[0]: picture} if workload.name == "venus" else {}
            started.append((workload, [pool.submit(trial, workload, seed, drawn.get(seed)) for seed in seeds]))
        traces = {each.name: summary(each, [one.result() for one in trials]) for each, trials in started}
    keys = (*HEADLINES, "work_per_gpu_gain_vs_best_simple", "wait_cut_vs_fifo", "wait_cut_vs_type_blind")
    return {
        **{key: statistics.median(each[key] for each in traces.values()) for key in keys},
        "network_wait_cut": {name: each["wait_cut_vs_simple_estimator"] for name, each in traces.items()},
        "p99_wait_s": {name: each["p99_wait_s"] for name, each in traces.items()},
        "gpu_speeds": "modelled from Gavel's measured throughputs; no trace records them",
        "seeds": [*seeds],
        "traces": traces,
        "reference_waits": reference.result(),
        "seconds": round(time.monotonic() - began_s),
    }


def show(result: dict[str, Any]) -> None:
    print(f"GPU speeds are {result['gpu_speeds']}")
    for name, trace in {**result["traces"], "median": result}.items():
        print(f"{name}: " + ", ".join(f"{key} {trace[key]:.3f}" for key in HEADLINES))
        for arm, each in trace.get("intervals", {}).get("policies", {}).items():
            mean, p99 = (
                "{value:,.0f} s ({low:,.0f} to {high:,.0f})".format(**each[key]) for key in ReplayMetrics._fields[:2]
            )
            print(f"  {arm:22} mean wait {mean}, p99 {p99}, work per GPU {each['work_per_gpu']['value']:.2f}")
    for name, each in result["reference_waits"].items():
        print(f"{name}: {each['mean_wait_s']:,.0f} s, {each['error']:+.2%} from the reference")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--first-seed", type=int, default=0, help="for the programs that jobs draw; tune from 1000")
    parser.add_argument("--seeds", type=int, default=SEEDS, choices=range(1, 101), metavar="N")
    parser.add_argument("--networks", type=Path, help="keep the trained networks in this folder, and use any there")
    parser.add_argument("--plot", type=Path, help="draw the waits on Venus into this file")
    options = parser.parse_args()
    data_folder()
    if not can_train():
        sys.exit("this needs PyTorch: pip install -e '.[train]'")
    with tempfile.TemporaryDirectory() as scratch:
        (networks := options.networks or Path(scratch)).mkdir(parents=True, exist_ok=True)
        result = measure(range(options.first_seed, options.first_seed + options.seeds), networks, options.plot)
    if options.json:
        print(json.dumps(result))
    else:
        show(result)


if __name__ == "__main__":
    main()
