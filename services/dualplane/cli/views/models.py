"""The words that `dualplane model` prints."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dualplane.inference.loading import Inspection
    from dualplane.inference.quantize.report import QuantizationReport

_LABELS_SHOWN = 5


def describe(found: "Inspection") -> list[str]:
    return [f"{heading:<9}{text}" for heading, text in _facts(found)]


def describe_int8(found: "QuantizationReport", file: Path) -> list[str]:
    agreement = "unknown" if found.agreement is None else f"{found.agreement:.0%}"
    return [
        f"file       {file}, calibrated on {found.calibration_frames} frames",
        f"speed-up   {found.speed_up:.2f}: from {found.original_ms:.1f} to {found.int8_ms:.1f} ms a frame, on one core",
        f"agreement  {agreement} on {found.held_out_frames} other frames ({found.measure})",
    ]


def _facts(found: "Inspection") -> Iterator[tuple[str, object]]:
    yield from (("input", port) for port in found.inputs)
    yield from (("output", port) for port in found.outputs)
    size = "{}x{}".format(*found.size) if found.size else "any size"
    yield "image", f"{found.layout}, {found.type}, {size}, {'grey' if found.channels == 1 else '3 channels'}"
    yield "decoder", found.decoder or found.question
    if not (recipe := found.preprocessing):
        return
    yield "fit", recipe.fit
    if found.channels > 1:
        yield "colour", recipe.colour
    yield "scale", found.scale or f"0-255, with mean {_numbers(recipe.mean)} and std {_numbers(recipe.std)}"
    if found.labels:
        more = ", ..." if len(found.labels) > _LABELS_SHOWN else ""
        yield "labels", f"{len(found.labels)}: {', '.join(found.labels[:_LABELS_SHOWN])}{more}"
    if found.batch_fault:
        yield "batch", f"one image at a time: {found.batch_fault}"
    else:
        yield "batch", "one image at a time" if found.max_batch == 1 else f"up to {found.max_batch} images"


def _numbers(values: Sequence[float]) -> str:
    return ",".join(f"{value:g}" for value in values)
