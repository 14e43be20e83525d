"""What commands print. Reports go to standard output, and everything else to standard error."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Annotated

import typer
from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dualplane.schemas.api.status import Problem
from dualplane.schemas.wire.results import OK, Event, Result

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

# Without markup, so that a stream called [red] stays text.
stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)

_CLASSES_SHOWN = 3
_STREAMS_SHOWN = 5
_NO_TIME = "-".ljust(len("2000-01-01 00:00:00.000"))
_UNITS = (("d", 86_400), ("h", 3600), ("min", 60))


def printable(text: str) -> str:
    """Keeps a label or a reason from moving the cursor or breaking the line."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def say(line: str) -> None:
    with contextlib.suppress(OSError):  # It may go to a file on a full disk.
        stderr.print(printable(line), soft_wrap=True)


def report(line: str) -> None:
    print(printable(line), flush=True)


def report_json(document: str) -> None:
    print(document, flush=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable("-" if cell is None else str(cell))) for cell in row))
    return grid


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In a pipe, a row stays on one line however long it is."""
    console = stdout if stdout.is_terminal else Console(width=1000)
    console.print(table(headings, rows))


def counted(counts: Counter[str] | dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(counts).most_common())


def span(seconds: float) -> str:
    unit, length_s = next(((unit, length_s) for unit, length_s in _UNITS if seconds >= 2 * length_s), ("s", 1))
    return f"{max(seconds, 0) / length_s:.0f} {unit}"


def moment(unix_s: float) -> str:
    return f"{datetime.fromtimestamp(unix_s).isoformat(' ', 'seconds')} ({span(time.time() - unix_s)} ago)"


def print_problem(problem: Problem, indent: str = "") -> None:
    report(f"{indent}{problem.subject}: {problem.message}")
    if problem.streams and problem.subject != f"stream {problem.streams[0]}":
        more = len(problem.streams) - _STREAMS_SHOWN
        report(f"{indent}  {', '.join(problem.streams[:_STREAMS_SHOWN])}" + (f" and {more} more" if more > 0 else ""))
    if problem.since is not None:
        report(f"{indent}  since: {moment(problem.since)}")
    report(f"{indent}  fix: {problem.fix}")


def findings(result: Result) -> str:
    if result.status != OK:
        return result.reason or ""
    if result.embedding is not None:
        return f"an embedding of {len(result.embedding)} values"
    if result.tensors:
        return ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in result.tensors.items())
    classes = ", ".join(f"{each.label} {each.score:.2f}" for each in result.classes[:_CLASSES_SHOWN])
    return counted(Counter(detection.label for detection in result.detections)) or classes or "nothing"


def report_result(result: Result, *, as_json: bool) -> None:
    if as_json:
        report_json(result.model_dump_json())
    else:
        events = "".join(f"  [{_happened(event)}]" for event in result.events)
        when = _local_time(result.captured_at)
        report(f"{when}  {result.stream}  #{result.seq}  {result.status}  {findings(result)}{events}")


def _local_time(unix_s: float | None) -> str:
    """A frame that never reached a worker has none, and a producer may give any number."""
    if unix_s is not None:
        with contextlib.suppress(OverflowError, OSError, ValueError):
            return datetime.fromtimestamp(unix_s).isoformat(" ", "milliseconds")
    return _NO_TIME


def _happened(event: Event) -> str:
    words = (event.label, event.type, event.zone, event.line, event.direction, event.state)
    lasted = None if event.seconds is None else f"after {'at least ' * (event.seen is False)}{event.seconds:.1f} s"
    text = " ".join(filter(None, (*words, lasted)))
    if event.seen is False:
        text += ", end not seen"
    return f"{text}: {event.reason}" if event.reason else text


@contextlib.contextmanager
def progress_bars(*, in_bytes: bool) -> Iterator[Callable[[str, int, int | None], None]]:
    """Yields `update(what, done, total)`. Without a terminal, each piece of work gets one line as it starts."""
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn() if in_bytes else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=stderr,
        transient=True,
        redirect_stdout=stdout.is_terminal,
        disable=not stderr.is_terminal,
    )
    tasks: dict[str, progress.TaskID] = {}

    def update(what: str, done: int, total: int | None) -> None:
        if what not in tasks:
            tasks[what] = bars.add_task(printable(what), total=total)
            if bars.disable and in_bytes:
                say(what)
        bars.update(tasks[what], completed=done, total=total)

    with bars:
        yield update
