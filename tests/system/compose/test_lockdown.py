"""What each network, token and container can reach, and what it cannot."""

import json
import socket

import httpx
import pika
import pytest
from pika.exceptions import AMQPConnectionError

from dualplane.client import Forbidden
from dualplane.schemas.wire.queues import ACK_TIMEOUT_MS
from tests.support.compose.stack import service_of
from tests.support.compose.tools import program, run
from tests.support.secrets import found_in, leaks
from tests.support.waiting import until

pytestmark = pytest.mark.docker

OPEN_PORTS = """
import concurrent.futures, contextlib, socket, sys
def if_open(address):
    with contextlib.suppress(OSError), socket.create_connection(address.split(":"), timeout=3):
        return address
print(*filter(None, concurrent.futures.ThreadPoolExecutor(16).map(if_open, sys.argv[1:])))
"""
PRINT_SECRETS = "import pathlib; print(*(file.read_text() for file in pathlib.Path('/secrets/all').iterdir()))"


def reachable_from(stack, network, *addresses):
    return stack.python_on(network, OPEN_PORTS, *addresses).split()


def address_of(stack, service, network):
    return stack.containers(service)[0]["NetworkSettings"]["Networks"][f"{stack.name}_{network}"]["IPAddress"]


def log_in(username, password, tenant="shop"):
    credentials = pika.PlainCredentials(username, password)
    return pika.Connection(pika.ConnectionParameters("127.0.0.1", 5672, f"dualplane.{tenant}", credentials))


@pytest.fixture(scope="module")
def secrets(stack):
    found = stack.compose("run", "--rm", "--entrypoint", "python", "secrets", "-c", PRINT_SECRETS).stdout.split()
    assert (len(set(found)), stack.admin_token in found) == (20, True)
    return found


def test_each_broker_is_out_of_reach_from_the_other_network(stack):
    """By address, since a name that does not resolve would prove less."""
    control, data = address_of(stack, "nats", "management"), address_of(stack, "rabbitmq", "data")
    nats, rabbitmq = [f"{control}:4222"], [f"{data}:5672", f"{data}:15672"]
    inner = [f"{control}:8222", f"{data}:25672", f"{data}:4369"]
    assert reachable_from(stack, "data", *nats, *rabbitmq, *inner) == rabbitmq
    assert reachable_from(stack, "management", *nats, *rabbitmq, *inner) == nats


def test_metrics_are_on_the_management_network_alone(stack):
    assert reachable_from(stack, "management", "worker:9470", "gateway:9470") == ["worker:9470", "gateway:9470"]
    assert reachable_from(stack, "data", "worker:9470", "gateway:9470", "gateway:8470") == ["gateway:8470"]


def test_the_history_answers_on_the_data_network_alone(stack):
    assert [reachable_from(stack, network, "history:8472") for network in ("data", "management")] == [
        ["history:8472"],
        [],
    ]


@pytest.mark.usefixtures("stack")
def test_three_ports_are_published_and_on_loopback():
    listening = run(program("ss"), "--listening", "--tcp", "--numeric", "--no-header").stdout
    assert {line.split()[3] for line in listening.splitlines()} == {f"127.0.0.1:{port}" for port in (4222, 5672, 8470)}


def test_guest_and_no_token_fail(stack, tokens):
    assert httpx.get(f"{stack.url}/v1/status", trust_env=False).status_code == 401
    for username, password in (("guest", "guest"), (tokens["producer"]["username"], ""), ("dualplane", "dualplane")):
        with pytest.raises(AMQPConnectionError, match="ACCESS_REFUSED"):
            log_in(username, password)


@pytest.mark.usefixtures("stack")
def test_nats_needs_its_password():
    with socket.create_connection(("127.0.0.1", 4222), 10) as connection, connection.makefile("rb") as replies:
        replies.readline()
        connection.sendall(b'CONNECT {"user": "dualplane", "pass": ""}\r\nPING\r\n')
        assert replies.readline() == b"-ERR 'Authorization Violation'\r\n"


def test_a_token_works_in_its_own_tenant_alone_and_until_it_is_revoked(stack):
    token = stack.token("admin", "shop")
    with stack.connect(token["token"]) as cluster:
        with cluster.subscribe("shop/*"):
            log_in(token["username"], token["token"]).close()
        with pytest.raises(Forbidden), cluster.subscribe("yard/gate"):
            pass
    with pytest.raises(AMQPConnectionError, match="NOT_ALLOWED"):
        log_in(token["username"], token["token"], "yard")

    stack.cli("token", "revoke", token["id"])
    with pytest.raises(AMQPConnectionError, match="ACCESS_REFUSED"):
        log_in(token["username"], token["token"])


