"""The messages are ONNX Runtime's, as its users report them, with paths and host names shortened."""

import pytest

from dualplane.inference.gpu.faults import cuda_message, diagnose

IN_CONV = "[ONNXRuntimeError] : 1 : FAIL : Non-zero status code returned while running Conv node. Status Message: "
WHERE = " ; GPU=0 ; hostname=box ; file=conv.cc ; line=483 ; expr=cudaStreamSynchronize(stream_); "
ILLEGAL_ADDRESS = "CUDA failure 700: an illegal memory access was encountered"


@pytest.mark.parametrize(
    ("message", "verdict"),
    [
        (ILLEGAL_ADDRESS, "fault"),
        ("CUDA failure 214: uncorrectable ECC error encountered", "fault"),
        ("CUDA failure 719: unspecified launch failure", "fault"),
        ("CUDA failure 999: unknown error", "fault"),
        ("CUDA failure 35: CUDA driver version is insufficient for CUDA runtime version", "fault"),
        ("CUDA error cudaErrorNoKernelImageForDevice:no kernel image is available for execution", "fault"),
        ("CUBLAS failure 1: CUBLAS_STATUS_NOT_INITIALIZED", "fault"),
        (f"{ILLEGAL_ADDRESS}; Failed to allocate memory for requested buffer of size 1639936", "fault"),
        ("CUDNN failure 4: CUDNN_STATUS_INTERNAL_ERROR ; expr=cudnnCreate(&cudnn_handle_)", "fault"),
        ("CUDA failure 2: out of memory", "full"),
        ("BFCArena::AllocateRawInternal(size_t) Failed to allocate memory for requested buffer of size 134", "full"),
        ("CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED", "full"),
        ("TensorRT EP failed to create context.", "full"),
        ("CUDNN failure 3: CUDNN_STATUS_BAD_PARAM", "model"),
        ("CUDNN_FE failure 11: CUDNN_BACKEND_API_FAILED", "model"),
        ("CUDA failure 701: too many resources requested for launch", "model"),
        ("CUDA error cudaErrorInvalidConfiguration:invalid configuration argument", "model"),
        ("TensorRT EP execution context enqueue failed.", "model"),
        ("Name:'cuda_out_of_memory' The input tensor cannot be reshaped to the requested shape", "model"),
    ],
)
def test_a_failure_is_put_down_to_the_gpu_only_if_it_says_so(message, verdict):
    assert diagnose(IN_CONV + message + WHERE, free_bytes=4 << 30) == verdict


@pytest.mark.parametrize(
    ("message", "verdict"),
    [
        ("CUBLAS failure 1: CUBLAS_STATUS_NOT_INITIALIZED", "full"),
        ("CUDNN failure 4: CUDNN_STATUS_INTERNAL_ERROR", "full"),
        ("TensorRT EP failed to create engine from network.", "full"),
        (ILLEGAL_ADDRESS, "fault"),
        ("Got invalid dimensions for input: images", "model"),
    ],
)
def test_a_vague_failure_on_a_gpu_that_is_nearly_full_is_a_lack_of_memory(message, verdict):
    assert diagnose(IN_CONV + message + WHERE, free_bytes=20 << 20) == verdict


def test_only_the_cause_is_quoted():
    assert cuda_message(IN_CONV + ILLEGAL_ADDRESS + WHERE) == ILLEGAL_ADDRESS
    assert cuda_message("cuDNN is unavailable") == "cuDNN is unavailable"
