"""What ONNX Runtime is told for each kind of device, and which shapes a GPU is made ready for."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from dualplane.inference.files.description import Port

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
TENSORRT_PROVIDER = "TensorrtExecutionProvider"
LARGEST_BATCH = 32
_BATCH_STEPS = (1, 4, 16)

Provider = tuple[str, dict[str, str]]


def gpu_batch_sizes(most: int) -> list[int]:
    """Few, because each costs time to warm and memory to keep."""
    return [*(size for size in _BATCH_STEPS if size < most), most]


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


def tensorrt_profile(inputs: Sequence[Port], shapes: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """Options for one engine that takes `shapes` in every batch size. Empty if none are needed, or possible."""
    open_inputs = [port for port in inputs if None in port.shape]
    if not open_inputs or any(mark in port.name for port in open_inputs for mark in ":,"):
        return {}  # The options' syntax has no way to quote such a name.

    def spell(port: Port, batch: int) -> str:
        return f"{port.name}:{'x'.join(map(str, (port.shape[0] or batch, *shapes[port.name][1:])))}"

    batches = {"min": 1, "opt": _BATCH_STEPS[-1], "max": LARGEST_BATCH}
    return {
        f"trt_profile_{bound}_shapes": ",".join(spell(port, batch) for port in open_inputs)
        for bound, batch in batches.items()
    }
