"""The programs in examples/, on the cluster that this folder shares."""

import json
import runpy
from queue import SimpleQueue

import msgpack
import pika
import pytest

from dualplane.client import blocking
from tests.support import commands
from tests.support.examples import EXAMPLES, check_examples, run
from tests.support.samples.models import jpeg
from tests.support.sites import MODELS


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


def take_and_leave(env, monkeypatch, pattern, durable, count):
    """As a plain client with no prefetch, which acknowledges nothing."""
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    plain, inbox = runpy.run_path(str(EXAMPLES / "plain_amqp_subscriber.py")), SimpleQueue()
    location = plain["subscribe"](pattern, durable)
    queue = location["feeds"][0]["queue"]
    with pika.Connection(plain["parameters"](location["broker"], queue["tenant"])) as connection:
        connection.channel().basic_consume(queue["name"], lambda *delivery: inbox.put(delivery[-1]))
        while count > 0:
            count -= len(msgpack.unpackb(inbox.get(timeout=60)).get("outcomes", ()))


def raise_after_three(cluster, pattern, durable):
    with cluster.subscribe(pattern, durable=durable) as results:
        raise ArithmeticError([results.get(60).seq for _ in range(3)])


@pytest.mark.brokers
def test_no_reader_loses_what_a_plain_client_and_a_failed_reader_gave_back(env, monkeypatch, models):
    with (
        blocking.connect(env["DUALPLANE_URL"], env["DUALPLANE_TOKEN"]) as cluster,
        cluster.subscribe("*/again") as of_any_tenant,
    ):
        (models / "later.yaml").write_text(MODELS + "tenants: {shop: {}, yard: {}, later: {}}\n")
        assert commands.run("apply", "-f", models / "later.yaml", env=env).returncode == 0
        for durable in ("sdk", "plain"):
            take_and_leave(env, monkeypatch, "later/again", durable, 0)
        with cluster.publish("later/again", model="colours", delivery="lossless") as stream:
            for seq in range(100):  # One at a time, so that each result is a message.
                assert stream.send(jpeg()) == of_any_tenant.get(60).seq == seq
        for durable in ("sdk", "plain"):
            take_and_leave(env, monkeypatch, "later/again", durable, 100)
            with pytest.raises(ArithmeticError, match=r"\[0, 1, 2\]"):
                raise_after_three(cluster, "later/again", durable)

        with cluster.subscribe("later/again", durable="sdk") as results:
            got = [results.get(60) for _ in range(98)]
    rest = [(seq, "ok") for seq in range(2, 100)]
    assert [(each.seq, each.status) for each in got] == rest
    lines = run(env, "plain_amqp_subscriber.py", "later/again", "plain", "--count", 98).stdout.splitlines()
    assert sorted((each["seq"], each["status"]) for each in map(json.loads, lines)) == rest


@pytest.fixture
def news(monkeypatch):
    monkeypatch.setenv("DUALPLANE_TOKEN", "unused")
    plain, handled = runpy.run_path(str(EXAMPLES / "plain_amqp_subscriber.py"))["news"], {}

    def read(*outcomes, kind="results"):
        frame = {"stream": "shop/till-1", "run": "a", "status": "ok", "reason": "shed"}
        seen = plain(
            {"kind": kind, "v": 1, "outcomes": [frame | each for each in outcomes]}, "shop/till-*", "ours", handled
        )
        return [f"{each['run']}{each['seq']} {each['status']}" for each in seen]

    return read


def test_the_plain_subscriber_makes_one_outcome_of_each_frame(news):
    assert news({"seq": 7}, {"seq": 7, "status": "late"}, {"stream": "shop/door", "seq": 8}) == ["a7 ok"]
    assert news({"first": None, "before": 10}, {"first": 7, "before": 10}) == ["a8 dropped", "a9 dropped"]
    assert news({"run": "b", "first": 0, "before": 1}, {"run": "c", "first": None, "before": 5}) == ["b0 dropped"]
    assert news({"run": "d", "first": 0, "before": 1, "queues": ["other"]}) == []
    assert news({"run": "d", "first": 0, "before": 1, "queues": ["other", "ours"]}) == ["d0 dropped"]
    assert news() == news({"seq": 11}, kind="new") == []
    text = (EXAMPLES / "plain_amqp_subscriber.py").read_text()
    assert "import dualplane" not in text
    assert "from dualplane" not in text


def test_the_plain_subscriber_loses_no_result_that_was_overtaken(news):
    order = [*range(35, 100), *range(35)]
    assert news(*({"seq": seq} for seq in order * 2)) == [f"a{seq} ok" for seq in order]
    assert news({"first": 100, "before": 101}, {"seq": 100}, {"seq": 100}) == ["a100 dropped", "a100 ok"]
