import json

import pytest

from benchmarks import gpu
from dualplane.inference import devices
from dualplane.inference.model import Model
from dualplane.schemas.site.models import ModelOptions
from tests.support.samples.models import jpeg, write_classifier


def test_the_cpu_takes_the_same_steps_as_a_gpu(capsys):
    gpu.main(["--json", "--device", "cpu", "--size", "16", "--rounds", "1", "--seconds", "0.05"])
    figures = json.loads(capsys.readouterr().out)
    assert (figures["agrees_with_cpu"], figures["result_agreement"], figures["max_batch"]) == (True, 1, 32)
    assert min(figures["worker_fps"], figures["bare_fps"], figures["estimated_idle_fps"]) > 0


def test_answers_that_are_mixed_up_are_found_out(tmp_path):
    path, images = write_classifier(tmp_path / "colours.onnx"), [jpeg((8 * n, 255 - 8 * n, 0)) for n in range(32)]
    right, wrong = (Model(path, ModelOptions(), devices.choose_device("cpu")) for _ in range(2))
    wrong.raw_outputs = lambda images: right.raw_outputs(images[::-1])
    assert gpu.output_error(right, right, images) < gpu.MOST_ERROR < gpu.output_error(wrong, right, images)


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(devices, "_find_gpus", list)
    with pytest.raises(SystemExit, match=r"Nothing was measured: .* no NVIDIA GPU is visible.*--device cpu"):
        gpu.main([])
