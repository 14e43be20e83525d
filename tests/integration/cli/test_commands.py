"""Commands that need no cluster, and what they say when there is none."""

import pytest

from dualplane.cli.commands.demo import sketch
from dualplane.cli.local.ports import free_port
from dualplane.cli.terminal import printable
from dualplane.schemas.wire.results import Detection, Result
from tests.support.commands import json_lines, one_error, run
from tests.support.samples.models import square_jpeg


@pytest.fixture
def pictures(tmp_path):
    (tmp_path / "good.jpg").write_bytes(square_jpeg(32, 64))
    (tmp_path / "cut.jpg").write_bytes(square_jpeg(32, 64)[:300])
    return tmp_path


def test_model_try_prints_one_result_a_line(models, pictures):
    words = ["model", "try", models / "squares.onnx", pictures, "--decoder", "yolox", "--labels", "coco"]
    cut, good = json_lines(run(*words, "--json"))
    assert (cut["status"], good["status"], good["stream"]) == ("bad_frame", "ok", str(pictures / "good.jpg"))
    assert [(each["label"], each["box"]) for each in good["detections"]] == [("person", [32, 64, 64, 96])]
    assert run(*words).stdout.splitlines()[1].endswith("good.jpg  ok  1 person")


def test_without_brokers_the_demo_says_so_in_one_line_and_runs_in_memory(models, pictures):
    hidden = {"DUALPLANE_NATS_SERVER": str(pictures / "no-such-server")}
    done = run("demo", "--model", models / "squares.onnx", "--source", pictures, "--seconds", 2, "--json", env=hidden)
    assert {result["status"] for result in json_lines(done)} >= {"ok", "bad_frame"}
    assert len([line for line in done.stderr.splitlines() if "in-memory" in line]) == 1
    assert "dashboard: http://127.0.0.1:" in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model", "try", "resnet18", "."], "did you mean 'resnet-18'"),
        (["model", "try", "resnet-18", "nowhere.jpg"], "no file or folder nowhere.jpg"),
        (["apply", "-f", "nowhere.yaml"], "cannot read the site file nowhere.yaml"),
        (["status"], "set DUALPLANE_TOKEN"),
        (["serve", "wroker"], "did you mean 'worker'"),
        (["serve", "scheduler"], "needs DUALPLANE_NATS_URL"),
        (["serve", "worker", "--threads", "0"], "threads"),
    ],
)
def test_a_mistake_gives_one_line(words, message, pictures, monkeypatch):
    monkeypatch.chdir(pictures)
    assert message in one_error(run(*words))


def test_an_unreachable_gateway_or_nats_gives_one_line_without_the_password():
    closed = f"127.0.0.1:{free_port()}"
    line = one_error(run("status", env={"DUALPLANE_URL": closed, "DUALPLANE_TOKEN": "hunter2"}))
    assert f"cannot reach the gateway at http://{closed}" in line
    line += one_error(run("serve", "scheduler", "--nats-url", f"nats://me:hunter2@{closed}"))
    assert f"cannot reach NATS at nats://{closed}" in line
    line += one_error(run("serve", "scheduler", "--nats-uri", f"nats://me:hunter2@{closed}"))
    assert "hunter2" not in line


@pytest.mark.brokers
def test_an_unreachable_rabbitmq_or_wrong_credentials_give_one_line_without_the_password(brokers):
    def serve(nats_url, amqp_url):
        line = one_error(run("serve", "ingest", env={"DUALPLANE_NATS_URL": nats_url, "DUALPLANE_AMQP_URL": amqp_url}))
        assert "hunter2" not in line
        return line

    def wrong(url):
        return f"{url.partition('://')[0]}://me:hunter2@{url.rpartition('@')[2]}"

    assert "cannot reach RabbitMQ" in serve(brokers.nats_url, f"amqp://me:hunter2@127.0.0.1:{free_port()}")
    assert "refused the credentials" in serve(brokers.nats_url, wrong(brokers.amqp_url))
    assert "refused the credentials" in serve(wrong(brokers.nats_url), brokers.amqp_url)


def test_a_label_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\nb ü") == "a\\x1b[2J\\nb ü"


def test_the_demo_sketches_a_box_where_it_is():
    car = Detection(label="car", score=1, box=(20, 20, 90, 45))
    result = Result(stream="a/b", run="r", seq=0, status="ok", width=200, height=110, detections=[car])
    lines = [line.rstrip() for line in sketch(result, 20).plain.splitlines()]
    assert lines[1:6] == ["", "  ┌car───┐", "  │      │", "  └──────┘", ""]
