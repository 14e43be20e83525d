"""The brokers' volumes fill, and get room again."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from dualplane.schemas.api.causes import DISK_FULL
from tests.support.disks.small_disk import SmallDisk
from tests.support.samples.models import jpeg
from tests.support.waiting import until

pytestmark = pytest.mark.docker

BROKERS = ("nats", "rabbitmq")
SMALL = {"driver_opts": {"type": "tmpfs", "device": "tmpfs", "o": "size=200m,mode=1777"}}


@pytest.mark.usefixtures("patient_producers")
def test_brokers_come_back_within_their_containers_and_lose_nothing(engine, new_stack, real_site):
    override = engine.folder / "small-volumes.yaml"
    override.write_text(json.dumps({"volumes": dict.fromkeys(BROKERS, SMALL)}))
    stack = new_stack("small", COMPOSE_FILE=f"compose.yaml:{override}", **real_site)
    stack.up()
    disks = [SmallDisk(engine.volume(f"small_{broker}")) for broker in BROKERS]

    def full():
        return sorted(each.subject for each in cluster.status().problems if each.cause == DISK_FULL)

    def send(count):
        return [stream.send(jpeg()) for _ in range(count)]

    with stack.connect() as cluster, ThreadPoolExecutor(1) as thread:
        with cluster.subscribe("shop/cam", durable="unread"):
            pass
        with cluster.publish("shop/cam", model="colours", delivery="lossless") as stream:
            accepted = send(30)
            assert full() == []
            with contextlib.ExitStack() as filled:
                for disk in disks:
                    filled.enter_context(disk.full())
                sending = thread.submit(send, 30)
                until(lambda: full() == [f"disk of /brokers/{broker} on small" for broker in BROKERS])
                until(lambda: stack.compose("logs", *BROKERS).stdout.count("once there is room") == 2)
            accepted += sending.result(120)
        with cluster.subscribe("shop/cam", durable="unread") as results:
            outcomes = [results.get(timeout_s=120) for _ in accepted]
        assert [(each.seq, each.status) for each in outcomes] == [(seq, "ok") for seq in range(60)]
        cluster.delete_stream("shop/cam")
        until(lambda: full() == [])

    assert [each["RestartCount"] for each in stack.containers(*BROKERS)] == [0, 0]
    stack.compose("stop", *BROKERS)
    assert [each["State"]["ExitCode"] for each in stack.containers(*BROKERS)] == [0, 0]
