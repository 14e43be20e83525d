import runpy

import pytest

from tests.examples.running import EXAMPLES, check_examples, run
from tests.support import commands
from tests.support.models import jpeg
from tests.support.sites import MODELS


@pytest.fixture(scope="module")
def env(tmp_path_factory, models):
    (models / "examples.yaml").write_text(MODELS + "tenants: {shop: {}}\n")
    with commands.up(tmp_path_factory.mktemp("examples"), "-f", models / "examples.yaml") as variables:
        yield variables


@pytest.mark.brokers
def test_the_examples_publish_and_receive(env, tmp_path):
    check_examples(tmp_path, env, env)


@pytest.mark.brokers
def test_each_example_says_that_its_token_is_wrong(env, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(jpeg())
    for words in (
        ("camera_producer.py", "shop/cam", tmp_path / "photo.jpg"),
        ("result_subscriber.py", "*"),
        ("plain_amqp_subscriber.py", "shop/*", "plain"),
        ("with_curl.sh", "shop/cam", "colours", tmp_path / "photo.jpg"),
    ):
        done = run(env | {"DUALPLANE_TOKEN": "wrong"}, *words)
        assert done.returncode != 0
        assert "token" in done.stdout + done.stderr
        assert "Traceback" not in done.stderr


def test_the_plain_subscriber_makes_one_outcome_of_each_frame(monkeypatch):
    path = EXAMPLES / "plain_amqp_subscriber.py"
    monkeypatch.setenv("DUALPLANE_TOKEN", "unused")
    news, next_seq = runpy.run_path(str(path))["news"], {}
    frame = {"stream": "shop/till-1", "run": "a", "status": "ok"}
    outcomes = [
        frame | {"seq": 7},
        frame | {"seq": 7, "status": "late"},
        frame | {"stream": "shop/door", "seq": 8},
        frame | {"first": None, "before": 10},
        frame | {"seq": 9},
        frame | {"seq": 11},
        frame | {"run": "b", "first": 0, "before": 1},
    ]
    seen = news({"kind": "results", "v": 1, "outcomes": outcomes}, "shop/till-*", next_seq)
    assert [f"{each['run']}{each['seq']} {each['status']}" for each in seen] == [
        *("a7 ok", "a8 dropped", "a9 dropped", "a10 dropped", "a11 ok", "b0 dropped")
    ]
    assert list(news({"kind": "new", "v": 9}, "*", next_seq)) == []
    assert "import dualplane" not in path.read_text()
    assert "from dualplane" not in path.read_text()
