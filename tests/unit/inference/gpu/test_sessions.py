"""The GPU path with the CPU provider in each GPU provider's place. `test_real_gpu.py` has the real ones."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from dualplane.inference.devices import Device
from dualplane.inference.errors import DeviceError, DeviceFull
from dualplane.inference.files.description import Port
from dualplane.inference.gpu import cuda
from dualplane.inference.gpu.providers import (
    CPU_PROVIDER,
    CUDA_PROVIDER,
    TENSORRT_PROVIDER,
    ShapeRange,
    gpu_batch_sizes,
    split_batch,
    tensorrt_profile,
)
from dualplane.inference.loading import inspect_model
from dualplane.inference.model import Model
from dualplane.inference.probe import DeviceProbe
from dualplane.inference.sessions import rewriting
from dualplane.inference.sessions.session import Backend
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.site.models import ModelOptions
from dualplane.vision.errors import ModelError
from tests.support.fakes.cuda import FakeCuda, Status
from tests.support.samples.models import jpeg, node, write_classifier, write_graph

CPU = Device("cpu", 0, "test")
CUDA, TENSORRT = Device("cuda", 1, "T4", "GPU-aa"), Device("tensorrt", 1, "T4 (TensorRT)", "GPU-aa")
RealSession = onnxruntime.InferenceSession


class FakeGpu:
    def __init__(self, bindings):
        self.cuda = bindings
        self.opened = []
        self.ran = []
        """The first provider and the image's shape of each run."""
        self.left_out = None
        self.on_open = lambda providers: None

    def open(self, model, options, providers, enable_fallback):
        assert not enable_fallback
        providers = dict(providers)
        self.on_open(providers)
        session = RealSession(model, options, [CPU_PROVIDER])
        if CPU_PROVIDER not in providers:
            self.opened.append(providers)
            started = [name for name in providers if name != self.left_out]
            session.get_providers = lambda: started
            self._record_runs(session, next(iter(providers)))
        return session

    def _record_runs(self, session, provider):
        run, io_binding = session.run, session.io_binding

        def recording_run(names, feeds):
            self.ran.append((provider, next(iter(feeds.values())).shape))
            return run(names, feeds)

        def recording_binding():
            binding = io_binding()
            bind = binding.bind_input
            binding.bind_input = lambda *given: self.ran.append((provider, given[4])) or bind(*given)
            return binding

        session.io_binding = recording_binding
        session.run = recording_run

    @property
    def engines(self):
        return [providers[TENSORRT_PROVIDER] for providers in self.opened if TENSORRT_PROVIDER in providers]

    def fail(self, words, when=lambda providers: True):
        def on_open(providers):
            if when(providers):
                raise RuntimeError(words)

        self.on_open = on_open


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    gpu = FakeGpu(FakeCuda().install(monkeypatch))
    memory = gpu.cuda.memory()
    monkeypatch.setenv("DUALPLANE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(onnxruntime, "InferenceSession", gpu.open)
    monkeypatch.setattr(cuda, "why_unavailable", lambda kind: None)
    monkeypatch.setattr(cuda, "memory_of", lambda index: memory)
    monkeypatch.setattr(cuda, "tensorrt_version", lambda: 101601)
    return gpu


@pytest.fixture
def path(tmp_path):
    return write_gain(tmp_path / "gain.onnx", 1 / 3)


def write_gain(path, gain):
    shape = ["n", 3, "h", "w"]
    return write_graph(path, [node("Mul", ["images", "gain"], ["out"])], shape, {"out": shape}, {"gain": gain})


def ones(count=1, side=8):
    return {"images": np.ones((count, 3, side, side), np.float32)}


@pytest.mark.parametrize(("most", "sizes"), [(1, [1]), (10, [1, 2, 4, 8, 10]), (32, [1, 2, 4, 8, 16, 32])])
def test_a_gpu_warms_a_few_batch_sizes(most, sizes):
    assert gpu_batch_sizes(most) == sizes


def test_no_run_is_more_than_a_quarter_padding():
    sizes = gpu_batch_sizes(32)
    for count in range(1, 33):
        runs = split_batch(count, sizes)
        assert (sum(runs), len(runs) <= 3) == (count, True)
        assert all(run >= 0.75 * min(size for size in sizes if size >= run) for run in runs)
    assert (split_batch(5, sizes), split_batch(2, [6]), split_batch(8, [6])) == ([4, 1], [2], [6, 2])


def test_a_profile_spans_the_shapes_of_every_open_input():
    inputs = [
        Port("images", "uint8", (None, None, None, 3)),
        Port("sizes", "int64", (None, 2)),
        Port("k", "int64", (1,)),
    ]
    shapes = ShapeRange(*({"images": (n, 9, 8 + n, 3), "sizes": (n, 2), "k": (1,)} for n in (1, 2, 3)))
    assert tensorrt_profile(inputs, shapes) == {
        "trt_profile_min_shapes": "images:1x9x9x3,sizes:1x2",
        "trt_profile_opt_shapes": "images:2x9x10x3,sizes:2x2",
        "trt_profile_max_shapes": "images:3x9x11x3,sizes:3x2",
    }
    assert tensorrt_profile(inputs[2:], shapes) == {}
    assert tensorrt_profile([Port("input:0", "uint8", (None, 9))], shapes) == {}


@pytest.mark.parametrize("device", [CUDA, TENSORRT], ids=["cuda", "tensorrt"])
def test_a_warm_model_answers_as_on_the_cpu_and_opens_nothing_more(gpu, tmp_path, device):
    path = write_classifier(tmp_path / "colours.onnx")
    model, on_cpu = (Model(path, ModelOptions(), each) for each in (device, CPU))
    model.warm_up()
    opened = len(gpu.opened)
    for count in (1, 3, 7, 40):
        images = [jpeg((250, 6 * n, 30)) for n in range(count)]
        for got, wanted in zip(model.predict(images).items, on_cpu.predict(images).items, strict=True):
            assert [each.score for each in got.classes] == pytest.approx([e.score for e in wanted.classes], abs=1e-3)
    assert len(gpu.opened) == opened
    assert {options["device_id"] for providers in gpu.opened for options in providers.values()} == {"1"}
    del model
    assert not gpu.cuda.blocks


def test_cuda_has_a_session_for_each_batch_size(gpu, path):
    backend = Backend(path, CUDA, 1)
    path.unlink()
    for count in (1, 4, 3, 32, 1, 4):
        assert len(backend.run(ones(count))[0]) == count
    assert len(gpu.opened) == 3


def test_fp16_converts_the_graph_for_cuda_and_means_nothing_to_the_cpu(gpu, path):
    [halved], [whole] = (Backend(path, device, 1, fp16=True).run(ones()) for device in (CUDA, CPU))
    assert halved.dtype == np.float32
    assert np.all(halved == np.float32(np.float16(1 / 3)))
    assert np.all(whole == np.float32(1 / 3))


def test_fp16_is_not_blamed_for_a_file_that_is_no_model(gpu, path):
    path.write_text("junk junk")
    with pytest.raises(ModelError, match="is not an ONNX model"):
        Backend(path, CUDA, 1, fp16=True)


def test_a_large_model_is_folded_and_halved_in_other_processes(gpu, tmp_path, monkeypatch):
    path, image = write_classifier(tmp_path / "colours.onnx"), [jpeg((250, 60, 30))]
    wanted = Model(path, ModelOptions(fp16=True), CUDA).predict(image).items
    monkeypatch.setattr(rewriting, "LARGE_BYTES", 0)
    monkeypatch.setattr("onnx.load_model_from_string", None)
    assert Model(path, ModelOptions(fp16=True), CUDA).predict(image).items == wanted
    assert gpu.ran[-1][1] == (1, 32, 32, 3)


def test_a_gpus_rounding_does_not_cost_a_model_its_batches(gpu, tmp_path, monkeypatch):
    run = cuda.IoBinder.run
    rounded = lambda *given: [each + 0.02 * (len(each) > 1) for each in run(*given)]  # noqa: E731
    monkeypatch.setattr(cuda.IoBinder, "run", rounded)
    path = write_classifier(tmp_path / "colours.onnx")
    assert Model(path, ModelOptions(), CUDA).max_batch == inspect_model(path, ModelOptions(), CUDA, 1).max_batch == 32


def test_a_model_that_spoils_batches_is_still_found_out_and_its_engine_takes_one_image(gpu, path):
    nodes = [node("ReduceMean", ["images", "sides"], ["mean"], keepdims=0), node("CumSum", ["mean", "axis"], ["out"])]
    write_graph(path, nodes, ["n", 3, 16, 16], {"out": ["n", 3]}, {"sides": [2, 3], "axis": 0})
    assert Model(path, ModelOptions(decoder="embedding"), TENSORRT).max_batch == 1
    assert gpu.engines[0]["trt_profile_max_shapes"].endswith(":1x16x16x3")


def test_a_model_that_only_the_gpu_can_run_is_examined_there(gpu, tmp_path):
    gpu.fail("Could not find an implementation", lambda providers: CPU_PROVIDER in providers)
    assert Model(write_classifier(tmp_path / "colours.onnx"), ModelOptions(), CUDA).max_batch == 32


def following_the_frame(gpu, path):
    """Returns a model whose input has the frame's shape, and a function that says what runs a frame of some size."""
    nodes = [node("ReduceMean", ["images", "sides"], ["out"], keepdims=0)]
    write_graph(path, nodes, ["n", 3, "h", "w"], {"out": ["n", 3]}, {"sides": [2, 3]})
    model = Model(path, ModelOptions(decoder="embedding", fit="short_side", size=90, fp16=True), TENSORRT)
    model.warm_up()

    def provider_for(size):
        model.predict([jpeg(size=size)])
        return gpu.ran[-1][0]

    return provider_for


def test_one_engine_takes_the_sizes_of_all_usual_cameras_and_cuda_the_rest(gpu, path, caplog):
    provider_for = following_the_frame(gpu, path)
    assert {shape[1:] for _, shape in gpu.ran} == {(90, 160, 3)}
    cameras = [(1920, 1080), (568, 320), (640, 480), (704, 576), (500, 500), (360, 640)]
    assert set(map(provider_for, cameras)) == {TENSORRT_PROVIDER}
    assert (provider_for((900, 200)), "so CUDA runs them" in caplog.text) == (CUDA_PROVIDER, True)
    [engine] = gpu.engines
    assert engine["trt_fp16_enable"] == "True"
    bounds = [engine[f"trt_profile_{bound}_shapes"].partition(":")[2] for bound in ("min", "opt", "max")]
    assert bounds == ["1x90x90x3", "16x90x160x3", "32x180x180x3"]
    assert [TENSORRT_PROVIDER, CUDA_PROVIDER] in map(list, gpu.opened)


def test_a_graph_that_takes_no_profile_meets_its_least_and_most_shapes_while_loading(gpu, path):
    words = "User needs to provide all the dynamic shape inputs with associated profiles"
    gpu.fail(words, lambda providers: "trt_profile_min_shapes" in providers.get(TENSORRT_PROVIDER, {}))
    assert following_the_frame(gpu, path)((640, 480)) == TENSORRT_PROVIDER
    assert [shape for _, shape in gpu.ran[:2]] == [(32, 180, 180, 3), (1, 90, 90, 3)]
    assert len(gpu.engines) == 1


def test_a_graph_that_takes_no_range_of_sizes_gets_an_engine_for_the_usual_one(gpu, path):
    def is_wide(providers):
        return "x90x160x" not in providers.get(TENSORRT_PROVIDER, {}).get("trt_profile_max_shapes", "")

    gpu.fail("Could not find any implementation", lambda providers: len(providers) == 2 and is_wide(providers))
    provider_for = following_the_frame(gpu, path)
    assert (provider_for((1280, 720)), provider_for((640, 480))) == (TENSORRT_PROVIDER, CUDA_PROVIDER)


def test_an_engine_is_found_again_only_by_what_it_was_built_for(gpu, path, tmp_path, monkeypatch):
    def folder(path=path, device=TENSORRT, side=8, **options):
        Backend(path, device, 1, **options).run(ones(side=side))
        return gpu.engines[-1]["trt_engine_cache_path"]

    other = write_gain(tmp_path / "other.onnx", 2.0)
    folders = [folder(), folder(other), folder(fp16=True), folder(side=9), folder(device=replace(TENSORRT, uuid="b"))]
    assert folder() == folder(device=replace(TENSORRT, index=0)) == folders[0]
    assert folder(graph=other.read_bytes()) == folders[1]
    assert len({engine["trt_timing_cache_path"] for engine in gpu.engines}) == 1
    monkeypatch.setattr(cuda, "tensorrt_version", lambda: 101700)
    assert len({*folders, folder()}) == 6
    assert Path(folders[0]).is_relative_to(tmp_path / "cache")


def test_a_damaged_engine_is_built_again(gpu, path):
    Backend(path, TENSORRT, 1).run(ones())
    engine = Path(gpu.engines[0]["trt_engine_cache_path"], "cut-off.engine")
    engine.touch()
    gpu.fail("TensorRT EP could not deserialize engine from cache", lambda ps: len(ps) == 2 and engine.exists())
    Backend(path, TENSORRT, 1).run(ones())
    assert gpu.engines[1] == gpu.engines[0]


def test_a_cache_that_cannot_be_written_is_named(gpu, path, monkeypatch):
    monkeypatch.setenv("DUALPLANE_CACHE", str(path))
    with pytest.raises(Unavailable, match="set DUALPLANE_CACHE"):
        Backend(path, TENSORRT, 1).run(ones())


def test_the_probe_builds_no_engine(gpu):
    DeviceProbe(TENSORRT).run()
    assert [list(providers) for providers in gpu.opened] == [[CUDA_PROVIDER]]


@pytest.mark.parametrize(("device", "provider"), [(CUDA, CUDA_PROVIDER), (TENSORRT, TENSORRT_PROVIDER)])
def test_a_provider_that_did_not_start_is_refused(gpu, tmp_path, device, provider):
    gpu.left_out = provider
    with pytest.raises(DeviceError, match=f"{device.id} did not start .*{provider}"):
        Model(write_classifier(tmp_path / "colours.onnx"), ModelOptions(), device)


def test_a_runtime_without_cuda_is_refused(path, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU_PROVIDER])
    with pytest.raises(DeviceError, match=r"no CUDA support; .* install dualplane\[gpu\]"):
        Backend(path, CUDA, 1)


def test_a_full_gpu_refuses_a_load_or_a_batch_and_carries_on(gpu, path):
    backend = Backend(path, CUDA, 1)
    gpu.cuda.room = ones(4)["images"].nbytes
    with pytest.raises(DeviceFull, match="cuda:1 is out of memory"):
        backend.run(ones(16))
    assert len(backend.run(ones(4))[0]) == 4
    gpu.fail("Failed to allocate memory for requested buffer of size 1639936")
    with pytest.raises(DeviceFull):
        Backend(path, CUDA, 1)


def test_the_gpu_itself_is_asked_whether_a_failure_was_its_fault(gpu, path):
    backend, misshapen = Backend(path, CUDA, 1), {"images": np.ones((1, 2, 8, 8), np.float32)}
    with pytest.raises(ModelError, match="check its size option"):
        backend.run(misshapen)
    gpu.cuda.status = Status.cudaErrorECCUncorrectable
    with pytest.raises(
        DeviceError, match=r"cuda:1 has failed \(CUDA failure 214: uncorrectable ECC error encountered\)"
    ):
        backend.run(misshapen)
