"""The demo's live view: for each camera, its counts and a sketch of the latest boxes."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.text import Text

from dualplane.cli.terminal import counted, printable, stdout, table
from dualplane.cli.views.results import findings, report_result
from dualplane.schemas.wire.results import OK, Result

_ROWS = 11
_COLOURS = ("cyan", "green", "yellow", "magenta", "blue", "red")


@contextlib.contextmanager
def showing(*, as_json: bool) -> Iterator[Callable[[Result], None]]:
    """Yields the function that shows a result. Without a terminal, that prints one line."""
    if as_json or not stdout.is_terminal:
        yield lambda result: report_result(result, as_json=as_json)
        return
    view = _LiveView()
    with Live(console=stdout, auto_refresh=False) as live:

        def show(result: Result) -> None:
            view.add(result)
            live.update(view.render(stdout.width), refresh=True)

        yield show


class _LiveView:
    def __init__(self) -> None:
        self._latest: dict[str, Result] = {}
        self._latency_ms: dict[str, float] = {}
        self._outcomes: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def add(self, result: Result) -> None:
        self._outcomes[result.stream][result.status] += 1
        if result.status == OK or result.stream not in self._latest:
            self._latest[result.stream] = result
            self._latency_ms[result.stream] = (time.time() - (result.captured_at or time.time())) * 1000

    def render(self, width: int) -> RenderableType:
        latest = [result for _, result in sorted(self._latest.items())]
        columns = max(16, min(60, width // len(latest) - 4))
        pictures = [Panel(sketch(each, columns), title=Text(each.stream), padding=0, expand=False) for each in latest]
        rows = [
            (
                each.stream,
                f"{each.worker} ({each.device})",
                f"{self._latency_ms[each.stream]:.0f} ms",
                counted(self._outcomes[each.stream]),
                findings(each),
            )
            for each in latest
        ]
        figures = table(("STREAM", "WORKER", "LATENCY", "OUTCOMES", "SEES"), rows)
        return Group(Columns(pictures), figures, Text("Ctrl-C stops the demo.", style="dim"))


def sketch(result: Result, columns: int) -> Text:
    """The boxes in line-drawing characters, the highest score on top."""
    cells = [[(" ", "")] * columns for _ in range(_ROWS)]
    for detection in sorted(result.detections, key=lambda each: each.score):
        x1, y1, x2, y2 = detection.box
        left, right = (min(columns - 1, int(x * columns / (result.width or 1))) for x in (x1, x2))
        top, bottom = (min(_ROWS - 1, int(y * _ROWS / (result.height or 1))) for y in (y1, y2))
        colour = _COLOURS[sum(detection.label.encode()) % len(_COLOURS)]
        inner = max(0, right - left - 1)
        for row in range(top, bottom + 1):
            cells[row][left] = cells[row][right] = ("│", colour)
        edges = ((bottom, f"└{'─' * inner}┘"), (top, f"┌{printable(detection.label).ljust(inner, '─')}┐"))
        for row, edge in edges:
            for column, character in zip(range(left, columns), edge, strict=False):
                cells[row][column] = (character, colour)
    return Text("\n").join(Text.assemble(*row) for row in cells)
