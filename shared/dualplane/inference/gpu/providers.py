"""What ONNX Runtime is told for each kind of device, and which shapes a GPU is made ready for."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dualplane.inference.files.description import Port

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
TENSORRT_PROVIDER = "TensorrtExecutionProvider"
LARGEST_BATCH = 32
USUAL_BATCH = 16
_BATCH_STEPS = (1, 2, 4, 8, 16)
_MOST_PADDING = 0.25

Provider = tuple[str, dict[str, str]]
Shapes = Mapping[str, tuple[int, ...]]
"""By input, with the image first."""


class ShapeRange(NamedTuple):
    """The inputs that a model must be ready for. A TensorRT engine is quickest at the usual ones."""

    least: Shapes
    usual: Shapes
    most: Shapes

    def has_size(self, image: Sequence[int]) -> bool:
        least, most = (next(iter(shapes.values())) for shapes in (self.least, self.most))
        return all(low <= side <= high for low, side, high in zip(least[1:], image[1:], most[1:], strict=True))

    def at_usual_size(self) -> "ShapeRange":
        """With all its batch sizes."""
        return ShapeRange(*({name: (each[name][0], *self.usual[name][1:]) for name in each} for each in self))


def gpu_batch_sizes(most: int) -> list[int]:
    """Few, because each costs time to warm and memory to keep."""
    return [*(size for size in _BATCH_STEPS if size < most), most]


def split_batch(count: int, sizes: Sequence[int]) -> list[int]:
    """The images in each run, where runs are filled up to one of `sizes`: by a quarter at most, if they allow it."""
    runs = []
    while count:
        filled = next((size for size in sizes if size >= count), math.inf)
        whole = max((size for size in sizes if size <= count), default=count)
        runs.append(count if count >= (1 - _MOST_PADDING) * filled else whole)
        count -= runs[-1]
    return runs


def batch_step(count: int) -> int:
    """The batch size whose session runs `count` images."""
    return next((size for size in _BATCH_STEPS if size >= count), LARGEST_BATCH)


def cuda_provider(index: int) -> Provider:
    return CUDA_PROVIDER, {
        "device_id": str(index),
        # The default times every algorithm again for each new shape.
        "cudnn_conv_algo_search": "HEURISTIC",
        # The default doubles, so a model would hold up to twice what it needs.
        "arena_extend_strategy": "kSameAsRequested",
    }


def tensorrt_provider(index: int, profile: Mapping[str, str], engines: Path, timings: Path, *, fp16: bool) -> Provider:
    return TENSORRT_PROVIDER, {
        "device_id": str(index),
        "trt_fp16_enable": str(fp16),
        "trt_layer_norm_fp32_fallback": str(fp16),  # Its sums of squares overflow float16.
        "trt_engine_cache_enable": "True",
        "trt_engine_cache_path": str(engines),
        "trt_timing_cache_enable": "True",
        "trt_timing_cache_path": str(timings),
        **profile,
    }


def tensorrt_profile(inputs: Sequence[Port], shapes: ShapeRange) -> dict[str, str]:
    """Options for one engine that takes all the `shapes`. Empty if none are needed, or possible."""
    names = [port.name for port in inputs if None in port.shape]
    if not names or any(mark in name for name in names for mark in ":,"):
        return {}  # The options' syntax has no way to quote such a name.
    return {
        f"trt_profile_{bound}_shapes": ",".join(f"{name}:{'x'.join(map(str, each[name]))}" for name in names)
        for bound, each in zip(("min", "opt", "max"), shapes, strict=True)
    }
