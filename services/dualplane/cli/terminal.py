"""What commands print. Reports go to standard output, and everything else to standard error."""

import contextlib
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer
from pydantic import BaseModel
from pydantic_core import to_jsonable_python
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dualplane.schemas.errors import InvalidInput

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Report: TypeAlias = "str | Table | Iterable[Report]"
"""A line, a table, or several of them."""

# Without markup, so that a stream called [red] stays text.
stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)

_UNITS = (("d", 86_400), ("h", 3600), ("min", 60))


def printable(text: str) -> str:
    """Keeps a label or a reason from moving the cursor or breaking the line."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def say(line: str) -> None:
    """Prints a line to standard error."""
    with contextlib.suppress(OSError):  # It may go to a file on a full disk.
        stderr.print(printable(line), soft_wrap=True)


def report(text: Report) -> None:
    """Prints to standard output. In a pipe, a table's row stays on one line however long it is."""
    if isinstance(text, str):
        print(printable(text), flush=True)
    elif isinstance(text, Table):
        (stdout if stdout.is_terminal else Console(width=1000)).print(text)
    else:
        for part in text:
            report(part)


def report_reply(reply: BaseModel | dict[str, Any], text: Report, *, as_json: bool, **dump_options: Any) -> None:
    """Prints the reply as JSON, or else the text that says the same to a person."""
    if as_json:
        print(json_of(reply, **dump_options) if isinstance(reply, BaseModel) else json.dumps(reply), flush=True)
    else:
        report(text)


def json_of(reply: BaseModel, **dump_options: Any) -> str:
    """Its reader expects UTF-8, which ASCII is too."""
    try:
        return reply.model_dump_json(ensure_ascii=stdout.encoding != "utf-8", **dump_options)
    except ValueError:  # A file's name has bytes that are not UTF-8. Python's escapes for them lead back to the file.
        return json.dumps(reply.model_dump(**dump_options), default=to_jsonable_python, separators=(",", ":"))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable("-" if cell is None else str(cell))) for cell in row))
    return grid


def counted(counts: Counter[str] | dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(counts).most_common())


def span(seconds: float) -> str:
    """A duration in a unit that suits it, such as `3 min`."""
    unit, length_s = next(((unit, length_s) for unit, length_s in _UNITS if seconds >= 2 * length_s), ("s", 1))
    return f"{max(seconds, 0) / length_s:.0f} {unit}"


def moment(unix_s: float) -> str:
    return f"{datetime.fromtimestamp(unix_s).isoformat(' ', 'seconds')} ({span(time.time() - unix_s)} ago)"


@contextlib.contextmanager
def progress_bars(*, in_bytes: bool) -> Iterator[Callable[[str, int, int | None], None]]:
    """Yields `update(what, done, total)`. Without a terminal, each piece of work gets one line as it starts."""
    from rich import progress  # Slow to import, and few commands need it.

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


def check_plot_file(file: Path) -> None:
    """Comes before the work that is to be plotted, which can take minutes."""
    if file.suffix.lower() not in (".png", ".svg", ".pdf") or not os.access(file.parent, os.W_OK):
        raise InvalidInput(f"cannot plot to {file}; name a .png, .svg, .pdf file in a writable folder")
    if find_spec("matplotlib") is None:
        raise InvalidInput(
            "--plot needs matplotlib, which the services' image and the base install leave out; "
            "run this command where dualplane[cpu] is installed, or leave --plot out"
        )
