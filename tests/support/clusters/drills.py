"""Faults that the status must name, each with its cure, on a cluster with a camera and two tenants' pushed streams."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from dualplane.cli.local.broker_programs import find_rabbitmq
from dualplane.cli.local.cluster import LocalCluster
from dualplane.client import Cluster, DualplaneError, Status
from dualplane.runtime.data.rabbit import layout
from dualplane.schemas.api import causes
from dualplane.schemas.wire.queues import frame_queue
from tests.support.fakes.cameras import HttpCamera
from tests.support.samples.models import jpeg, write_classifier
from tests.support.sites import apply

LOSSLESS, LIVE, CAMERA = "default/belt", "shop/till", "shop/door"
FPS = 3
SITE = f"""\
version: 1
tenants: {{shop: {{}}}}
models: {{colours: {{source: colours.onnx}}}}
streams:
  {LOSSLESS}: {{model: colours, delivery: lossless}}
  {LIVE}: {{model: colours, deadline: 5s}}
  {CAMERA}: {{model: colours, source: "%s", fps: {FPS}, delivery: lossless}}
"""


@dataclass
class DrillSite:
    """What the faults are done to."""

    local: LocalCluster
    camera: HttpCamera
    cluster: Cluster


@dataclass(frozen=True)
class Drill:
    fault: Callable[[DrillSite], AbstractContextManager[None]]
    """Blocks. The fault lasts from entering to leaving."""
    cause: str
    subject: str
    """The start of the problem's."""
    or_disk: bool = False
    """The disk's own problem will do too. It takes over once the broker's statistics show the disk."""

    def is_named(self, status: Status) -> bool:
        """By one problem, with no other beside it."""
        if self.or_disk and [each.cause for each in status.problems] == [causes.DISK_FULL]:
            return "disk alarm" in status.problems[0].message
        return [(each.cause, each.subject.startswith(self.subject)) for each in status.problems] == [(self.cause, True)]


@contextlib.asynccontextmanager
async def drilled_site(local: LocalCluster, folder: Path) -> AsyncIterator[DrillSite]:
    write_classifier(folder / "colours.onnx")
    with HttpCamera() as camera:
        await apply(local, folder, SITE % camera.url("snapshot"))
        async with contextlib.aclosing(Cluster(local.gateway())) as cluster, asyncio.TaskGroup() as tasks:
            producers = [tasks.create_task(_push(cluster, name)) for name in (LOSSLESS, LIVE)]
            yield DrillSite(local, camera, cluster)
            for producer in producers:
                producer.cancel()


def is_well(status: Status) -> bool:
    return not status.problems and all(each.state == "running" and each.outcomes.get("ok") for each in status.streams)


async def _push(cluster: Cluster, name: str) -> None:
    while True:
        with contextlib.suppress(DualplaneError):
            async with cluster.publish(name) as stream:
                while True:
                    await stream.send(jpeg())
                    await asyncio.sleep(1 / FPS)
        await asyncio.sleep(1)


def _process(site: DrillSite, name: str):
    return site.local.services.get(name) or getattr(site.local.brokers, name)


@contextlib.contextmanager
def killed(name: str, site: DrillSite) -> Iterator[None]:
    _process(site, name).kill()
    try:
        yield
    finally:
        _process(site, name).start()


@contextlib.contextmanager
def frozen(name: str, site: DrillSite) -> Iterator[None]:
    os.kill(pid := _process(site, name).pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def in_rabbitmq(do: str, undo: str, site: DrillSite) -> Iterator[None]:
    """Both are Erlang expressions."""
    node = psutil.Process(site.local.brokers.rabbitmq.pid)
    command = [find_rabbitmq().server.with_name("rabbitmqctl"), "eval"]
    run = partial(subprocess.run, env=node.environ(), cwd=node.cwd(), check=True, capture_output=True, timeout=60)
    run([*command, do])
    try:
        yield
    finally:
        run([*command, undo])


@contextlib.contextmanager
def camera_off(site: DrillSite) -> Iterator[None]:
    picture, site.camera.picture = site.camera.picture, lambda _: None
    try:
        yield
    finally:
        site.camera.picture = picture


@contextlib.contextmanager
def camera_garbled(site: DrillSite) -> Iterator[None]:
    picture, site.camera.picture = site.camera.picture, lambda _: b"\xff\xd8\xff and no more"
    try:
        yield
    finally:
        site.camera.picture = picture


def _suspended(process: str) -> Callable[[DrillSite], AbstractContextManager[None]]:
    return partial(in_rabbitmq, f"sys:suspend({process}).", f"sys:resume({process}).")


def _queue_process(stream: str) -> str:
    queue = frame_queue(stream, "lossless")
    name = f'rabbit_misc:r(<<"{layout.vhost(queue.tenant)}">>, queue, <<"{queue.name}">>)'
    return f"amqqueue:get_pid(element(2, rabbit_amqqueue:lookup({name})))"


_MEMORY, _DISK = "vm_memory_monitor:set_vm_memory_high_watermark", "rabbit_disk_monitor:set_disk_free_limit"

DRILLS = {
    "rabbitmq_killed": Drill(partial(killed, "rabbitmq"), causes.BROKER_DOWN, "RabbitMQ"),
    "rabbitmq_frozen": Drill(partial(frozen, "rabbitmq"), causes.BROKER_DOWN, "RabbitMQ"),
    "rabbitmq_cannot_write": Drill(_suspended("ra_log_wal"), causes.BROKER_DOWN, "RabbitMQ"),
    "memory_alarm": Drill(
        partial(in_rabbitmq, f"{_MEMORY}({{absolute, 1}}).", f"{_MEMORY}(0.4)."), causes.BROKER_ALARM, "RabbitMQ"
    ),
    "disk_alarm": Drill(
        partial(in_rabbitmq, f"{_DISK}({2**60}).", f"{_DISK}({2**24})."), causes.BROKER_ALARM, "RabbitMQ", or_disk=True
    ),
    "queue_stuck": Drill(_suspended(_queue_process(LOSSLESS)), causes.STALLED, f"stream {LOSSLESS}"),
    "nats_killed": Drill(partial(killed, "nats"), causes.NATS_DOWN, "NATS"),
    "nats_frozen": Drill(partial(frozen, "nats"), causes.NATS_DOWN, "NATS"),
    "worker_killed": Drill(partial(killed, "worker-1"), causes.WORKER_DOWN, "worker worker-1"),
    "worker_frozen": Drill(partial(frozen, "worker-1"), causes.WORKER_DOWN, "worker worker-1"),
    "ingest_killed": Drill(partial(killed, "ingest"), causes.SERVICE_DOWN, "ingest"),
    "scheduler_killed": Drill(partial(killed, "scheduler"), causes.SERVICE_DOWN, "scheduler"),
    "migrator_killed": Drill(partial(killed, "migrator"), causes.SERVICE_DOWN, "migrator"),
    "predictor_killed": Drill(partial(killed, "predictor"), causes.SERVICE_DOWN, "predictor"),
    "camera_off": Drill(camera_off, causes.CAMERA, f"stream {CAMERA}"),
    "camera_garbled": Drill(camera_garbled, causes.BAD_IMAGES, f"stream {CAMERA}"),
}
