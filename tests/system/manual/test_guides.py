"""The guides, followed block by block on one cluster, in the order in which the manual lists them."""

import asyncio
import json
import re
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.fakes.webhooks import receiving
from tests.support.manual import Reader, blocks_of, not_run, output_of, steps_of, walking_camera, write_clone
from tests.support.paths import PROJECT
from tests.support.samples.models import square_jpeg, write_classifier, write_yolox
from tests.support.waiting import eventually

pytestmark = pytest.mark.brokers

FOLLOWED_ELSEWHERE = {
    "deployment": "tests/system/compose follows it",
    "monitoring": "tests/system/compose follows it",
    "kubernetes": "tests/system/kubernetes applies its manifests; the rest needs a kubelet",
    "networks": "its only commands make a bond, which has not been tried",
}


def without_docker(page):
    skip = not_run("tests/system/compose runs containers")
    return {step.text: skip for step in steps_of(page) if step.text.startswith("docker")}


@pytest.fixture(scope="module")
def camera():
    with walking_camera() as replacements:
        yield replacements


@pytest.fixture(scope="module")
def reader(tmp_path_factory, camera):
    """Has finished the first guide, with two workers."""
    clone = tmp_path_factory.mktemp("clone")
    reader = Reader(clone, write_clone(clone))
    done = dict.fromkeys(["make demo", "dualplane up"], not_run("it is done here"))
    done |= dict.fromkeys(
        ["dualplane apply -f alarm.yaml", "python alarm.py"], not_run("tests/integration/manual does")
    )
    reader.type(". .venv/bin/activate")
    with reader.cluster_up("dualplane up --workers 2"):
        reader.follow("docs/guides/first-camera.md", camera, done)
        yield reader


def test_cameras(reader, camera):
    printed = reader.follow("docs/guides/cameras.md", camera)
    assert output_of(printed, "dualplane tail").count("default/dock-1") == 3
    assert "add stream default/dock-3" in printed["dualplane apply -f docks.yaml"]
    streams = {stream["name"] for stream in json.loads(reader.type("dualplane status --json"))["streams"]}
    assert {"default/dock-2", "default/yesterday", "default/upload"} <= streams
    assert "default/dock-3" not in streams


def test_events(reader, camera):
    printed = reader.follow("docs/guides/events.md", camera)
    assert "[person enter dock]" in printed["dualplane tail yard"]
    assert json.loads(output_of(printed, "dualplane tail entrance"))["detections"][0]["classes"]


def test_history(reader):
    printed = reader.follow("docs/guides/history.md")
    assert "default/yard" in printed["dualplane uptime --since 7d"]
    assert ",default/yard,enter,dock," in (reader.folder / "visitors.csv").read_text()
    assert list((reader.folder / "visitors").glob("*.jpg"))


async def test_outputs(reader):
    async with receiving() as receiver:
        # The MQTT output only has to be accepted: tests/integration/outputs has the broker's side.
        ours = {"https://alarm.example": receiver.url, "mqtts://broker.example": "mqtt://127.0.0.1:9"}
        printed = await asyncio.to_thread(reader.follow, "docs/guides/outputs.md", ours)
        await eventually(lambda: receiver.requests)
    assert "default/bus" in printed["dualplane output list"]
    for file, output in {"night.yaml": "night", "pictures.yaml": "home"}.items():
        assert f"output default/{output}" in reader.type(f"dualplane apply --dry-run -f {file}")

    [shown] = (json.loads(block) for language, block in blocks_of("docs/guides/outputs.md") if language == "json")
    assert set(receiver.bodies[0]) == set(shown)
    is_genuine, request = runpy.run_path(reader.folder / "signature.py")["is_genuine"], receiver.requests[0]
    assert is_genuine(reader.env["ALARM_SECRET"], request.headers, request.body)
    assert not is_genuine(reader.env["ALARM_SECRET"], request.headers, request.body + b" ")


def write_detector_with_layers(path):
    """The tiny detector, behind two convolutions that change nothing but give int8 something to convert."""
    model = onnx.load(write_yolox(path))
    graph, image = model.graph, model.graph.input[0].name
    for node in graph.node:
        node.input[:] = ["second" if name == image else name for name in node.input]
    for given, made, shape in [("first", "second", (3, 16)), (image, "first", (16, 3))]:
        weights = np.eye(*shape, dtype=np.float32)[..., None, None]
        graph.initializer.append(onnx.numpy_helper.from_array(weights, f"{made}.w"))
        graph.node.insert(0, onnx.helper.make_node("Conv", [given, f"{made}.w"], [made]))
    onnx.save(model, path)


