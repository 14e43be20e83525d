"""Tells, from the message of a failure on a GPU, whether the GPU is broken, or full, or the model is to blame."""

import re
from typing import Literal

# After these, the process can no longer use the GPU, or never could. Codes and names are those of cudaError_t.
_FATAL = {
    3: "InitializationError",
    35: "InsufficientDriver",
    46: "DevicesUnavailable",
    100: "NoDevice",
    101: "InvalidDevice",
    209: "NoKernelImageForDevice",
    214: "ECCUncorrectable",
    220: "NvlinkUncorrectable",
    222: "UnsupportedPtxVersion",
    226: "Contained",
    700: "IllegalAddress",
    702: "LaunchTimeout",
    709: "ContextIsDestroyed",
    710: "Assert",
    714: "HardwareStackError",
    715: "IllegalInstruction",
    716: "MisalignedAddress",
    717: "InvalidAddressSpace",
    718: "InvalidPc",
    719: "LaunchFailure",
    721: "TensorMemoryLeak",
    802: "SystemNotReady",
    803: "SystemDriverMismatch",
    804: "CompatNotSupportedOnDevice",
    810: "MpsClientTerminated",
    911: "ExternalDevice",
    999: "Unknown",
}
_FAULT = re.compile(
    rf"CUDA failure ({'|'.join(map(str, _FATAL))}):|cudaError({'|'.join(_FATAL.values())})\b"
    r"|_STATUS_ARCH_MISMATCH|CUDNN_STATUS_SUBLIBRARY_|cuDNN is unavailable"
)
_FULL = re.compile(
    r"CUDA failure 2:|cudaErrorMemoryAllocation|CUBLAS failure 3:|_STATUS_ALLOC_FAILED|_DEVICE_ALLOCATION_FAILED"
    r"|Failed to allocate memory for requested buffer|Available memory of \d+ is smaller"
    r"|TensorRT EP (could not build execution|failed to create) context"
)
_FROM_A_LIBRARY = re.compile(r"(CUBLAS|CUDNN|CUDNN_FE) failure|TensorRT EP")
_NOT_STARTED = re.compile(r"_STATUS_NOT_INITIALIZED|expr=(cublas|cublasLt|cudnn)Create\(")
_NEARLY_FULL_BYTES = 256 << 20


def diagnose(message: str, free_bytes: int | None) -> Literal["fault", "full", "model"]:
    if _FAULT.search(message):
        return "fault"
    if _FULL.search(message):
        return "full"
    # cuBLAS, cuDNN and TensorRT often report a lack of memory as a mere failure.
    if _FROM_A_LIBRARY.search(message) and free_bytes is not None and free_bytes < _NEARLY_FULL_BYTES:
        return "full"
    return "fault" if _NOT_STARTED.search(message) else "model"


def cuda_message(message: str) -> str:
    """CUDA's own words, without the source lines and the host name around them."""
    found = re.search(r"CU\w+ failure -?\d+: [^;\n]+", message)
    return found[0].strip() if found else message
