"""Compares each runtime and precision of this CPU with ONNX Runtime, on the user's own footage."""

from collections.abc import Sequence
from pathlib import Path

from dualplane.inference.devices import choose_device
from dualplane.inference.files.hub import Progress
from dualplane.inference.model import Model
from dualplane.inference.quantize.report import agreement, compare, read_footage
from dualplane.inference.runtimes.openvino_library import openvino_core
from dualplane.media.errors import IncompleteVideo
from dualplane.schemas.codec import Value
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.site.models import ModelOptions, Runtime
from dualplane.vision.errors import ModelError


class RuntimeResult(Value):
    """What one runtime in one precision gains in speed and loses in agreement, or why it cannot run the model."""

    runtime: Runtime
    precision: str
    reference_ms: float | None = None
    frame_ms: float | None = None
    speed_up: float | None = None
    agreement: float | None = None
    measure: str | None = None
    failure: str | None = None


class RuntimeReport(Value):
    """The other runtimes beside ONNX Runtime in float32, on one core."""

    frames: int
    results: list[RuntimeResult]
    warnings: list[str]


def compare_runtimes(path: Path, options: ModelOptions, sources: Sequence[Path], progress: Progress) -> RuntimeReport:
    openvino_core()  # Without it there is nothing to compare.
    frames, _, damage = read_footage(sources, progress)
    if not frames:
        raise IncompleteVideo(damage[0]) if damage else InvalidInput("no frame is readable; give images or videos")
    reference = Model(path, options.on("onnxruntime"), choose_device("cpu"))
    variants = (options.on("openvino").model_copy(update={"bf16": bf16}) for bf16 in (False, True))
    results = [_result(reference, path, variant, frames, progress) for variant in variants]
    return RuntimeReport(frames=len(frames), results=results, warnings=damage)


def _result(
    reference: Model, path: Path, options: ModelOptions, frames: Sequence[bytes], progress: Progress
) -> RuntimeResult:
    precision = "bfloat16" if options.bf16 else "float32"
    try:
        found = compare(reference, Model(path, options, choose_device("cpu")), frames, progress)
    except ModelError as error:
        return RuntimeResult(runtime="openvino", precision=precision, failure=str(error))
    share, measure = agreement(found.pairs)
    return RuntimeResult(
        runtime="openvino",
        precision=precision,
        reference_ms=round(found.original_ms, 2),
        frame_ms=round(found.other_ms, 2),
        speed_up=round(found.speed_up, 2),
        agreement=None if share is None else round(share, 3),
        measure=measure,
    )
