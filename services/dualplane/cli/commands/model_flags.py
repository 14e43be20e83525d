"""The arguments that the `model` commands share, and what they turn into."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dualplane.cli.output import progress_bars, say
from dualplane.inference.sources import fetch_model
from dualplane.schemas.errors import validated
from dualplane.schemas.site.models import ModelSpec
from dualplane.vision.labels import resolve_labels

if TYPE_CHECKING:
    from dualplane.inference.devices import Device

MODEL_HELP = "An ONNX file, hf:OWNER/REPO/FILE.onnx, or a catalog name."
Source = Annotated[str, typer.Argument(help=MODEL_HELP)]
Decoder = Annotated[
    str | None,
    typer.Option(
        help="classify, detr, embedding, end2end, raw, rtdetr, scores_boxes, yolov5, yolov8, yolox or a plug-in; "
        "by default, told from the model."
    ),
]
Labels = Annotated[str | None, typer.Option(help="coco, or a text file with one label a line.")]
Threshold = Annotated[float | None, typer.Option(help="The lowest score to report; 0.3 by default.")]
Size = Annotated[str | None, typer.Option(help="The input's side, or WIDTHxHEIGHT, for a model that leaves it open.")]
Fit = Annotated[str | None, typer.Option(help="stretch, letterbox, letterbox_top_left, crop or short_side.")]
Colour = Annotated[str | None, typer.Option(help="rgb or bgr.")]
Scale = Annotated[str | None, typer.Option(help="0-255, 0-1, -1..1 or imagenet.")]
Mean = Annotated[str | None, typer.Option(help="Subtracted after --scale: one number, or three with commas.")]
Std = Annotated[str | None, typer.Option(help="Divides after --mean: one number, or three with commas.")]
DeviceName = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N, tensorrt or tensorrt:N.")]


def spec_of(source: str, labels: str | None, **options: object) -> ModelSpec:
    """Words may have any case, as in a site file."""
    folded = {name: value.lower() if isinstance(value, str) else value for name, value in options.items()}
    return validated(ModelSpec, source=source, labels=resolve_labels(labels, Path()), **folded)


def fetch(source: str) -> Path:
    with progress_bars(in_bytes=True) as progress:
        return fetch_model(source, progress=progress)


def device_named(wanted: str) -> "Device":
    return devices_named(wanted)[0]


def devices_named(wanted: str) -> list["Device"]:
    from dualplane.inference.devices import choose_devices, unused_gpu

    chosen = choose_devices(wanted)
    if wanted == "auto" and (overlooked := unused_gpu()):
        say(f"warning: {overlooked}")
    return chosen
