"""`dualplane trace`: try the predictor or the queue on a job trace, with no cluster."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from dualplane.cli.terminal import (
    Json,
    Report,
    check_plot_file,
    counted,
    printable,
    progress_bars,
    report_reply,
    say,
    table,
)
from dualplane.forecast.evaluation import FEWEST_JOBS, Evaluation, can_train
from dualplane.forecast.simple import simple_estimator
from dualplane.forecast.timeline import Estimator, Timeline
from dualplane.forecast.traces.reader import read_trace
from dualplane.policy.jobs.facts import JobFacts
from dualplane.policy.jobs.queue import Rules
from dualplane.schemas.errors import InvalidInput
from dualplane.simulator.replay.baselines import FIFO, SIMPLE_RULES
from dualplane.simulator.replay.cluster import (
    BOX_GPUS,
    ONE_KIND,
    ReplayCluster,
    ReplayJob,
    in_equal_parts,
    replay_jobs,
    sized_for,
)
from dualplane.simulator.replay.engine import simulate
from dualplane.simulator.replay.forecasts import Forecasts
from dualplane.simulator.replay.inputs import MOST_GPUS, read_quotas, read_throughputs
from dualplane.simulator.replay.metrics import metrics_of, wait_cut, work_gain

app = typer.Typer(no_args_is_help=True, help="Try the predictor or the job queue on a trace, with no cluster.")


@app.command()
def evaluate(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A job trace.")],
    simple: Annotated[bool, typer.Option("--simple", help="Train nothing, and score the simple estimator.")] = False,
    as_json: Json = False,
) -> None:
    """Train the duration predictor on the first 70% of a trace, tune it on the next 15%, and score it on the rest."""
    evaluation = Evaluation.of(read_trace(file))
    jobs, split, baselines = evaluation.timeline.size, evaluation.split, evaluation.baselines()
    if jobs < FEWEST_JOBS and not simple:
        say(f"the network needs {FEWEST_JOBS} jobs and this trace has {jobs}, so the simple estimator is scored")
    if simple or jobs < FEWEST_JOBS:
        method, scores = "simple", baselines["simple"]
    else:
        method, scores = "network", _train_and_score(evaluation)
    counts = {"jobs": jobs, "train_jobs": len(split.train), "tune_jobs": len(split.tune), "test_jobs": len(split.test)}
    headline = "{jobs} jobs: {train_jobs} to train, {tune_jobs} to tune, {test_jobs} to test".format(**counts)
    rows = [_row(name, scored) for name, scored in (baselines | {method: scores}).items()]
    text = headline, table(("ESTIMATOR", "MAE OF LN", "RMSE OF LN", "WITHIN 25%", "IN THE 80% INTERVAL"), rows)
    report_reply({"method": method, **scores, **counts, "baselines": baselines}, text, as_json=as_json)


def _train_and_score(evaluation: Evaluation) -> dict[str, float]:
    if not can_train():
        raise InvalidInput("training needs PyTorch; install dualplane with the extra train, or add --simple")
    from dualplane.forecast.training import train_and_score

    with progress_bars(in_bytes=False) as update:
        return train_and_score(evaluation, lambda done, steps: update("training", done, steps))


def _row(name: str, scores: dict[str, float]) -> tuple[str | None, ...]:
    coverage = f"{scores['coverage_80']:.1%}" if "coverage_80" in scores else None
    errors = (f"{scores[key]:.3f}" for key in ("mae_ln", "rmse_ln"))
    return (name.replace("_", " "), *errors, f"{scores['within_25']:.1%}", coverage)


@app.command()
def replay(
    file: Annotated[Path, typer.Argument(help="The trace.")],
    gpus: Annotated[
        list[str] | None,
        typer.Option(metavar="[TYPE=]N", help="The cluster; repeat it for each type. By default sized from the trace."),
    ] = None,
    tenants: Annotated[Path | None, typer.Option(help="Guarantees: a CSV file with the columns tenant,gpus.")] = None,
    speeds: Annotated[Path | None, typer.Option(help="Throughputs by GPU type and program, in JSON.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the waits into this PNG, SVG or PDF file.")] = None,
    simple: Annotated[bool, typer.Option("--simple", help="Train nothing, and use the simple estimator.")] = False,
    as_json: Json = False,
) -> None:
    """Run the job queue's policy over a trace, and plot the result."""
    if plot:
        check_plot_file(plot)
    throughputs = read_throughputs(speeds) if speeds else None
    kinds = [*next(iter(throughputs.values()))] if throughputs else []
    supply = _supply(gpus or [], kinds)
    kinds = sorted(supply or kinds or [ONE_KIND])
    facts = _gpu_jobs(read_trace(file))
    quotas = _quotas(tenants, facts) if tenants else {}
    if quotas and not supply:
        supply = in_equal_parts(sum(quotas.values()), kinds)
    jobs = replay_jobs(facts, kinds, min(BOX_GPUS, max(supply.values(), default=BOX_GPUS)), throughputs)
    method, estimator, first = _predictor(jobs, simple)
    forecasts = Forecasts(jobs, first)
    since_s = forecasts.since_s
    cluster = ReplayCluster(supply) if supply else sized_for(jobs, kinds, since_s)
    cluster = cluster._replace(quotas=quotas or cluster.quotas)

    forecasts.follow(estimator, cluster)
    submissions = forecasts.by(estimator)
    rivals = SIMPLE_RULES if throughputs else {"fifo_backfill": SIMPLE_RULES["fifo_backfill"]}
    policies = {"dualplane": Rules(), "fifo": FIFO} | rivals
    runs = {name: simulate(submissions, cluster, rules) for name, rules in policies.items()}
    figures = {name: metrics_of(each, since_s) for name, each in runs.items()}
    ours, blind = figures["dualplane"], figures.get("type_blind")
    judged = [job for job in jobs if job.facts.submit_s >= since_s]
    result = {
        "jobs": len(judged),
        "jobs_narrowed": sum(job.is_narrowed for job in judged),
        "gpus": cluster.gpus,
        "guarantees": len(cluster.quotas),
        "method": method,
        "speeds": "modelled" if throughputs else "equal",
        "wait_cut_vs_best_simple": wait_cut(ours, min((figures[name] for name in rivals), key=lambda m: m.mean_wait_s)),
        "wait_cut_vs_fifo": wait_cut(ours, figures["fifo"]),
        "wait_cut_vs_type_blind": blind and wait_cut(ours, blind),
        "work_per_gpu_gain": blind and work_gain(ours, blind),
        "policies": {name: each._asdict() for name, each in figures.items()},
    }
    report_reply(result, _describe(result), as_json=as_json)
    if plot:
        from dualplane.simulator.replay.plot import plot_waits

        plot_waits(runs, since_s, printable(f"{file.name}: {_headline(result)}"), plot)


