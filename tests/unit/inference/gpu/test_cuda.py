import inspect
import sys

import onnxruntime
import pytest

from dualplane.inference.gpu import cuda
from dualplane.inference.gpu.providers import CUDA_PROVIDER
from tests.support.fakes.cuda import ERROR_TEXTS, FakeCuda, Status


@pytest.fixture
def gpu_runtime(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA_PROVIDER])
    monkeypatch.setattr(onnxruntime, "cuda_version", "13.0", raising=False)


def test_a_missing_driver_is_named_with_its_fix(gpu_runtime, monkeypatch):
    fake = FakeCuda().install(monkeypatch)
    assert cuda.why_unavailable("cuda") is None
    fake.status = Status.cudaErrorInsufficientDriver
    assert cuda.why_unavailable("cuda") == (
        "CUDA does not start (CUDA failure 35: CUDA driver version is insufficient for CUDA runtime version); "
        "install an NVIDIA driver for CUDA 13"
    )


def test_missing_bindings_are_named_with_their_fix(gpu_runtime, monkeypatch):
    monkeypatch.setattr(cuda, "_load_libraries", lambda: None)
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", None)
    reason = cuda.why_unavailable("cuda")
    assert reason.startswith("a CUDA library is missing")
    assert reason.endswith("install dualplane[gpu]")


def test_asking_for_free_memory_clears_the_last_error_of_onnx_runtimes_library(monkeypatch):
    bindings, library = FakeCuda().install(monkeypatch), FakeCuda()
    monkeypatch.setattr(cuda, "_load_libraries", lambda: library)
    memory = bindings.memory()
    memory.allocate(1000)
    assert memory.free_bytes() == bindings.room - 1000
    assert (library.errors_cleared, bindings.errors_cleared) == (1, 0)


@pytest.mark.gpu
def test_the_fake_follows_the_real_bindings():
    """Needs the gpu extra, and no GPU."""
    real, fake = pytest.importorskip("cuda.bindings.runtime"), FakeCuda()
    for name in (name for name in dir(fake) if name.startswith("cuda")):
        ours, theirs = getattr(fake, name), getattr(real, name)
        if inspect.ismethod(ours):
            assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)
        elif isinstance(ours, int):
            assert ours == theirs
    assert all(getattr(real.cudaMemcpyKind, kind.name) == kind for kind in fake.cudaMemcpyKind)
    for status in ERROR_TEXTS:
        assert real.cudaGetErrorString(getattr(real.cudaError_t, status.name)) == fake.cudaGetErrorString(status)
        assert getattr(real.cudaError_t, status.name) == status
    for name in ("cudaGetDeviceCount", "cudaMemGetInfo"):
        assert len(getattr(real, name)()) == len(getattr(fake, name)())
