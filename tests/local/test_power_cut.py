"""What was acknowledged is on the disk's device, and not only in the kernel's memory."""

import contextlib
import hashlib

import pytest

from dualplane.cli.local.broker_state import prepare_state
from dualplane.gateway.jobs import files
from dualplane.runtime.model_folder import ModelFolder
from dualplane.runtime.nats_control import NatsControlPlane
from dualplane.runtime.private_files import write_private
from dualplane.schemas.errors import Unavailable
from tests.support.nats import private_nats
from tests.support.power import disk_to_cut


@contextlib.asynccontextmanager
async def connected(server, store_dir):
    plane = NatsControlPlane(server.url_for("gateway"), role="gateway", store_dir=store_dir)
    try:
        await plane.connect()
        yield plane
    finally:
        await plane.close()


@pytest.mark.brokers
async def test_writes_and_deletions_in_the_store_survive(tmp_path):
    with disk_to_cut(tmp_path) as (disk, cut):
        with private_nats(disk / "brokers") as server:
            async with connected(server, server.unsynced_store) as plane:
                token = await plane.write("token/a", b"valid", None)
                for number in range(100):
                    await plane.write(f"stream/{number}", bytes(100_000), None)  # Into a second file.
                await plane.write("token/a", None, token)
                acknowledged, after = await plane.changes(0), cut()
                assert plane.warnings == []
        assert prepare_state(after / "brokers").nats_passwords == prepare_state(disk / "brokers").nats_passwords
        with private_nats(after / "brokers") as server:
            async with connected(server, None) as plane:
                assert await plane.changes(0) == acknowledged
                assert ["power cut" in line for line in plane.warnings] == [True] * bool(server.unsynced_store)
            async with connected(server, tmp_path) as plane:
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
    with disk_to_cut(tmp_path) as (disk, cut):
        path = await write(disk / "state")
        (disk / "unsynced").write_text("lost")
        after = cut()
        assert (after / path.relative_to(disk)).read_bytes() == b"kept"
        assert not (after / "unsynced").exists() or not (after / "unsynced").read_text()
