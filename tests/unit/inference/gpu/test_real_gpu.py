"""On a real GPU. Skipped only where `cuda` or `tensorrt` cannot be chosen; `pytest -m gpu -rs` says why."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks import gpu as benchmark
from benchmarks.serving.random_model import write_random_resnet
from dualplane.inference.devices import choose_device, choose_devices, unused_gpu
from dualplane.inference.errors import DeviceError, DeviceFull
from dualplane.inference.gpu import cuda
from dualplane.inference.gpu.health import read_health
from dualplane.inference.gpu.nvml import find_gpus
from dualplane.inference.gpu.timing import thread_gpu_s
from dualplane.inference.model import Model
from dualplane.inference.probe import DeviceProbe
from dualplane.inference.sessions.session import Backend
from dualplane.policy.cluster.membership import SILENCE_LIMIT_S
from dualplane.schemas.site.models import ModelOptions
from tests.support.samples.models import jpeg, node, square_jpeg, write_classifier, write_graph, write_yolox

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]  # An engine takes minutes to build.

COLOURS = [jpeg((250, 6 * n, 255 - 6 * n)) for n in range(40)]
MIB = 1 << 20


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DUALPLANE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["cuda", "tensorrt"])
def device(request):
    try:
        return choose_device(request.param)
    except DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture
def classifier(tmp_path):
    return write_classifier(tmp_path / "colours.onnx", work=2)


def warm(path, device, **options):
    model = Model(path, ModelOptions(**options), device)
    model.warm_up()
    return model


def scores(model, images):
    by_label = (sorted((each.label, each.score) for each in item.classes) for item in model.predict(images).items)
    return np.array([[score for _, score in classes] for classes in by_label])


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.engine")}


@pytest.mark.parametrize(("fp16", "error"), [(False, 2e-3), (True, 2e-2)])
def test_scores_agree_with_the_cpu_in_every_batch_size(device, classifier, fp16, error):
    model, wanted = warm(classifier, device, fp16=fp16), scores(warm(classifier, choose_device("cpu")), COLOURS)
    assert model.max_batch > 1
    for count in (1, 2, 3, 5, 7, 11, 17, 40):
        np.testing.assert_allclose(scores(model, COLOURS[:count]), wanted[:count], atol=error)


def test_boxes_agree_with_the_cpu(device, tmp_path):
    path, image = write_yolox(tmp_path / "squares.onnx"), square_jpeg(32, 64)
    [got], [wanted] = (warm(path, each).predict([image]).items[0].detections for each in (device, choose_device("cpu")))
    assert got.box == pytest.approx(wanted.box, abs=0.5)


def test_slots_never_get_each_others_answers(device, classifier):
    model, wanted = warm(classifier, device), scores(warm(classifier, choose_device("cpu")), COLOURS)
    parts = [slice(n % 23, n % 23 + 1 + n % 17) for n in range(300)]
    with ThreadPoolExecutor(8) as slots:
        for part, got in zip(parts, slots.map(lambda part: scores(model, COLOURS[part]), parts), strict=True):
            np.testing.assert_allclose(got, wanted[part], atol=2e-3)


@pytest.mark.parametrize("device", ["tensorrt"], indirect=True)
def test_an_engine_is_built_once_for_each_precision(device, classifier, cache):
    warm(classifier, device)
    built = files(cache)
    assert built
    warm(classifier, device).predict(COLOURS)
    assert files(cache) == built
    warm(classifier, device, fp16=True)
    assert files(cache).items() > built.items()


@pytest.mark.parametrize("device", ["tensorrt"], indirect=True)
def test_an_engine_that_is_cut_off_is_built_again(device, classifier, cache):
    wanted = scores(warm(classifier, device), COLOURS)
    for path in files(cache):
        path.write_bytes(path.read_bytes()[:100])
    np.testing.assert_allclose(scores(warm(classifier, device), COLOURS), wanted, atol=2e-3)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_unloading_gives_the_memory_back(device, tmp_path):
    """Needs the GPU to itself."""
    shape = [1, 3, 4096, 4096]
    path = write_graph(tmp_path / "large.onnx", [node("Relu", ["images"], ["out"])], shape, {"out": shape})
    DeviceProbe(device).run()
    memory = cuda.memory_of(device.index)
    before = memory.free_bytes()
    backend = Backend(path, device, 1)
    backend.run({"images": np.ones(shape, np.float32)})
    assert memory.free_bytes() < before - 300 * MIB
    del backend
    assert memory.free_bytes() > before - 100 * MIB


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_running_out_of_memory_is_no_fault(device, tmp_path):
    terabytes = [1 << 20, 3, 512, 512]
    nodes = [node("Expand", ["images", "shape"], ["out"])]
    path = write_graph(tmp_path / "huge.onnx", nodes, [1, 3, 1, 1], {"out": terabytes}, {"shape": terabytes})
    with pytest.raises(DeviceFull):
        Backend(path, device, 1).run({"images": np.ones((1, 3, 1, 1), np.float32)})
    DeviceProbe(device).run()


def test_every_card_is_either_reported_or_works(device):
    chosen = [each for each in choose_devices("auto") if each.is_nvidia]
    for each in chosen:
        DeviceProbe(each).run()
    for gpu in find_gpus():
        assert gpu.uuid in {each.uuid for each in chosen} or f"the {gpu.name} is not used" in unused_gpu()


@pytest.mark.parametrize("fp16", [False, True])
def test_a_deep_model_keeps_its_batches_and_the_workers_results_agree_with_the_cpu(device, capsys, fp16):
    benchmark.main(["--json", "--device", device.id, "--rounds", "1", "--seconds", "0.5", *["--fp16"] * fp16])
    figures = json.loads(capsys.readouterr().out)
    assert (figures["agrees_with_cpu"], figures["max_batch"]) == (True, 32)


def test_slots_that_share_the_gpu_are_not_counted_more_time_than_has_passed(device, classifier):
    model = warm(classifier, device)

    def gpu_s(_):
        before_s = thread_gpu_s()
        model.predict(COLOURS[:8])
        return thread_gpu_s() - before_s

    started_s = time.perf_counter()
    with ThreadPoolExecutor(8) as slots:
        times_s = list(slots.map(gpu_s, range(200)))
    assert 0 < min(times_s) < sum(times_s) <= time.perf_counter() - started_s


def test_loading_in_half_precision_never_stops_other_threads_for_as_long_as_a_death(device, tmp_path):
    """Whether NVIDIA's libraries hold the GIL while they start, or build an engine, shows only here."""
    path = write_random_resnet(tmp_path / "random.onnx", ModelOptions(), COLOURS[:2])
    DeviceProbe(device).run()  # As a worker does before its first heartbeat.
    with ThreadPoolExecutor(1) as loader:
        ticks_s, loading = [time.monotonic()], loader.submit(warm, path, device, fp16=True)
        while not loading.done():
            time.sleep(0.01)
            ticks_s.append(time.monotonic())
    loading.result()
    assert np.diff(ticks_s).max() < SILENCE_LIMIT_S


@pytest.mark.parametrize("device", ["tensorrt"], indirect=True)
def test_the_engine_from_loading_takes_every_usual_camera(device, tmp_path, cache, caplog):
    path = write_random_resnet(tmp_path / "random.onnx", ModelOptions(), COLOURS[:2])
    model, on_cpu = (warm(path, each, fit="short_side", size=96, top_k=10) for each in (device, choose_device("cpu")))
    built = files(cache)
    for size in ((1920, 1080), (568, 320), (640, 480), (500, 500), (360, 640)):
        images = [jpeg((200, 40 * n, 30), size) for n in range(5)]
        np.testing.assert_allclose(scores(model, images), scores(on_cpu, images), atol=2e-2)
    assert files(cache) == built != {}
    assert "so CUDA runs them" not in caplog.text


def test_a_gpu_at_work_tells_its_health(device):
    DeviceProbe(device).run()
    health = read_health(device)
    assert health.model_dump(exclude_none=True)
    assert health.memory_bytes is None or 0 < health.memory_used_bytes < health.memory_bytes
    assert health.temperature_c is None or 0 < health.temperature_c < 120
    assert health.power_w is None or 0 < health.power_w < 3000