def test_models(reader):
    write_detector_with_layers(reader.folder / "yolox_nano.onnx")
    printed = reader.follow("docs/guides/models.md")
    assert "person" in output_of(printed, "dualplane model try")
    assert "yolox" in printed["dualplane model inspect ./described.onnx"]
    assert all((reader.folder / name).exists() for name in ("previews", "nano.png", "yolox_int8.onnx"))


def test_small_objects(reader):
    write_yolox(reader.folder / "yolox_nano.onnx")
    (reader.folder / "yard.jpg").write_bytes(square_jpeg(200, 40, size=(320, 128)))
    main = {"rtsp://camera.example/main": "./door.mp4"}
    printed = reader.follow("docs/guides/small-objects.md", main)
    assert "person" in next(output for command, output in printed.items() if command.endswith("--tiles"))
    assert "warning" not in printed["dualplane apply -f tiles.yaml"]


def test_re_identify(reader):
    write_classifier(reader.folder / "reid.onnx", described=False)
    (reader.folder / "hall.mp4").symlink_to(reader.folder / "door.mp4")
    reader.follow("docs/guides/re-identify.md")


def test_programs(reader):
    printed = reader.follow("docs/guides/programs.md")
    assert re.search(r"default/till-4 0 ok \{'till': 4\} .*'person'", printed.pop("snippets"))
    inferred, page, accepted, subscribed = map(json.loads, printed.values())
    assert {(event["stream"], event["type"]) for event in page["events"]} == {("default/gate", "enter")}
    assert (inferred["status"], accepted["seq"]) == ("ok", 0)

    shown = next(json.loads(block) for _, block in blocks_of("docs/reference/wire.md") if '"feeds"' in block)
    assert fields_of(shown) <= fields_of(subscribed)


def fields_of(value, path=""):
    if isinstance(value, list):
        return fields_of(value[0], f"{path}[]") if value else {path}
    if isinstance(value, dict):
        return {field for key, each in value.items() for field in fields_of(each, f"{path}.{key}")}
    return {path}


def test_jobs(reader):
    (reader.folder / "recordings").mkdir()
    (reader.folder / "recordings/gate_20210607_100000.mp4").symlink_to(reader.folder / "door.mp4")
    printed = reader.follow("docs/guides/jobs.md", special=without_docker("docs/guides/jobs.md"))
    assert {json.loads(line)["status"] for line in (reader.folder / "door.jsonl").read_text().splitlines()} == {"ok"}
    assert re.search(r"zone +porch +entered +\d", printed["dualplane job wait $week"])
    assert "waiting" in printed["dualplane job list"]


def test_tenants_access_and_operating(reader):
    """Each of these uses what the one before has made."""
    printed = reader.follow("docs/guides/tenants.md")
    assert "retail/till-3" in printed["dualplane status"]
    assert "default" in printed["dualplane usage"]

    first_token = reader.env["DUALPLANE_TOKEN"]
    printed = reader.follow("docs/guides/access.md")
    assert "till-3" in printed["dualplane token list"]
    assert reader.env["DUALPLANE_TOKEN"] not in ("", first_token)

    problems = "dualplane status --problems"  # It exits with 1 if an earlier guide has left any.
    printed = reader.follow("docs/guides/operating.md", special={problems: lambda: reader.type(f"{problems} || true")})
    assert "default/gate is running" in printed["dualplane explain gate"]
    assert re.search("retail/counter .* counter-2", printed["dualplane subscription list"])
    assert "the load " in output_of(printed, "dualplane apply")


def test_own_brokers(reader):
    (reader.folder / "passwords.conf").write_text('DUALPLANE_WORKER_PASSWORD: "secret"\n')
    reader.follow("docs/guides/own-brokers.md", special=without_docker("docs/guides/own-brokers.md"))
    assert "$DUALPLANE_WORKER_PASSWORD" in (reader.folder / "users.conf").read_text()


def test_every_guide_with_something_to_run_is_followed():
    here = Path(__file__).read_text()
    for page in (PROJECT / "docs" / "guides").glob("*.md"):
        followed = f"docs/guides/{page.name}" in here or page.stem in FOLLOWED_ELSEWHERE
        assert followed or not steps_of(page), page.name
