"""Static quantisation with ONNX Runtime, calibrated on frames. The layers that int8 would ruin stay in float."""

import contextlib
import logging
import math
import platform
import shutil
import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, version_converter
from onnxruntime import quantization

from dualplane.inference.devices import choose_device, usable_cores
from dualplane.inference.files.description import Metadata
from dualplane.inference.files.hub import Progress
from dualplane.inference.files.onnx_file import default_opset, read_onnx_file
from dualplane.inference.loading import choose_decoder, configure
from dualplane.inference.sessions.session import Session
from dualplane.media.images.codec import decode_scaled
from dualplane.schemas.errors import DualplaneError, one_line
from dualplane.schemas.site.models import ModelOptions
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Floats

_OPSET_WITH_CHANNEL_SCALES = 13
_IR_WITH_PLAIN_WEIGHTS = 4
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# YOLOv8 decodes its boxes with a convolution of 16 weights, which is arithmetic and no layer.
_MIN_LAYER_WEIGHTS = 33
_STEMS = (0, 1, 3, 8)
"""How many of the first layers may stay in float. A small model's have too few channels to average an error out."""
_TRIAL_FRAMES = 8
# A shorter stem is faster, so the first is taken whose error is small, or else is near the least.
_SMALL_ERROR, _NEAR = 0.05, 1.25


class _Original:
    """The model in float, the frames as its inputs, and the metadata that its copy gets."""

    def __init__(self, path: Path, options: ModelOptions, frames: Sequence[bytes]) -> None:
        self.session = Session(path, choose_device("cpu"), usable_cores())
        choice = choose_decoder(self.session, options)
        preprocessor = configure(self.session, choice, options).preprocessor
        preprocessing = choice.preprocessing.model_dump()
        threshold = options.threshold if "threshold" in options.given else None
        metadata = Metadata(
            decoder=choice.decoder_name, labels=choice.labels, threshold=threshold, preprocessing=preprocessing
        )
        self.properties = {**self.session.properties, **metadata.as_properties()}
        resized = (preprocessor.fit(decode_scaled(frame, preprocessor.max_shrink).pixels) for frame in frames)
        self.batches = [preprocessor.normalise(each.pixels[np.newaxis]) for each in resized]


def quantize(path: Path, options: ModelOptions, frames: Sequence[bytes], target: Path, progress: Progress) -> int:
    """Returns how many of the first layers stay in float. `target` describes itself, so it needs no options."""
    original = _Original(path, options, frames)
    with tempfile.TemporaryDirectory() as name, _as_one_line(path):
        prepared = Path(name, "prepared.onnx")
        graph = prepare(path, prepared, original.properties)
        choices = {stem: nodes for stem in _STEMS if (nodes := float_nodes(graph, stem)) is not None}
        if not choices:
            raise ModelError(
                f"{path.name} has no float32 layers before its last, so int8 gains nothing; use it as it is"
            )
        errors = {}
        for stem, nodes in choices.items():
            candidate = Path(name, f"{stem}.onnx")
            _convert(prepared, candidate, nodes, _calibration_feeds(original, progress))
            try:
                errors[stem] = _error(original, candidate)
            except ModelError:
                raise ModelError(f"{path.name} no longer runs once it is quantised; use it as it is") from None
            progress("trying layers in float", len(errors), len(choices))
            if errors[stem] <= _SMALL_ERROR:
                break
        stem = next(stem for stem, error in errors.items() if error <= _NEAR * min(errors.values()))
        shutil.move(Path(name, f"{stem}.onnx"), target)
    return stem


def prepare(path: Path, prepared: Path, properties: Mapping[str, str]) -> onnx.GraphProto:
    """Writes the model with batch norms and constants folded in, a name on every node, and `properties`."""
    model = read_onnx_file(path)
    if any("Linear" in node.op_type or "Integer" in node.op_type for node in model.graph.node):
        raise ModelError(f"{path.name} is quantised already; give the original")
    # Old exports list their weights as inputs, and what a caller could replace is never folded.
    weights = {each.name for each in model.graph.initializer}
    for each in [each for each in model.graph.input if each.name in weights]:
        model.graph.input.remove(each)
    model.ir_version = max(model.ir_version, _IR_WITH_PLAIN_WEIGHTS)
    if default_opset(model) < _OPSET_WITH_CHANNEL_SCALES:
        model = version_converter.convert_version(model, _OPSET_WITH_CHANNEL_SCALES)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(prepared)
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    model = onnx.load(prepared)
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}.{number}"
    helper.set_model_props(model, dict(properties))
    onnx.save(model, prepared)
    return model.graph


