"""Static quantisation with ONNX Runtime, calibrated on frames."""

import contextlib
import logging
import platform
import shutil
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime import quantization

from dualplane.inference.devices import choose_device, usable_cores
from dualplane.inference.files.hub import Progress
from dualplane.inference.files.metadata import Metadata
from dualplane.inference.quantize.graph import float_nodes, prepare
from dualplane.inference.sessions.configuration import configure, decided
from dualplane.inference.sessions.session import Session
from dualplane.media.images.codec import Pixels, decode_picture
from dualplane.schemas.errors import DualplaneError, one_line
from dualplane.schemas.site.models import ModelOptions
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Floats, Preprocessor

_STEMS = (0, 1, 3, 8)
"""How many of the first layers may stay in float. A small model's have too few channels to average an error out."""
_TRIAL_FRAMES = 8
# A shorter stem is faster, so the first is taken whose error is small, or else is near the least.
_SMALL_ERROR, _NEAR = 0.05, 1.25


@dataclass(frozen=True)
class _Original:
    session: Session
    batches: list[Floats | Pixels]
    properties: dict[str, str]


def quantize(path: Path, options: ModelOptions, frames: Sequence[bytes], target: Path, progress: Progress) -> int:
    """Returns how many of the first layers stay in float. `target` describes itself, so it needs no options."""
    original = _open(path, options, frames)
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
            _convert(prepared, candidate, nodes, _Calibration(original, progress))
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


def _open(path: Path, options: ModelOptions, frames: Sequence[bytes]) -> _Original:
    session = Session(path, choose_device("cpu"), usable_cores())
    choice = decided(session, options)
    preprocessor = configure(session, choice, options).preprocessor
    recipe = choice.recipe.model_dump()
    metadata = Metadata(decoder=choice.decoder_name, labels=choice.labels, preprocessing=recipe)
    batches = [_batch_of(frame, preprocessor) for frame in frames]
    return _Original(session, batches, {**session.properties, **metadata.as_properties()})


def _batch_of(frame: bytes, preprocessor: Preprocessor) -> Floats | Pixels:
    fitted, _ = preprocessor.fit(decode_picture(frame, preprocessor.spare).pixels)
    return preprocessor.normalise(fitted[np.newaxis])


class _Calibration:
    """ONNX Runtime's `CalibrationDataReader`."""

    def __init__(self, original: _Original, progress: Progress) -> None:
        self._original, self._progress, self._done = original, progress, 0

    def get_next(self) -> dict[str, Any] | None:
        batches = self._original.batches
        self._progress("calibrating", self._done, len(batches))
        if self._done == len(batches):
            return None
        self._done += 1
        return self._original.session.feeds(batches[self._done - 1])


def _convert(prepared: Path, target: Path, in_float: list[str], calibration: _Calibration) -> None:
    quantization.quantize_static(
        prepared,
        target,
        calibration,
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
