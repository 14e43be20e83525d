"""A second project stands for the other box: it shares no network, and has only the published ports."""

import json
import socket

import httpx
import pytest

from tests.support.compose.alarms import check_alarm_has_its_picture, stored_crossings, walk_in
from tests.support.compose.engine import DATA_ADDRESS, MANAGEMENT_ADDRESS
from tests.support.compose.images import import_postgres
from tests.support.examples import COLOURS, check_examples
from tests.support.samples.models import jpeg
from tests.support.waiting import until

pytestmark = pytest.mark.docker

OPEN_TO_OTHER_BOXES = {
    "DUALPLANE_MANAGEMENT_ADDRESS": MANAGEMENT_ADDRESS,
    "DUALPLANE_DATA_ADDRESS": DATA_ADDRESS,
    "DUALPLANE_WORKERS": 0,
}


def join(first, second, *flags):
    """Returns the new worker's name."""
    second.run("scripts/join", input=first.compose("run", "--rm", "invite", *flags).stdout)
    return second.containers("worker")[0]["Config"]["Hostname"]


def keys_on(box):
    files = (box.engine.folder / "data/volumes").glob(f"{box.name}_*/_data/*_key")
    return [(file.parts[-3], file.name) for file in files]


def answer(stack):
    with stack.connect() as cluster, cluster.subscribe("shop/far") as results:
        with cluster.publish("shop/far", model="colours", delivery="lossless") as stream:
            stream.send(jpeg(COLOURS["green"]))
        result = results.get(timeout_s=60)
    return result.worker, result.classes[0].label


def check_history_moves_to_postgres_and_stays(stack):
    import_postgres(stack.engine)
    stack.variables["COMPOSE_PROFILES"] = "postgres"
    stack.up()
    until(lambda: stored_crossings(stack) == 0)
    password = stack.compose("exec", "postgres", "cat", "/run/secrets/password").stdout
    assert password not in json.dumps(stack.containers()) + stack.compose("logs").stdout
    assert [*stack.containers("postgres")[0]["NetworkSettings"]["Networks"]] == [f"{stack.name}_database"]

    stack.compose("rm", "--stop", "--force", "postgres", "postgres-login", "history")
    del stack.variables["COMPOSE_PROFILES"]
    stack.compose("up", "--detach", "history")
    until(lambda: "PostgreSQL cannot be used" in stack.compose("exec", "history", "check-ready", check=False).stdout)
    walk_in(stack)
    assert stored_crossings(stack) is None
    stack.compose("--profile", "postgres", "up", "--detach", "postgres")
    until(lambda: stored_crossings(stack) == 1)


@pytest.fixture
def second(new_stack):
    return new_stack("second", COMPOSE_FILE="compose.join.yaml")


@pytest.mark.xdist_group("new-stacks")
def test_a_second_box_joins_as_a_worker_and_its_events_reach_either_database(new_stack, second, real_site):
    first = new_stack("first", **real_site, **OPEN_TO_OTHER_BOXES)
    first.up()
    worker = join(first, second)
    assert answer(first) == (worker, "green")
    assert keys_on(second) == []
    assert 'dualplane_ready{role="worker"} 1.0' in httpx.get("http://127.0.0.1:9470/metrics", trust_env=False).text

    check_alarm_has_its_picture(first)
    until(lambda: stored_crossings(first) == 1)
    check_history_moves_to_postgres_and_stays(first)


@pytest.mark.xdist_group("new-stacks")
def test_every_link_takes_tls(new_stack, second, real_site, tmp_path):
    certificates = tmp_path / "certificates"
    tls = {"COMPOSE_FILE": "compose.yaml:compose.tls.yaml", "DUALPLANE_CERTIFICATES": certificates}
    first = new_stack("tls", **real_site, **OPEN_TO_OTHER_BOXES, **tls)
    first.run("scripts/make-certificates", certificates, MANAGEMENT_ADDRESS, DATA_ADDRESS)
    first.up("--scale", "worker=1")
    env = {"DUALPLANE_URL": first.url, "DUALPLANE_TOKEN": first.admin_token}
    trusting = env | {"DUALPLANE_TLS_CA": str(certificates / "ca.pem")}
    check_examples(tmp_path, trusting, trusting)

    first.compose("stop", "worker")
    worker = join(first, second, "--runner")
    assert keys_on(second) == [("second_secrets-runner", "dualplane_jobs_key")]
    assert answer(first) == (worker, "green")

    check_alarm_has_its_picture(first)

    with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        httpx.get(first.url, trust_env=False)
    with socket.create_connection((MANAGEMENT_ADDRESS, 14222), 10) as nats:
        assert b'"tls_required":true' in nats.recv(4096)
    with socket.create_connection((DATA_ADDRESS, 15000), 10) as rabbitmq:
        rabbitmq.sendall(b"AMQP\x00\x00\x09\x01")
        assert b"RabbitMQ" not in rabbitmq.recv(4096)


def test_an_invitation_to_loopback_is_refused(stack):
    done = stack.compose("run", "--rm", "invite", check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "set DUALPLANE_MANAGEMENT_ADDRESS" in done.stderr


def test_joining_needs_an_invitation(second):
    done = second.run("scripts/join", check=False)
    assert done.returncode == 1
    assert "that is no invitation" in done.stderr
