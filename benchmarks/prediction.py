"""How well durations are predicted on public traces, beside LightGBM and simpler rules."""

import argparse
import dataclasses
import json
import sys
import time
from importlib.util import find_spec
from typing import Any

import numpy as np

from benchmarks.data import data_folder
from dualplane.forecast.evaluation import Evaluation, scores
from dualplane.forecast.graph import JobGraphBuilder
from dualplane.forecast.model import DurationModel
from dualplane.forecast.timeline import Timeline
from dualplane.forecast.traces.reader import read_trace
from dualplane.policy.jobs.facts import JobFacts

TRACES = {"venus": "helios-venus-september", "philly": "philly", "alibaba": "alibaba-2020-sample"}

_TIMED = 500
_HISTORY = 10_000


def measure(jobs: list[JobFacts]) -> dict[str, Any]:
    from benchmarks.predicting.boosting import tuned_lightgbm
    from dualplane.forecast.training import TrainingConfig, train

    trial = Evaluation.of(jobs)
    timeline, split, recipe = trial.timeline, trial.split, TrainingConfig()
    uniform = dataclasses.replace(recipe, shape=dataclasses.replace(recipe.shape, attention=False))

    def score(model: DurationModel) -> dict[str, float]:
        return scores(timeline.predict(model.on(timeline), split.test), trial.truth_ln)

    began_s = time.process_time()
    model = DurationModel(train(timeline, split, recipe))
    training_s = time.process_time() - began_s
    return {
        **score(model),
        **latency(model, timeline, [jobs[row] for row in split.test[-_TIMED:]]),
        "index_ms": index_ms(jobs[-_HISTORY:]),
        "training_cpu_s": training_s,
        "jobs": len(jobs),
        "without_attention": score(DurationModel(train(timeline, split, uniform))),
        "lightgbm": tuned_lightgbm(trial),
        "baselines": trial.baselines(),
    }


def latency(model: DurationModel, timeline: Timeline, jobs: list[JobFacts]) -> dict[str, float]:
    """One job at a time: finding its neighbours, the features, ONNX Runtime and the quantiles."""
    estimate, times_ms = model.on(timeline), []
    for job in jobs:
        began_s = time.perf_counter()
        estimate(timeline.query(job, [job.device]))
        times_ms.append(1000 * (time.perf_counter() - began_s))
    return {"predict_ms": float(np.median(times_ms)), "predict_p99_ms": float(np.percentile(times_ms, 99))}


def index_ms(jobs: list[JobFacts]) -> float:
    """What the service spends once for all the jobs that are new at a tick."""
    began_s = time.process_time()
    JobGraphBuilder(Timeline(jobs))
    return 1000 * (time.process_time() - began_s)


def print_table(results: dict[str, dict[str, Any]]) -> None:
    print(f"{'trace':10}{'estimator':20}{'mae_ln':>8}{'rmse_ln':>9}{'within_25':>11}{'coverage_80':>13}")
    for trace, result in results.items():
        others = {arm: result[arm] for arm in ("without_attention", "lightgbm")}
        for arm, got in ({"network": result} | others | result["baselines"]).items():
            coverage = f"{got['coverage_80']:13.3f}" if "coverage_80" in got else ""
            print(f"{trace:10}{arm:20}{got['mae_ln']:8.3f}{got['rmse_ln']:9.3f}{got['within_25']:11.3f}{coverage}")
        print(f"{trace:10}one prediction takes {result['predict_ms']:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", nargs="+", choices=TRACES, default=list(TRACES))
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if not (find_spec("torch") and find_spec("lightgbm")):
        sys.exit("this needs PyTorch and LightGBM: pip install -e '.[train]' -r benchmarks/predicting/requirements.txt")
    folder, results = data_folder() / "traces", {}
    for name in arguments.traces:
        print(f"training on {name}...", file=sys.stderr)
        results[name] = measure(read_trace(folder / f"{TRACES[name]}.csv.gz"))
    if arguments.json:
        by_trace = {key: {name: got[key] for name, got in results.items()} for key in ("mae_ln", "coverage_80")}
        slowest_ms = max(got["predict_ms"] for got in results.values())
        print(json.dumps({**by_trace, "predict_ms": slowest_ms, "traces": results}))
    else:
        print_table(results)


if __name__ == "__main__":
    main()
