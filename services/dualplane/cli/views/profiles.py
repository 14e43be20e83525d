"""A profile as a table and as a plot."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dualplane.cli.terminal import printable
from dualplane.policy.profiles.fitting import fit
from dualplane.schemas.api.status import ProfileStatus
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.records.cluster import ProfileRecord
from dualplane.schemas.records.profiles import Cost, Sample

if TYPE_CHECKING:
    from matplotlib.axes import Axes

HEADINGS = ("INPUT", "BATCH", "TRANSFER MS", "COMPUTE MS", "FITTED MS", "FRAMES/S A SLOT", "")

_COUNTS = (1, 2, 4, 8, 16, 32)
_BAR_CELLS = 20
_MAX_PANELS, _PANELS_ACROSS = 24, 3


class _Curve(NamedTuple):
    """One input size."""

    label: str
    cost: Cost
    timed: dict[int, Sample]

    def fps(self, count: int) -> float:
        return count / self.cost.of(count)


def summary(status: ProfileStatus) -> str:
    profile = status.profile
    source = "measured" if profile.samples else "estimated from other profiles"
    live = f"; live frames take {profile.correction:.2f} times that" if profile.correction != 1 else ""
    cost = f"{_ms(profile.fitted.fixed_s)} ms a batch and {_ms(profile.fitted.each_s)} ms a frame"
    return f"{_title(status)}: {cost}, {source}{live}"


def runtime_lines(status: ProfileStatus) -> Iterator[str]:
    """The runtime that the table is of, how the others compare, and what each worker runs now."""
    profile = status.profile
    if profile.samples:
        yield f"runtime: {profile.runtime}"
    for trial in profile.trials:
        facts = []
        if trial.frame_s and trial.reference_s:
            facts.append(
                f"{_ms(trial.frame_s)} ms a frame, against {_ms(trial.reference_s)} with onnxruntime on the CPU"
            )
        # In a lower precision the worst raw value says nothing of the answers.
        if trial.difference is not None and trial.precision == "float32":
            facts.append(f"raw outputs differ by up to {trial.difference:.4%}")
        facts.append(f"left out: {trial.left_out}" if trial.left_out else "used")
        yield f"  {trial.runtime} in {trial.precision}: {'; '.join(facts)}"
        if trial.precision == "bfloat16":
            yield "  `dualplane model compare` measures what that changes on your own footage"
    for worker, timing in status.workers.items():
        yield f"  {worker} runs it with {timing.runtime}" + (
            f": {timing.runtime_fault}" if timing.runtime_fault else ""
        )


def rows(profile: ProfileRecord) -> Iterator[Sequence[object]]:
    """A batch size that was not timed has only its fitted time."""
    curves = _curves(profile)
    best_fps = max(curve.fps(_COUNTS[-1]) for curve in curves)
    for curve in curves:
        for count in _COUNTS:
            timed, fps = curve.timed.get(count), curve.fps(count)
            stages = (_ms(timed.transfer_s), _ms(timed.compute_s)) if timed else (None, None)
            bar = "#" * max(round(_BAR_CELLS * fps / best_fps), 1)
            yield curve.label, count, *stages, _ms(curve.cost.of(count)), f"{fps:.1f}", bar


def plot(profiles: Sequence[ProfileStatus], file: Path) -> None:
    from matplotlib.figure import Figure

    if len(profiles) > _MAX_PANELS:
        raise InvalidInput(f"{len(profiles)} profiles do not fit in a plot of {_MAX_PANELS}; name a model to plot")
    across = min(len(profiles), _PANELS_ACROSS)
    down = -(-len(profiles) // across)
    figure = Figure(figsize=(6 * across, 4 * down), layout="constrained")
    for place, status in enumerate(profiles, 1):
        _draw(figure.add_subplot(down, across, place), status)
    try:
        figure.savefig(file)
    except OSError as error:
        raise InvalidInput(f"cannot write {file} ({error.strerror}); give --plot a writable file") from None


def _draw(panel: "Axes", status: ProfileStatus) -> None:
    for curve in _curves(status.profile):
        [line] = panel.plot(_COUNTS, [1000 * curve.cost.of(count) for count in _COUNTS], label=curve.label)
        timed_ms = [1000 * (sample.transfer_s + sample.compute_s) for sample in curve.timed.values()]
        panel.plot(list(curve.timed), timed_ms, "o", color=line.get_color())
    panel.set(xscale="log", yscale="log", xlabel="frames in a batch", ylabel="ms; dots are timed, lines fitted")
    panel.set_xticks(_COUNTS, map(str, _COUNTS))
    panel.set_xticks([], minor=True)
    panel.set_title(printable(_title(status)), parse_math=False, fontsize=10)
    panel.grid(alpha=0.3)
    panel.legend(title="input")


def _curves(profile: ProfileRecord) -> list[_Curve]:
    if not profile.samples:
        return [_Curve("as configured", profile.fitted, {})]
    fitted = fit(profile.samples)
    return [
        _Curve(
            f"{workload.input_bytes / 1000:.0f} kB",
            fitted.cost(workload),
            {sample.count: sample for sample in profile.samples if sample.workload == workload},
        )
        for workload in dict.fromkeys(sample.workload for sample in profile.samples)
    ]


def _title(status: ProfileStatus) -> str:
    return f"{', '.join(status.models) or 'a removed model'} on {status.profile.device}"


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.2f}"