def _predictor(jobs: Sequence[ReplayJob], simple: bool) -> tuple[str, Callable[[Timeline], Estimator], int]:
    """With the first job that it has not learnt from."""
    if not simple and (len(jobs) < FEWEST_JOBS or not can_train()):
        say(f"the network needs {FEWEST_JOBS} jobs and the extra train, so the simple estimator predicts durations")
    elif not simple:
        from dualplane.forecast.model import DurationModel
        from dualplane.forecast.training import TrainingConfig, train

        past = Evaluation.of([job.facts._replace(device="") for job in jobs])
        with progress_bars(in_bytes=False) as update:
            file = train(past.timeline, past.split, TrainingConfig(), lambda *steps: update("training", *steps))
        return "network", DurationModel(file).on, int(past.split.test[0])
    return "simple", simple_estimator, 0


def _supply(words: Sequence[str], kinds: list[str]) -> dict[str, int]:
    supply: dict[str, int] = {}
    for word in words:
        match = re.fullmatch(r"(?:(.+)=)?([0-9]{1,7})", word.strip())
        if not match or not 1 <= int(match[2]) <= MOST_GPUS:
            raise InvalidInput(f"--gpus is {word!r}; write 1 to {MOST_GPUS} GPUs as 64 or v100=64")
        kind = match[1] or ONE_KIND
        if kind in supply:
            raise InvalidInput(f"--gpus names {kind!r} twice; give each type once")
        if kinds and kind not in kinds:
            raise InvalidInput(f"--speeds has no type {kind!r}; give --gpus TYPE=N with one of {', '.join(kinds)}")
        supply[kind] = int(match[2])
    if len(supply) > 1 and not kinds:
        say("every type counts as equally fast; --speeds tells them apart")
    return supply


def _gpu_jobs(jobs: list[JobFacts]) -> list[JobFacts]:
    if not (kept := [job for job in jobs if job.gpus]):
        say("no job asks for a GPU, so each counts as asking for one")
        return [job._replace(gpus=1.0) for job in jobs]
    if len(kept) < len(jobs):
        say(f"left out {len(jobs) - len(kept)} of {len(jobs)} jobs, which need no GPU")
    return kept


def _quotas(file: Path, jobs: Sequence[JobFacts]) -> dict[str, int]:
    quotas, tenants = read_quotas(file), Counter(job.tenant for job in jobs)
    if missing := [tenant for tenant in tenants if tenant not in quotas]:
        raise InvalidInput(f"--tenants lacks {missing[0]!r}, which has {tenants[missing[0]]} jobs; add a row for it")
    return quotas


def _headline(result: dict[str, Any]) -> str:
    shares = f", guaranteed to {result['guarantees']} tenants" if result["guarantees"] > 1 else ""
    speeds = ", speeds modelled" if result["speeds"] == "modelled" else ""
    return f"{result['jobs']:,} jobs on {counted(result['gpus'])}{shares}{speeds}"


def _describe(result: dict[str, Any]) -> Iterator[Report]:
    yield _headline(result)
    if result["method"] == "network":
        yield "these are the last of the trace, and the network was trained on the rest"
    if result["jobs_narrowed"]:
        yield f"{result['jobs_narrowed']:,} jobs were wider than a box, and ran for longer on fewer GPUs"
    times = ("mean_wait_s", "p99_wait_s", "max_wait_s", "mean_completion_s")
    yield table(
        ("policy", "mean wait", "p99 wait", "longest wait", "mean completion", "waited", "work per GPU"),
        (
            (name, *(f"{each[key]:,.0f} s" for key in times), f"{each['waited']:.0%}", f"{each['work_per_gpu']:.2f}")
            for name, each in result["policies"].items()
        ),
    )
