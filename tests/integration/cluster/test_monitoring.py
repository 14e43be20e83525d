import json
import logging

import pytest

from dualplane.inference.errors import DeviceError
from dualplane.inference.probe import DeviceProbe
from dualplane.runtime.service.logs import JsonLines
from dualplane.worker.models.watchdog import MustRestart
from tests.support.api import get, samples
from tests.support.samples.models import jpeg
from tests.support.waiting import eventually, take


@pytest.fixture
async def services(cluster):
    status = await cluster.status()
    return {service.name: service for service in (*status.workers, *status.services)}


async def test_every_service_is_live_and_ready_and_counts_its_work(cluster, services):
    name = 'say "hi" \\'
    options = {"model": "colours", "delivery": "lossless", "fps": 0.01}  # So that a slow test does not find it idle.
    async with cluster.subscribe("*") as results, cluster.publish(f"shop/{name}", **options) as stream:
        for image in (jpeg(), jpeg(), b"broken"):
            await stream.send(image)
        await take(results, 3)
    for service in services.values():
        assert [(await get(service, path)).text for path in ("/livez", "/readyz")] == ["live\n", "ready\n"]

    async def once_the_stream_is_reported():
        found = await samples(services.values())
        return (
            any(s.name == "dualplane_streams" and s.labels["state"] == "running" and s.value for s in found) and found
        )

    scraped = await eventually(once_the_stream_is_reported)

    def total(metric, **labels):
        return sum(s.value for s in scraped if s.name == f"dualplane_{metric}" and labels.items() <= s.labels.items())

    assert total("ready") == len(services)
    assert [total("frames_total", tenant="shop", stream=name, status=each) for each in ("ok", "bad_frame")] == [2, 1]
    assert total("frame_latency_seconds_count") == 2
    assert (total("workers", state="up"), total("streams", state="running"), total("placements_total")) == (2, 1, 1)


async def test_a_service_without_its_control_plane_is_live_but_not_ready(local, services):
    local.nats.clients.clear()
    for service in services.values():
        live, ready = await get(service, "/livez"), await get(service, "/readyz")
        assert (live.status_code, ready.status_code, ready.text) == (200, 503, "NATS is out of reach\n")


async def test_an_idle_worker_whose_device_fails_is_not_ready_and_ends(local, services, monkeypatch):
    def fail(_):
        raise DeviceError("the device fell off the bus")

    monkeypatch.setattr(DeviceProbe, "run", fail)
    assert (await get(services["worker-1"], "/readyz")).text == "the device fell off the bus\n"
    with pytest.raises(MustRestart, match="fell off the bus"):
        await local.stop("worker-1")


async def test_a_worker_that_stops_in_good_order_is_no_problem(local, cluster):
    await local.stop("worker-2")

    async def only_one():
        return [worker.name for worker in (await cluster.status()).workers] == ["worker-1"]

    await eventually(only_one)
    assert (await cluster.status()).problems == []


def test_a_log_line_is_one_json_object_whatever_its_text():
    record = logging.makeLogRecord({"msg": 'a "b"\n%s', "args": ("c",), "levelname": "INFO", "stream": "x/y"})
    [line] = JsonLines("worker", "w1").format(record).splitlines()
    expected = {"level": "info", "service": "worker", "name": "w1", "message": 'a "b"\nc', "stream": "x/y"}
    assert expected.items() < json.loads(line).items()
