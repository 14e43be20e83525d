import json
import sys

import pytest

from dualplane.gateway.dashboard.page import page_files
from tests.support.compose.stack import Stack

pytestmark = pytest.mark.docker


def layers(engine, image):
    return json.loads(engine.docker("image", "inspect", image).stdout)[0]["RootFS"]["Layers"]


def test_a_code_change_keeps_the_layer_of_the_dependencies(engine, clone):
    changed = [clone / "services/dualplane/cli/main.py", clone / "pyproject.toml"]
    texts = [path.read_text() for path in changed]
    build = {"services": {"secrets": {"image": "dualplane:changed"}}}
    try:
        for path, text in zip(changed, texts, strict=True):
            path.write_text(f"{text}# A change.\n")
        words = ("-f", "compose.yaml", "-f", "-", "build", "secrets")
        Stack(engine, clone, "build").compose(*words, input=json.dumps(build))
    finally:
        for path, text in zip(changed, texts, strict=True):
            path.write_text(text)
    before, after = layers(engine, "dualplane:cpu"), layers(engine, "dualplane:changed")
    # The base, the user and the dependencies; then the code.
    assert before[:3] == after[:3]
    assert before[3] != after[3]


def test_the_image_has_the_pinned_versions_and_nothing_for_building(engine, clone):
    code = "from importlib.metadata import distributions; print(*(f'{d.name}=={d.version}' for d in distributions()))"
    installed = engine.docker("run", "--rm", "--entrypoint", "python", "dualplane:cpu", "-c", code).stdout.split()
    pins = (clone / "constraints.txt").read_text().split()
    assert [each.split("==")[0] for each in installed if each not in pins] == ["dualplane"]
    assert not {each.split("==")[0] for each in installed} & {
        "pip",
        "hatchling",
        "pytest",
        "matplotlib",
        "scikit-video",
    }


def test_the_image_has_the_demos_clip_and_says_where_to_draw_a_plot(engine, clone):
    code = "from dualplane.media.files.reader import count_frames, demo_clip; print(count_frames(demo_clip()))"
    assert engine.docker("run", "--rm", "--entrypoint", "python", "dualplane:cpu", "-c", code).stdout == "250\n"
    for words in (("model", "profile"), ("trace", "replay", "jobs.csv")):
        done = engine.docker("run", "--rm", "dualplane:cpu", *words, "--plot", "plot.png", check=False)
        assert done.returncode == 1
        assert "run this command where dualplane[cpu] is installed" in done.stderr


def test_the_wheel_in_the_image_has_every_file_of_the_dashboard(engine, clone):
    code = "from dualplane.gateway.dashboard.page import page_files; print(*page_files())"
    paths = engine.docker("run", "--rm", "--entrypoint", "python", "dualplane:cpu", "-c", code).stdout.split()
    assert sorted(paths) == sorted(page_files())


def test_the_gpu_profile_asks_for_cuda_and_would_not_fall_back(engine, clone):
    stack = Stack(engine, clone, "gpu")
    for file in ("compose.yaml", "compose.join.yaml"):
        config = stack.compose("-f", file, "--profile", "gpu", "config", "--format", "json").stdout
        worker = json.loads(config)["services"]["worker-gpu"]
        assert (worker["build"]["args"]["EXTRA"], worker["environment"]["DUALPLANE_DEVICE"]) == ("gpu", "cuda")
        assert worker["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]

    stack.run(sys.executable, "docker/requirements.py", ".", "gpu", engine.folder / "lists")
    runtimes = [line for line in (engine.folder / "lists/run.txt").read_text().split() if "onnxruntime" in line]
    assert [line.partition("[")[0] for line in runtimes] == ["onnxruntime-gpu"]
    pins = dict(line.split("==") for line in (engine.folder / "lists/pins.txt").read_text().split() if "==" in line)
    assert pins["onnxruntime-gpu"] == pins["onnxruntime"]
    assert {"nvidia-cublas", "nvidia-cuda-runtime", "nvidia-cudnn-cu13"} <= pins.keys()
    assert (engine.folder / "lists/tensorrt.txt").read_text().startswith("tensorrt-cu13-libs==10.")
