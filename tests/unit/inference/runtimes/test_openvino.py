"""The real OpenVINO, on this machine's CPU."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dualplane.inference.devices import Device, choose_device, choose_devices
from dualplane.inference.errors import DeviceError
from dualplane.inference.model import Model
from dualplane.inference.probe import DeviceProbe
from dualplane.inference.runtimes import openvino_library, openvino_session
from dualplane.inference.runtimes.report import compare_runtimes
from dualplane.inference.runtimes.trial import difference, try_runtime
from dualplane.schemas.site.models import ModelOptions
from dualplane.vision.errors import ModelError
from tests.support.samples.models import (
    jpeg,
    node,
    square_jpeg,
    write_classifier,
    write_constant,
    write_graph,
    write_yolox,
)

CPU = choose_device("cpu")
OPENVINO = ModelOptions(runtime="openvino")


@pytest.fixture
def net(tmp_path):
    """Has a convolution, which OpenVINO would by default run in bfloat16 where it can."""
    nodes = [node("Conv", ["images", "kernel"], ["maps"]), node("ReduceMax", ["maps", "sides"], ["out"], keepdims=0)]
    constants = {"kernel": np.random.default_rng(0).normal(size=(16, 3, 3, 3)), "sides": [2, 3]}
    return write_graph(tmp_path / "net.onnx", nodes, ["n", 3, 32, 32], {"out": ["n", 16]}, constants)


def test_it_computes_in_float32_unless_bfloat16_is_asked_for(net):
    options = ModelOptions(decoder="embedding", runtime="openvino")
    assert try_runtime(net, options, CPU, 0).difference < 1e-5
    if openvino_library.has_bfloat16():
        assert 1e-4 < try_runtime(net, options.model_copy(update={"bf16": True}), CPU, 0).difference < 0.1


def test_threads_get_their_own_answers_in_any_batch_while_memory_is_released(tmp_path, monkeypatch):
    monkeypatch.setattr(openvino_session, "next_release_s", lambda _: -math.inf)
    path = write_yolox(tmp_path / "squares.onnx")
    batches = [[square_jpeg(8 * n, 8 * count) for n in range(count)] for count in (1, 5, 2, 3) * 3]
    model, reference = Model(path, OPENVINO, CPU, slots=2), Model(path, ModelOptions(), CPU)
    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(model.raw_outputs, batches))
    assert model.max_batch == reference.max_batch
    assert max(map(difference, map(reference.raw_outputs, batches), found)) < 1e-3


def test_it_is_imported_only_for_a_model_that_uses_it_and_never_its_telemetry(tmp_path):
    code = f"""
import pathlib, sys
import dualplane.worker.models.engine as engine
from dualplane.inference.devices import choose_device
from dualplane.schemas.site.models import ModelOptions
path = pathlib.Path("{write_classifier(tmp_path / "m.onnx")}")
for runtime in ("auto", "openvino"):
    engine.Model(path, ModelOptions(runtime=runtime), choose_device("cpu"))
    print("openvino" in sys.modules, any("telemetry" in name for name in sys.modules if "openvino" in name))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=120)
    assert done.stdout.splitlines() == ["False False", "True False"]


def test_what_the_box_cannot_do_is_refused_with_the_fix(net, monkeypatch):
    monkeypatch.setattr(openvino_session, "has_bfloat16", lambda: False)
    with pytest.raises(ModelError, match="no bfloat16; turn bf16 off"):
        Model(net, ModelOptions(bf16=True), CPU)
    monkeypatch.setattr(openvino_library, "installed_runtimes", lambda: ("onnxruntime",))
    openvino_library.openvino_core.cache_clear()
    with pytest.raises(ModelError, match=r"install dualplane\[openvino\]"):
        Model(net, OPENVINO, CPU)
    with pytest.raises(DeviceError, match=r"intel was asked for, but OpenVINO .* is not installed"):
        choose_devices("intel")
    with pytest.raises(ValueError, match="only OpenVINO computes in bfloat16"):
        ModelOptions(runtime="onnxruntime", bf16=True)


@pytest.mark.parametrize(("version", "counts"), [("2024.3.0", False), ("2026.4.1", False), ("2026.10.0rc1", True)])
def test_an_older_openvino_that_another_program_brought_does_not_count(version, counts, tmp_path, monkeypatch):
    (info := tmp_path / f"openvino-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: openvino\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert ("openvino" in openvino_library.installed_runtimes()) is counts


def test_an_intel_gpu_is_used_only_when_it_is_named_and_there(monkeypatch):
    monkeypatch.setattr(openvino_library, "intel_gpus", dict)
    with pytest.raises(DeviceError, match="no Intel GPU is visible"):
        choose_devices("intel,cpu")
    monkeypatch.setattr(openvino_library, "intel_gpus", lambda: {"GPU.1": "Intel Iris"})
    assert choose_devices("cpu,intel") == [Device("intel", 0, "Intel Iris", "GPU.1"), CPU]
    assert "intel" not in {device.kind for device in choose_devices("auto")}


def test_the_path_of_an_intel_gpu_runs_with_openvinos_cpu_in_its_place(tmp_path):
    stand_in, path = Device("intel", 0, "stand-in", "CPU"), write_classifier(tmp_path / "colours.onnx")
    DeviceProbe(stand_in).run()
    found = Model(path, ModelOptions(), stand_in).predict([jpeg((200, 30, 30)), jpeg((30, 30, 200))])
    assert [each.classes[0].label for each in found.items] == ["red", "blue"]


def test_a_model_whose_answer_never_changes_cannot_be_checked(tmp_path):
    path = write_constant(tmp_path / "same.onnx", {"logits": np.arange(5.0)})
    assert try_runtime(path, ModelOptions(decoder="classify", runtime="openvino"), CPU, 0).difference is None


@pytest.mark.parametrize("got", [[300, 200, 0.5], [300, 200, np.nan], [300, 200]])
def test_a_wrong_score_is_not_hidden_by_the_boxes_beside_it(got):
    assert difference([np.array([300, 200, 0.6])], [np.array(got)]) > 0.05


def test_a_comparison_on_footage_gives_the_loss_or_the_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(openvino_session, "has_bfloat16", lambda: False)
    (image := tmp_path / "red.jpg").write_bytes(jpeg())
    report = compare_runtimes(write_classifier(tmp_path / "m.onnx"), ModelOptions(), [image], lambda *_: None)
    exact, lower = report.results
    assert (report.frames, exact.precision, exact.agreement) == (1, "float32", 1)
    assert lower.failure.startswith("this processor has no bfloat16")
