"""The sessions that run a model on a GPU. Each is opened when its shape first comes, in the warm-up."""

import hashlib
import json
import logging
import re
import shutil
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from dualplane.inference.devices import Device
from dualplane.inference.errors import DeviceError, DeviceFull
from dualplane.inference.files.cache import cache_dir, locked
from dualplane.inference.files.description import Port
from dualplane.inference.gpu import cuda
from dualplane.inference.gpu.providers import (
    LARGEST_BATCH,
    USUAL_BATCH,
    Provider,
    ShapeRange,
    batch_step,
    cuda_provider,
    tensorrt_profile,
    tensorrt_provider,
)
from dualplane.schemas.errors import Unavailable, one_line
from dualplane.vision.errors import ModelError

log = logging.getLogger(__name__)

_LOCK_TIMEOUT_S = 3600
# What is left of a file after a crash or a full disk.
_DAMAGED = re.compile(r"deserialize engine|create timing cache|Failed to Build Engine")

Open = Callable[[Sequence[Provider]], Any]


class CudaSessions:
    """A session for each batch size, since a convolution plans its work again whenever its shape changes."""

    def __init__(self, open_session: Open, device: Device, unused: Any = None) -> None:
        """An `unused` session serves the first batch size that comes."""
        self._open = open_session
        self._unused = unused
        self._providers = [cuda_provider(device.index)]
        self._lock = threading.Lock()
        self._by_step: dict[int, Any] = {}

    def session_for(self, feeds: Mapping[str, Any]) -> Any:
        step = batch_step(len(next(iter(feeds.values()))))
        if step not in self._by_step:
            with self._lock:
                if step not in self._by_step:
                    self._by_step[step] = self._unused or self._open(self._providers)
                    self._unused = None
        return self._by_step[step]


class TensorRtSessions:
    """One engine for the expected shapes, built in the first run, which is part of loading.

    A slot must not wait minutes for another, so CUDA takes any other size.
    """

    def __init__(self, open_session: Open, device: Device, model: bytes, inputs: Sequence[Port], *, fp16: bool) -> None:
        self.expected: ShapeRange | None = None
        """Without it, the engine is only for the image size of the first run."""
        self._open = open_session
        self._device = device
        self._sha256 = hashlib.sha256(model).hexdigest()
        self._inputs = inputs
        self._fp16 = fp16
        self._lock = threading.Lock()
        self._engine: tuple[Any, ShapeRange] | None = None
        self._others = CudaSessions(open_session, device)
        self._has_warned = False

    def session_for(self, feeds: Mapping[str, Any]) -> Any:
        with self._lock:
            engine, shapes = self._engine = self._engine or self._build(feeds)
        if shapes.has_size(shape := next(iter(feeds.values())).shape):
            return engine
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s has no engine for inputs of %s, so CUDA runs them", self._device.id, list(shape[1:]))
        return self._others.session_for(feeds)

    def _build(self, feeds: Mapping[str, Any]) -> tuple[Any, ShapeRange]:
        """A graph that is shared with CUDA has inner inputs that no profile names, and some take only one size."""
        fixed = {port.name: port.shape[0] for port in self._inputs}
        counts = 1, USUAL_BATCH, LARGEST_BATCH
        wide = self.expected or ShapeRange(
            *({name: (fixed[name] or count, *feed.shape[1:]) for name, feed in feeds.items()} for count in counts)
        )
        ways: list[tuple[ShapeRange, dict[str, str]]] = []
        for shapes in (wide, wide.at_usual_size()):
            for profile in (tensorrt_profile(self._inputs, shapes), {}):
                if (shapes, profile) not in ways:
                    ways.append((shapes, profile))
        for shapes, profile in ways[:-1]:
            try:
                return self._build_cached(feeds, shapes, profile), shapes
            except (DeviceError, DeviceFull, Unavailable):
                raise
            except Exception as error:  # noqa: BLE001 - ONNX Runtime's errors share no other base.
                log.warning("TensorRT tries another way to build its engine, because %s", one_line(error))
        return self._build_cached(feeds, *ways[-1]), ways[-1][0]

    def _build_cached(self, feeds: Mapping[str, Any], shapes: ShapeRange, profile: Mapping[str, str]) -> Any:
        """Keeps the engine on disk, and the kernel timings that shorten the next build."""
        key = {"model": self._sha256, "fp16": self._fp16, "shapes": shapes, "profile": profile}
        device = self._device
        # ONNX Runtime's own names for its files ignore even the weights. GPUs of one make share their timings.
        versions = f"{onnxruntime.__version__} {cuda.tensorrt_version()}"
        make = cache_dir().absolute() / "tensorrt" / _digest([device.name, versions])
        engines, timings = make / _digest([device.uuid, key]), make / "timings"
        tensorrt = tensorrt_provider(device.index, profile, engines, timings, fp16=self._fp16)

        def build() -> Any:
            session = self._open([tensorrt, cuda_provider(device.index)])
            # Without a profile, a run builds the engine anew if its shapes lie outside those of all earlier runs.
            for each in (shapes.usual,) if profile else (shapes.most, shapes.least):
                session.run(None, {name: np.resize(feed, each[name]) for name, feed in feeds.items()})
            return session

        log.info("loading a TensorRT engine on %s; a new one takes minutes to build", device.id)
        # ONNX Runtime writes these files in place, so no other process may read them meanwhile.
        with locked(make / "timings.lock", (engines, timings), "building a TensorRT engine", _LOCK_TIMEOUT_S):
            try:
                return build()
            except (DeviceError, DeviceFull):
                raise
            except Exception as error:
                if not (_DAMAGED.search(str(error.__context__ or error)) and _empty(engines, timings)):
                    raise
            return build()


def _empty(*folders: Path) -> bool:
    """Returns whether any of them held something."""
    filled = [folder for folder in folders if any(folder.iterdir())]
    for folder in filled:
        shutil.rmtree(folder)
        folder.mkdir()
    return bool(filled)


def to_float16(model: bytes) -> bytes:
    """CUDA has no switch for it. Inputs, outputs and the operators that have no float16 form keep their types."""
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from onnxruntime.transformers.float16 import convert_float_to_float16

    try:
        converted = convert_float_to_float16(onnx.load_model_from_string(model), keep_io_types=True)
    except DecodeError:
        return model  # Loading it gives the better error.
    except Exception as error:  # noqa: BLE001 - The converter raises whatever it runs into.
        raise ModelError(f"the model cannot be converted to float16 ({one_line(error)}); turn fp16 off") from None
    return bytes(converted.SerializeToString())


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
