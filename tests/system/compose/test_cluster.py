"""The stack works: for clients on either side, with more workers, and after a restart."""

import json

import pytest

from dualplane.client import Unauthorized
from tests.support.compose.stack import service_of
from tests.support.examples import COLOURS, check_examples
from tests.support.samples.models import jpeg
from tests.support.waiting import until

pytestmark = pytest.mark.docker

SDK_ROUND_TRIP = """
import sys, numpy
from dualplane.client.blocking import connect
with connect("http://gateway:8470", sys.argv[1]) as cluster, cluster.subscribe("shop/inside") as results:
    with cluster.publish("shop/inside", model="colours", delivery="lossless") as stream:
        stream.send(numpy.full((48, 64, 3), (30, 200, 30), numpy.uint8))
    print(results.get(timeout_s=60).classes[0].label)
"""
SERVICES = ("gateway", "scheduler", "migrator", "predictor", "ingest", "outputs", "history", "worker")


def workers_up(cluster):
    return {worker.name for worker in cluster.status().workers if worker.state == "up"}


def test_the_stack_is_healthy_and_plays_its_site(stack):
    states = {service_of(each): each["State"] for each in stack.containers()}
    assert states.pop("secrets")["ExitCode"] == 0
    assert {state["Health"]["Status"] for state in states.values()} == {"healthy"}
    assert states.keys() >= {"nats", "rabbitmq", "site", *SERVICES}

    with stack.connect() as cluster, cluster.subscribe("yard/gate") as results:
        assert next(result for result in results if result.status == "ok").classes[0].label in COLOURS
    status = json.loads(stack.cli("status", "--json").stdout)
    assert {model["name"] for model in status["models"]} == {"colours", "slow", "squares"}
    assert json.loads(stack.cli("apply", "-f", "site.yaml", "--json").stdout)["changes"] == []


def test_the_examples_publish_and_receive_on_the_host(stack, tokens, tmp_path):
    envs = {role: {"DUALPLANE_URL": stack.url, "DUALPLANE_TOKEN": token["token"]} for role, token in tokens.items()}
    check_examples(tmp_path, **envs)


def test_the_sdk_works_in_another_container(stack):
    assert stack.python_on("data", SDK_ROUND_TRIP, stack.token("admin", "shop")["token"]) == "green\n"


def test_three_workers_share_new_streams(stack):
    stack.up("--no-recreate", "--scale", "worker=3")
    names, answered = [], set()
    with stack.connect() as cluster, cluster.subscribe("shop/spread-*") as results:
        until(lambda: len(workers_up(cluster)) == 3)
        # A worker that is busy measuring its models rightly gets none until the others have as much to do.
        while len(answered) < 3 and len(names) < 150:
            names.append(f"shop/spread-{len(names)}")
            with cluster.publish(names[-1], model="slow", delivery="lossless") as stream:
                stream.send(jpeg())
            answered.add(results.get(timeout_s=60).worker)
        for name in names:
            cluster.delete_stream(name, force=True)
    assert answered == {each["Config"]["Hostname"] for each in stack.containers("worker")}

    stack.compose("stop", "worker")
    assert [each["State"]["ExitCode"] for each in stack.containers("worker")] == [0, 0, 0]
    stack.up()


def test_down_and_up_keeps_streams_tokens_and_queued_frames_and_no_replaced_admin_token(stack, tokens):
    labels = [*COLOURS] * 4
    with stack.connect(tokens["subscriber"]["token"]) as reader, reader.subscribe("shop/kept", durable="kept"):
        pass
    with stack.connect() as cluster:
        with cluster.publish("shop/kept", model="colours", delivery="lossless") as stream:
            stack.compose("stop", "worker")
            for label in labels:
                stream.send(jpeg(COLOURS[label]))
        streams = {stream.name for stream in cluster.status().streams}
    old_containers = {each["Id"] for each in stack.containers()}

    generated = stack.admin_token
    given = stack.variables["DUALPLANE_ADMIN_TOKEN"] = "given-as-a-variable"  # And left in place.
    stack.up("--no-deps", "gateway")
    assert stack.read_admin_token() == given
    assert stack.cli("token", "rotate-admin").stdout.strip() == stack.read_admin_token() != given
    stack.compose("down")
    stack.up()

    for token in (generated, given):
        with stack.connect(token) as old, pytest.raises(Unauthorized, match="replaced"):
            old.status()
    assert not old_containers & {each["Id"] for each in stack.containers()}
    with stack.connect(tokens["subscriber"]["token"]) as reader, reader.subscribe("shop/kept", durable="kept") as kept:
        results = [kept.get(timeout_s=60) for _ in labels]
    assert [(result.seq, result.classes[0].label) for result in results] == list(enumerate(labels))
    with stack.connect() as cluster:
        assert {stream.name for stream in cluster.status().streams} == streams


def test_a_service_that_loses_a_broker_is_not_healthy(stack):
    assert stack.compose("exec", "worker", "check-ready").stdout == "ready\n"
    stack.compose("stop", "nats")
    try:
        until(lambda: stack.compose("exec", "worker", "check-ready", check=False).returncode == 1)
    finally:
        stack.compose("up", "--wait", "nats")
    until(lambda: {each["State"].get("Health", {}).get("Status") for each in stack.containers()} == {"healthy", None})
    until(lambda: stack.compose("exec", "gateway", "check-ready", check=False).returncode == 0)
