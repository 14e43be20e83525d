"""`dualplane explain`: one stream's placement, time, losses and moves, in plain words."""

import time
from collections.abc import Iterator
from typing import Annotated

import typer

from dualplane.cli.output import Json, counted, print_problem, report, report_json, span
from dualplane.client import Explanation
from dualplane.client.blocking import connect
from dualplane.schemas.control.heartbeat import RECENT_S

_BAR_CELLS = 20


def explain(
    stream: Annotated[str, typer.Argument(help="TENANT/NAME, as `dualplane status` shows it.")], as_json: Json = False
) -> None:
    """Say why a stream runs where it does, where its time goes, why frames were shed, and how it has moved."""
    with connect() as cluster:
        told = cluster.explain(stream)
    if as_json:
        report_json(told.model_dump_json())
        return
    report(_headline(told))
    if told.problems:
        report("")
        report("Problems")
    for problem in told.problems:
        print_problem(problem, indent="  ")
    for title, lines in (
        ("Placement", _placement(told)),
        (f"Time, over the last {RECENT_S:g} s", _time(told)),
        ("Frames, since its worker took it", _frames(told)),
        ("Last moves", _moves(told, time.time())),
    ):
        report("")
        report(title)
        for line in lines:
            report(f"  {line}")


def _headline(told: Explanation) -> str:
    stream = told.stream
    where = f" on {stream.worker}" if stream.worker else ""
    camera = f", camera {stream.camera}" if stream.camera else ""
    facts = f"model {stream.model}, {stream.delivery}, {stream.fps:.1f} frames/s{camera}"
    return f"{stream.name} is {stream.state}{where}: {facts}"


def _placement(told: Explanation) -> Iterator[str]:
    yield from told.placement.split("; ") if told.stream.worker else [told.placement]
    yield from (f"not {other.name}: {other.why_not}" for other in told.elsewhere)


def _time(told: Explanation) -> Iterator[str]:
    latency, deadline_ms, stages = told.stream.latency_ms, told.stream.deadline_ms, told.stages
    if latency is None:
        yield "no frame was run"
        return
    against = f", against a deadline of {deadline_ms:g} ms" if deadline_ms else ""
    yield f"median {latency.p50:g} ms, 99th percentile {latency.p99:g} ms{against}"
    if stages is None:
        yield "its worker did not say where the time goes; try again"
        return
    parts_ms = {
        "broker and network": stages.link_ms,
        "waiting for a device": stages.queue_ms,
        "decoding": stages.decode_ms,
        "model": stages.infer_ms,
        "the rest": stages.rest_ms,
    }
    for name, taken_ms in parts_ms.items():
        bar = "#" * round(_BAR_CELLS * taken_ms / (sum(parts_ms.values()) or 1))
        yield f"{name:<21}{taken_ms:8.1f} ms  {bar}".rstrip()


def _frames(told: Explanation) -> Iterator[str]:
    yield counted(told.stream.outcomes) or "none"
    yield from (f"{each.frames} {each.reason}: {each.meaning}" for each in told.not_ok)


def _moves(told: Explanation, now: float) -> Iterator[str]:
    for move in reversed(told.stream.moves):
        yield f"{span(now - move.at)} ago, {move.source} > {move.target}: {move.reason}"
    if not told.stream.moves:
        yield "none"
