"""`dualplane trace evaluate`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from dualplane.cli.output import Json, print_table, progress_bars, report, report_json, say
from dualplane.forecast.evaluation import Evaluation
from dualplane.forecast.protocol import FEWEST_JOBS, can_train
from dualplane.forecast.traces import read_trace
from dualplane.schemas.errors import InvalidInput


def evaluate(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A job trace.")],
    simple: Annotated[bool, typer.Option("--simple", help="Train nothing, and score the simple estimator.")] = False,
    as_json: Json = False,
) -> None:
    """Train the duration predictor on the first 70% of a trace, tune it on the next 15%, and score it on the rest."""
    trial = Evaluation.of(read_trace(file))
    jobs, split, baselines = trial.timeline.size, trial.split, trial.baselines()
    if jobs < FEWEST_JOBS and not simple:
        say(f"the network needs {FEWEST_JOBS} jobs and this trace has {jobs}, so the simple estimator is scored")
    if simple or jobs < FEWEST_JOBS:
        method, scores = "simple", baselines["simple"]
    else:
        method, scores = "network", _train_and_score(trial)
    counts = {"jobs": jobs, "train_jobs": len(split.train), "tune_jobs": len(split.tune), "test_jobs": len(split.test)}
    if as_json:
        report_json(json.dumps({"method": method, **scores, **counts, "baselines": baselines}))
        return
    report("{jobs} jobs: {train_jobs} to train, {tune_jobs} to tune, {test_jobs} to test".format(**counts))
    print_table(
        ("ESTIMATOR", "MAE OF LN", "RMSE OF LN", "WITHIN 25%", "IN THE 80% INTERVAL"),
        [_row(name, scored) for name, scored in (baselines | {method: scores}).items()],
    )


def _train_and_score(trial: Evaluation) -> dict[str, float]:
    if not can_train():
        raise InvalidInput("training needs PyTorch; install dualplane with the extra train, or add --simple")
    with progress_bars(in_bytes=False) as update:
        return trial.network_scores(lambda done, steps: update("training", done, steps))


def _row(name: str, scores: dict[str, float]) -> tuple[str | None, ...]:
    coverage = f"{scores['coverage_80']:.1%}" if "coverage_80" in scores else None
    errors = (f"{scores[key]:.3f}" for key in ("mae_ln", "rmse_ln"))
    return (name.replace("_", " "), *errors, f"{scores['within_25']:.1%}", coverage)