def test_no_secret_shows_in_inspect_logs_or_the_clone(stack, secrets, tokens):
    shown = json.dumps(stack.containers()) + stack.compose("logs").stdout + stack.compose("config").stdout
    files = (path for path in stack.clone.rglob("*") if path.is_file() and path.suffix != ".whl")
    shown += "".join(path.read_text(errors="ignore") for path in files)
    assert "listening on" in shown
    assert [secret for secret in (*secrets, tokens["producer"]["token"]) if secret in shown] == []


@pytest.mark.parametrize(
    ("service", "count"),
    [
        ("nats", 11),
        ("rabbitmq", 0),
        ("scheduler", 1),
        ("migrator", 1),
        ("predictor", 1),
        ("ingest", 4),
        ("outputs", 3),
        ("history", 2),
        ("worker", 3),
        ("gateway", 8),
    ],
)
def test_a_container_holds_only_the_secrets_that_it_needs(stack, secrets, service, count):
    held = stack.compose("exec", service, "sh", "-c", "cat /run/secrets/*").stdout
    assert sum(secret in held for secret in secrets) == count
    assert (stack.admin_token in held) == (service == "gateway")


def test_a_camera_is_read_with_secrets_that_no_volume_holds_and_only_readers_have_keys(stack):
    marks = ["marked-path", "marked-old", "marked-new", "marked-variable", "a 'b' $c #d"]
    headers = {"Authorization": f"Bearer {stack.admin_token}"}
    with stack.connect() as cluster:
        for password in marks[1:3]:
            spec = {"model": "colours", "source": f"http://admin:{password}@127.0.0.1:9/marked-path"}
            site = {"streams": {"shop/locked": spec}}
            httpx.put(
                f"{stack.url}/v1/site", json=site, headers=headers, trust_env=False, timeout=60
            ).raise_for_status()
        cluster.jobs.cancel(cluster.jobs.submit_container("stand-in/python", env={"A": "marked-variable"}).id)
        until(lambda: ("shop/locked", "unreachable") in [(each.name, each.camera) for each in cluster.status().streams])
        cluster.delete_stream("shop/locked", force=True)
    volumes = {
        folder.name.removeprefix(f"{stack.name}_"): folder
        for folder in (stack.engine.folder / "data/volumes").glob(f"{stack.name}_*")
    }
    assert leaks(volumes["nats"], ["shop/locked"])
    assert [name for name, folder in volumes.items() if leaks(folder, marks)] == []
    assert found_in(stack.compose("logs").stdout.encode(), marks) == set()
    keys = {path.name: path.read_text() for path in volumes.pop("secrets-all").rglob("*_key")}
    assert {name: {volume for volume in volumes if leaks(volumes[volume], [key])} for name, key in keys.items()} == {
        "cameras_key": {"secrets-gateway", "secrets-ingest"},
        "outputs_key": {"secrets-gateway", "secrets-outputs"},
        "jobs_key": {"secrets-gateway", "secrets-runner", "secrets-invite"},
        "history_key": {"secrets-gateway", "secrets-history", "secrets-outputs"},
    }


def test_what_keeps_running_is_not_root_and_cannot_change_its_image(stack):
    for container in stack.containers():
        if service_of(container) != "secrets":
            confinement = container["HostConfig"]
            assert container["Config"]["User"] in ("10001:10001", "999:999")
            assert (confinement["ReadonlyRootfs"], confinement["CapDrop"]) == (True, ["ALL"])
            assert not confinement["CapAdd"]


def test_the_outputs_service_is_on_rabbitmq_as_a_user_that_only_reads_outputs_queues(stack):
    def listed(*words):
        return json.loads(stack.compose("exec", "rabbitmq", "rabbitmqctl", *words, "--formatter", "json").stdout)

    until(lambda: json.loads(stack.cli("output", "list", "--json").stdout)["outputs"][0]["state"] != "unknown")
    address = address_of(stack, "outputs", "data")
    hosts = stack.compose("exec", "rabbitmq", "rabbitmqctl", "list_connections", "peer_host", "user").stdout
    assert {line.split()[1] for line in hosts.splitlines() if line.split()[0] == address} == {"dualplane-outputs"}
    rights = {
        (each["configure"], each["write"], each["read"])
        for each in listed("list_user_permissions", "dualplane-outputs")
    }
    assert rights == {("^$", "^()$", r"^((backlog|output)\..*)$")}


def test_rabbitmq_has_its_limits(stack):
    settings = ("max_message_size", "consumer_timeout")
    asked = "[vm_memory_monitor:get_memory_limit(), rabbit_disk_monitor:get_disk_free_limit(), {}]."
    asked = asked.format(",".join(f"application:get_env(rabbit, {key}, 0)" for key in settings))
    limits = stack.compose("exec", "rabbitmq", "rabbitmqctl", "eval", asked).stdout
    assert json.loads(limits) == [2 * 10**9, 2 * 10**9, 10 * 2**20, ACK_TIMEOUT_MS]
