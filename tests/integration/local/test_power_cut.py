"""What was acknowledged is on the disk's device, and not only in the kernel's memory."""

import contextlib
import hashlib
from urllib.parse import urlsplit

import aio_pika
import pytest

from dualplane.cli.local.brokers import Brokers
from dualplane.gateway.jobs import files
from dualplane.runtime.control.nats.plane import NatsControlPlane
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.runtime.files.writing import write_private
from dualplane.schemas.errors import Unavailable
from tests.support.disks.power_cut import disk_to_cut
from tests.support.waiting import eventually


@contextlib.asynccontextmanager
async def connected(server, store_dir):
    plane = NatsControlPlane(server.url_for("gateway"), role="gateway", store_dir=store_dir)
    try:
        await plane.connect()
        yield plane
    finally:
        await plane.close()


@contextlib.asynccontextmanager
async def lossless_queue(brokers):
    async with await aio_pika.connect(brokers.amqp_url) as connection:
        yield await (await connection.channel()).declare_queue(
            "new", durable=True, arguments={"x-queue-type": "quorum"}
        )


@pytest.mark.brokers
@pytest.mark.slow
async def test_the_store_the_passwords_and_a_queue_that_was_just_made_survive(tmp_path):
    with disk_to_cut(tmp_path, "4G") as disk:
        with Brokers(disk.path / "brokers", disposable=True) as before:
            async with connected(before.nats, before.unsynced_nats_store) as plane, lossless_queue(before) as queue:
                token = await plane.write("token/a", b"valid", None)
                for number in range(100):
                    await plane.write(f"stream/{number}", bytes(100_000), None)  # Into a second file.
                await queue.channel.default_exchange.publish(aio_pika.Message(b"kept", delivery_mode=2), queue.name)
                await plane.write("token/a", None, token)
                acknowledged = await plane.changes(0)
                assert plane.warnings == []
                disk.cut_power()
        disk.power_on()
        with Brokers(disk.path / "brokers", disposable=True) as after:
            assert urlsplit(after.nats_url).password == urlsplit(before.nats_url).password
            async with connected(after.nats, None) as plane, lossless_queue(after) as queue:
                assert await plane.changes(0) == acknowledged
                assert (await eventually(lambda: queue.get(fail=False, timeout=30))).body == b"kept"
                assert ["power cut" in line for line in plane.warnings] == [True] * bool(after.unsynced_nats_store)
            async with connected(after.nats, tmp_path) as plane:
                with pytest.raises(Unavailable, match="check DUALPLANE_NATS_STORE_DIR"):
                    await plane.write("token/b", b"", None)


async def _model(folder):
    async def chunks():
        yield b"kept"

    await ModelFolder(folder).receive(sha256 := hashlib.sha256(b"kept").hexdigest(), chunks())
    return ModelFolder(folder).path(sha256)


async def _video(folder):
    jobs = files.JobFiles(folder)
    with jobs.new_video("shop", 4) as (name, target):
        jobs.write_video(target, b"kept")
        jobs.sync_video(target)
    return jobs.video("shop", name)


async def _log(folder):
    jobs = files.JobFiles(folder)
    jobs.append_log("job", 1, 0, b"kept")
    jobs.sync_log("job")
    return jobs.log("job", 1)


async def _secret(folder):
    for text in ("replaced", "kept"):
        write_private(folder / "token", text)
    return folder / "token"


@pytest.mark.parametrize("write", [_model, _video, _log, _secret])
async def test_files_survive(tmp_path, monkeypatch, write):
    monkeypatch.setattr(files, "_RESERVE_BYTES", 0)
    with disk_to_cut(tmp_path) as disk:
        path, unsynced = await write(disk.path / "state"), disk.path / "unsynced"
        unsynced.write_text("lost")
        disk.cut_power()
        disk.power_on()
        assert path.read_bytes() == b"kept"
        assert not unsynced.exists() or not unsynced.read_text()
