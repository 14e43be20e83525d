"""`dualplane demo`: a whole cluster on real footage, gone again afterwards."""

import asyncio
import contextlib
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.text import Text

from dualplane.cli.commands.model import MODEL_HELP, Colour, Decoder, Labels, Scale
from dualplane.cli.site import LocalSite
from dualplane.cli.terminal import Json, counted, printable, say, stderr, stdout, table
from dualplane.cli.views.results import findings, report_result
from dualplane.client import Cluster, Status
from dualplane.client.gateway import GatewayClient
from dualplane.media.files.reader import demo_clip, read_frames
from dualplane.schemas.errors import Unavailable, validated
from dualplane.schemas.site.cameras import SourceOptions, is_camera, redact_source
from dualplane.schemas.site.models import ModelSpec
from dualplane.schemas.site.spec import Site, StreamSpec
from dualplane.schemas.wire.results import OK, Result

_ROWS = 11
_COLOURS = ("cyan", "green", "yellow", "magenta", "blue", "red")

_MODEL = "detr-resnet-50"
_CAMERAS = ("default/camera-1", "default/camera-2")
_WORKERS = 2
_LOAD = 0.55  # The rest is for the brokers, the video's decoding and whatever else this machine does.
_MAX_FPS = 12.5
_UNATTENDED_S = 30.0
_FIRST_RESULT_TIMEOUT_S = 120.0


@dataclass(frozen=True)
class _DemoPlan:
    models: LocalSite
    source: SourceOptions
    sample: bytes
    """A frame to time the model on."""
    seconds: float | None
    as_json: bool


def demo(
    source: Annotated[str | None, typer.Option(help="A camera, a video or a folder; by default, a street.")] = None,
    seconds: Annotated[
        float | None,
        typer.Option(min=0, help="How long to run after the first result. By default until Ctrl-C, or 30 in a pipe."),
    ] = None,
    model: Annotated[str, typer.Option(help=MODEL_HELP)] = _MODEL,
    decoder: Decoder = None,
    labels: Labels = None,
    colour: Colour = None,
    scale: Scale = None,
    as_json: Json = False,
) -> None:
    """Run a whole cluster on real footage, and show what it sees."""
    from dualplane.cli.local.broker_programs import install_hint, missing_brokers
    from dualplane.cli.local.cluster import LocalCluster, stop_undisturbed

    options, sample = _first_frame(source or str(demo_clip()))
    spec = validated(ModelSpec, source=model, decoder=decoder, labels=labels, colour=colour, scale=scale)
    if seconds is None and not stdout.is_terminal:
        seconds = _UNATTENDED_S
    plan = _DemoPlan(LocalSite(Site(models={"demo": spec}), Path.cwd()), options, sample, seconds, as_json)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        plan.models.prefetch()
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dualplane-demo-")))
        if missing := missing_brokers():
            say(
                f"{' and '.join(missing)} not found, so the demo runs on in-memory planes; to install: {install_hint()}"
            )
            asyncio.run(_in_memory(folder, plan))
            return
        with stderr.status("starting NATS, RabbitMQ and the services"):
            local = stack.enter_context(LocalCluster(folder, workers=_WORKERS, disposable=True).running())
        stack.callback(stop_undisturbed)
        asyncio.run(_run(Cluster(local.gateway()), local.gateway(), plan))


def _first_frame(source: str) -> tuple[SourceOptions, bytes]:
    """Also finds what is wrong with the source before anything is started."""
    from dualplane.media.probe import read_briefly

    options = validated(SourceOptions, source=source)
    if is_camera(source):
        return options, read_briefly(options, seconds=0)[0].image
    path = Path(source).absolute()
    with contextlib.closing(read_frames(path)) as source_frames:
        return SourceOptions(source=str(path)), next((encoded.image for encoded in source_frames), b"")


async def _in_memory(folder: Path, plan: _DemoPlan) -> None:
    from dualplane.cli.local.in_memory import MemoryCluster

    async with MemoryCluster(folder, workers=_WORKERS, history=True).running() as local:
        await _run(local.client(), local.gateway(), plan)


async def _run(cluster: Cluster, gateway: GatewayClient, plan: _DemoPlan) -> None:
    async with (
        contextlib.aclosing(cluster),
        contextlib.aclosing(gateway),
        cluster.subscribe("default/*") as results,
    ):
        source = plan.source.source or ""
        # A real camera gets one connection, and so one stream.
        title, names = (redact_source(source), _CAMERAS[:1]) if is_camera(source) else (Path(source).name, _CAMERAS)
        for note in (await plan.models.apply(gateway)).notes:
            say(note)
        with stderr.status("warming the model up and timing it"):
            await cluster.infer(plan.sample, model="demo")
            fps, service_s = _sustainable_rate(await cluster.status())
            camera = StreamSpec(model="demo", fps=fps, deadline=min(max(1, 4 * service_s), 60), **dict(plan.source))
            await LocalSite(Site(streams=dict.fromkeys(names, camera)), Path.cwd()).apply(gateway)
            first = await _first_result(results, cluster)
        say(f"{title}: {len(names)} camera{'s' * (len(names) > 1)} at {fps:g} frames/s, on {_WORKERS} workers")
        # A browser sends a fragment to no server, and this token ends with the demo.
        say(f"dashboard: {gateway.url}/#token={gateway.token}")
        with _showing(as_json=plan.as_json) as display, contextlib.suppress(TimeoutError):
            display(first)
            async with asyncio.timeout(plan.seconds):
                async for result in results:
                    display(result)


def _sustainable_rate(status: Status) -> tuple[float, float]:
    """A camera's frames a second, and the time for one frame."""
    from dualplane.inference.devices import usable_cores

    service_s = (status.models[0].service_ms or 1.0) / 1000
    devices = [device for worker in status.workers for device in worker.devices]
    has_gpu = any(device.id != "cpu" for device in devices)  # Its slots take turns.
    slots = 1 if has_gpu else min(usable_cores(), sum(device.slots for device in devices))
    return float(f"{min(_MAX_FPS, _LOAD * slots / service_s / len(_CAMERAS)):.3g}"), service_s


async def _first_result(results: AsyncIterator[Result], cluster: Cluster) -> Result:
    try:
        async with asyncio.timeout(_FIRST_RESULT_TIMEOUT_S):
            return await anext(results)
    except TimeoutError:
        problems = [str(problem) for problem in (await cluster.status()).problems]
        raise Unavailable(f"no result came in {_FIRST_RESULT_TIMEOUT_S:g} s; {'; '.join(problems)}") from None


@contextlib.contextmanager
def _showing(*, as_json: bool) -> Iterator[Callable[[Result], None]]:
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
    """For each camera, its counts and a sketch of the latest boxes."""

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