def float_nodes(graph: onnx.GraphProto, stem: int) -> list[str] | None:
    """Those that int8 would ruin, and the first `stem` layers. None if that leaves no layer to quantise."""
    layers = _layers(graph)
    sensitive = _head(graph, layers) | _shape_arithmetic(graph)
    inner = [name for name in layers if name not in sensitive]
    if stem >= len(inner):
        return None
    names = [node.name for node in graph.node]
    return sorted(sensitive.union(names[: names.index(inner[stem])]))


def _head(graph: onnx.GraphProto, layers: list[str]) -> set[str]:
    """The last layers and the arithmetic after them. It mixes scores with pixels, which no one scale fits."""
    needed_by_a_layer: set[str] = set()
    head = set()
    for node in reversed(graph.node):
        if needed_by_a_layer.isdisjoint(node.output):
            head.add(node.name)
        if node.name in layers or node.name not in head:
            needed_by_a_layer.update(filter(None, node.input))
    return head


def _shape_arithmetic(graph: onnx.GraphProto) -> set[str]:
    """Arithmetic on sizes and positions, which has to be exact."""
    from_image = {each.name for each in graph.input}
    nodes = set()
    for node in graph.node:
        if node.op_type in ("Shape", "Size") or from_image.isdisjoint(node.input):
            nodes.add(node.name)
        else:
            from_image.update(filter(None, node.output))
    return nodes


def _layers(graph: onnx.GraphProto) -> list[str]:
    weights = {
        each.name
        for each in graph.initializer
        if each.data_type == onnx.TensorProto.FLOAT and math.prod(each.dims) >= _MIN_LAYER_WEIGHTS
    }
    return [node.name for node in graph.node if node.op_type in _LAYERS and node.input[1] in weights]


def _calibration_feeds(original: _Original, progress: Progress) -> Iterator[dict[str, Any]]:
    for done, batch in enumerate(original.batches):
        progress("calibrating", done, len(original.batches))
        yield original.session.feeds(batch)
    progress("calibrating", len(original.batches), len(original.batches))


def _convert(prepared: Path, target: Path, in_float: list[str], feeds: Iterator[dict[str, Any]]) -> None:
    quantization.quantize_static(
        prepared,
        target,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        quant_format=quantization.QuantFormat.QDQ,
        per_channel=True,
        reduce_range=_sums_may_saturate(),
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        nodes_to_exclude=in_float,
        # Only the first conversion reads the frames.
        calibration_cache_path=prepared.with_suffix(".json"),
    )


def _sums_may_saturate() -> bool:
    """An x86 processor without VNNI adds products in 16 bits, which is safe only with weights of 7."""
    with contextlib.suppress(OSError):
        return platform.machine() == "x86_64" and "vnni" not in Path("/proc/cpuinfo").read_text()
    return platform.machine() in ("x86_64", "AMD64")


def _error(original: _Original, candidate: Path) -> float:
    """In the raw outputs, which tell small differences apart on a few frames as counted answers cannot."""
    session = Session(candidate, choose_device("cpu"), usable_cores())
    return statistics.fmean(
        _relative_error(wanted, got)
        for batch in original.batches[:: max(1, len(original.batches) // _TRIAL_FRAMES)]
        for wanted, got in zip(original.session.run(batch)[0], session.run(batch)[0], strict=True)
    )


def _relative_error(wanted: Floats, got: Floats) -> float:
    if wanted.shape != got.shape or not np.isfinite(got).all():  # Some graphs give a row for each object found.
        return 1
    return float(np.abs(got - wanted).sum() / max(np.abs(wanted).sum(), np.abs(got).sum(), 1e-9))


@contextlib.contextmanager
def _as_one_line(path: Path) -> Iterator[None]:
    """The quantiser logs advice that is of no use to our user, and fails in many ways."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    except (DualplaneError, OSError):
        raise
    except Exception as error:  # noqa: BLE001 - Its errors share no other base.
        raise ModelError(f"{path.name} cannot be quantised ({one_line(error)}); use it as it is") from None
    finally:
        logging.disable(before)
