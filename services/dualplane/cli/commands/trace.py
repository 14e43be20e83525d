"""`dualplane trace`: try the predictor or the queue on a job trace, with no cluster."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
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
from dualplane.forecast.traces.reader import read_trace
from dualplane.policy.jobs.facts import JobFacts
from dualplane.schemas.errors import InvalidInput
from dualplane.simulator.replay import cluster
from dualplane.simulator.replay.cluster import replay_jobs
from dualplane.simulator.replay.engine import FIFO, TYPE_BLIND, Policy, metrics_of, simulate, wait_cut, work_gain
from dualplane.simulator.replay.inputs import MOST_GPUS, read_quotas, read_throughputs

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
    tenants: Annotated[Path | None, typer.Option(help="Fixed quotas: a CSV file with the columns tenant,gpus.")] = None,
    speeds: Annotated[Path | None, typer.Option(help="Throughputs by GPU type and program, in JSON.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the waits into this PNG, SVG or PDF file.")] = None,
    as_json: Json = False,
) -> None:
    """Run the job queue's policy over a trace, and plot the result."""
    if plot:
        check_plot_file(plot)
    throughputs = read_throughputs(speeds) if speeds else None
    kinds = [*next(iter(throughputs.values()))] if throughputs else []
    supply = _supply(gpus or [], kinds)
    jobs = _gpu_jobs(read_trace(file))
    pools = _pools(jobs, supply, read_quotas(tenants) if tenants else None, kinds)
    replayed = replay_jobs(jobs, pools, throughputs)
    shared = cluster.pooled(pools)

    runs_by_policy = {"dualplane": simulate(replayed, pools, Policy()), "fifo": simulate(replayed, pools, FIFO)}
    if throughputs:
        runs_by_policy["type_blind"] = simulate(replayed, pools, TYPE_BLIND)
    if len(pools) > 1:
        runs_by_policy["lending"] = simulate(replayed, shared, Policy())
    figures = {name: metrics_of(runs) for name, runs in runs_by_policy.items()}
    ours, blind = figures["dualplane"], figures.get("type_blind")
    result = {
        "jobs": len(replayed),
        "jobs_narrowed": sum(job.is_narrowed for job in replayed),
        "gpus": shared[cluster.EVERYONE],
        "pools": len(pools),
        "speeds": "modelled" if throughputs else "equal",
        "wait_cut_vs_fifo": wait_cut(ours, figures["fifo"]),
        "wait_cut_vs_type_blind": blind and wait_cut(ours, blind),
        "work_per_gpu_gain": blind and work_gain(ours, blind),
        "policies": {name: each._asdict() for name, each in figures.items()},
    }
    report_reply(result, _describe(result), as_json=as_json)
    if plot:
        from dualplane.simulator.replay.plot import plot_waits

        plot_waits(runs_by_policy, printable(f"{file.name}: {_headline(result)}"), plot)


def _supply(words: Sequence[str], kinds: list[str]) -> dict[str, int]:
    supply: dict[str, int] = {}
    for word in words:
        match = re.fullmatch(r"(?:(.+)=)?([0-9]{1,7})", word.strip())
        if not match or not 1 <= int(match[2]) <= MOST_GPUS:
            raise InvalidInput(f"--gpus is {word!r}; write 1 to {MOST_GPUS} GPUs as 64 or v100=64")
        kind = match[1] or cluster.ONE_KIND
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


def _pools(
    jobs: Sequence[JobFacts], supply: dict[str, int], quotas: dict[str, int] | None, kinds: list[str]
) -> cluster.Pools:
    if supply and quotas is None:
        return {cluster.EVERYONE: supply}
    if quotas is None:
        quotas = cluster.quotas_from_demand(jobs)
    tenants = Counter(job.tenant for job in jobs)
    if missing := [tenant for tenant in tenants if tenant not in quotas]:
        raise InvalidInput(f"--tenants lacks {missing[0]!r}, which has {tenants[missing[0]]} jobs; add a row for it")
    if not supply:
        return cluster.in_equal_parts(quotas, kinds or [cluster.ONE_KIND])
    pools = cluster.in_proportion(quotas, supply)
    if empty := [tenant for tenant in tenants if not pools[tenant]]:
        raise InvalidInput(f"the share of {empty[0]!r} is less than one GPU; raise --gpus, or leave --tenants out")
    return pools


def _headline(result: dict[str, Any]) -> str:
    shares = f"{result['pools']} fixed quotas" if result["pools"] > 1 else "one pool"
    speeds = ", speeds modelled" if result["speeds"] == "modelled" else ""
    return f"{result['jobs']:,} jobs on {counted(result['gpus'])}, in {shares}{speeds}"


def _describe(result: dict[str, Any]) -> Iterator[Report]:
    yield _headline(result)
    if result["jobs_narrowed"]:
        yield f"{result['jobs_narrowed']:,} jobs were wider than their pool, and ran for longer on fewer GPUs"
    times = ("mean_wait_s", "p99_wait_s", "max_wait_s", "mean_completion_s")
    yield table(
        ("policy", "mean wait", "p99 wait", "longest wait", "mean completion", "waited", "work per GPU"),
        (
            (name, *(f"{each[key]:,.0f} s" for key in times), f"{each['waited']:.0%}", f"{each['work_per_gpu']:.2f}")
            for name, each in result["policies"].items()
        ),
    )
