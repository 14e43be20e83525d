"""`dualplane up` with its folder on a disk that something else fills."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from dualplane.client import blocking
from dualplane.schemas.api.causes import DISK_FILLING, DISK_FULL
from tests.support import commands
from tests.support.commands import run
from tests.support.samples.models import jpeg
from tests.support.waiting import until

pytestmark = [pytest.mark.brokers, pytest.mark.slow, pytest.mark.timeout(600)]

MB = 2**20


@pytest.fixture
def env(disk, models, tmp_path):
    """It is started while the disk is full."""
    folder, said, site = disk.path / "state", tmp_path / "said", tmp_path / "site.yaml"
    site.write_text(f"version: 1\nmodels: {{colours: {{source: {models / 'colours.onnx'}}}}}")
    disk.fill()
    with said.open("w") as stderr:
        up = commands.start("up", "--dir", folder, "--port", 0, "--workers", 1, "-f", site, stderr=stderr)
    try:
        until(lambda: "is full, with 0 MiB free" in said.read_text())
        disk.free()
        until(lambda: (folder / "client.env").exists() or up.poll() is not None, patience_s=120)
        yield dict(line.split("=", 1) for line in (folder / "client.env").read_text().splitlines())
        assert up.poll() is None
        assert "Traceback" not in said.read_text() + "".join(log.read_text() for log in folder.glob("logs/*"))
    finally:
        up.kill()
        up.wait()


@pytest.mark.usefixtures("patient_producers")
def test_a_disk_that_fills_twice_is_named_and_loses_nothing_that_was_accepted(disk, env, models, tmp_path):
    def causes():
        return [problem.cause for problem in cluster.status().problems]

    def send(count):
        return [stream.send(jpeg(), meta={"filler": "x" * 500}) for _ in range(count)]

    site = tmp_path / "more.yaml"
    site.write_text(f"version: 1\nmodels: {{squares: {{source: {models / 'squares.onnx'}}}}}")
    with blocking.connect(env["DUALPLANE_URL"], env["DUALPLANE_TOKEN"]) as cluster, ThreadPoolExecutor(1) as thread:
        with cluster.subscribe("cam", durable="unread"):
            pass
        with cluster.publish("cam", model="colours", delivery="lossless") as stream:
            assert causes() == []
            with disk.full(leave_bytes=30 * MB):
                until(lambda: causes() == [DISK_FILLING])
                accepted = send(50)

            with disk.full():
                sending = thread.submit(send, 50)
                until(lambda: causes() == [DISK_FULL])
                told = run("status", "--problems", env=env)
                assert (told.returncode, "disk is full" in told.stdout) == (1, True)
                assert "a disk of the cluster is full" in run("apply", "-f", site, env=env).stderr
            accepted += sending.result(120)

            # Now the queues have files of their own, and frames wait there too.
            [worker] = until(lambda: [each for each in cluster.status().workers if each.state == "up"])
            os.kill(worker.pid, signal.SIGSTOP)
            accepted += send(50)
            with disk.full():
                sending = thread.submit(send, 50)
                os.kill(worker.pid, signal.SIGKILL)
                until(lambda: DISK_FULL in causes())
            accepted += sending.result(120)

        with cluster.subscribe("cam", durable="unread") as results:
            outcomes = [results.get(timeout_s=120) for _ in accepted]
        assert [(each.seq, each.status) for each in outcomes] == [(seq, "ok") for seq in range(200)]
        until(lambda: causes() == [])
        assert "add model squares" in run("apply", "-f", site, env=env).stdout

    log = disk.path / "state" / "logs" / "gateway.log"
    with log.open("a") as file:
        file.write("noise\n" * MB)
    until(lambda: log.stat().st_size < MB)
