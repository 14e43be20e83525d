"""Each writer of files meets a full disk, says so, and goes on unharmed once there is room."""

import hashlib
import os
import tempfile
from collections import Counter

import pytest

from dualplane.cli.local.processes import ChildProcess
from dualplane.gateway.jobs.files import JobFiles
from dualplane.inference.devices import choose_device
from dualplane.inference.probe import DeviceProbe
from dualplane.ingest.spool import Spool
from dualplane.media.cameras.buffer import BufferedFrame
from dualplane.outputs.stats import StatsStore
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.runtime.files.writing import write_private
from dualplane.schemas.errors import Refused, Unavailable
from dualplane.schemas.records.bookmarks import SpoolState
from dualplane.schemas.wire.frames import Origin
from tests.support.paths import PROJECT

MB = 2**20


async def test_a_model_file_is_whole_or_absent(disk):
    async def chunks():
        yield data

    data, folder = os.urandom(MB), ModelFolder(disk.path)
    sha256 = hashlib.sha256(data).hexdigest()
    with disk.full(leave_bytes=MB // 2), pytest.raises(Unavailable, match="No space left"):
        await folder.receive(sha256, chunks())
    assert list(folder.path(sha256).parent.iterdir()) == []
    await folder.receive(sha256, chunks())
    assert folder.path(sha256).read_bytes() == data


async def test_the_counts_of_outputs_wait_in_memory(disk):
    store = StatsStore(disk.path)
    store.of("default/alarm").unsaved.counts["failures"] += 1
    await store.save()
    with disk.full():
        store.of("default/alarm").unsaved.counts["failures"] += 1
        await store.save()
        assert "disk is full" in store.problem
    await store.save()
    later = StatsStore(disk.path)
    await later.save()
    assert (store.problem, later.of("default/alarm").counts) == (None, Counter(failures=2))


def test_a_spool_keeps_what_it_has_and_takes_the_rest_later(disk):
    frames = [BufferedFrame(seq, os.urandom(9000), 1.0, Origin()) for seq in range(4)]
    spool = Spool(disk.path, SpoolState(stream="default/cam", run="run", opened_at=0.0, delivery="lossless"))
    spool.save(2, 1.0, frames[:2], MB)
    with disk.full():
        spool.save(4, 1.0, frames, MB)
        assert ("nearly full" in spool.error, spool.frames) == (True, 2)
    spool.save(4, 1.0, frames, MB)
    assert (spool.error, [spool.first(seq).image for seq in range(4)]) == (None, [each.image for each in frames])
    spool.close()


def test_jobs_work_on_a_small_disk_and_wait_on_a_full_one(disk):
    files = JobFiles(disk.path)
    assert files.append_log("job", 1, 0, b"ab") == 2
    with disk.full():
        with pytest.raises(Unavailable, match="too full"):
            files.append_log("job", 1, 2, b"cd")
        with pytest.raises(Refused, match="no room"), files.new_video("default", MB):
            pass
    with files.new_video("default", MB):
        assert files.append_log("job", 1, 2, b"cd") == 4
    assert files.read_log("job", 0) == b"abcd"


def test_a_file_of_secrets_keeps_its_old_text(disk):
    path = disk.path / "tokens.json"
    write_private(path, "old")
    with disk.full(), pytest.raises(OSError, match="No space left"):
        write_private(path, "new")
    assert path.read_text() == "old"


def test_a_program_starts_although_its_long_log_cannot_be_rewritten(disk):
    child = ChildProcess("sh", ["sh", "-c", "exit 7"], {"PATH": os.defpath}, disk.path / "sh.log")
    child.log.write_text("line\n" * MB)
    with disk.full():
        child.start()
        child.wait(60)
    assert (child.poll(), child.log.stat().st_size < MB) == (7, True)


def test_a_device_is_probed_without_a_file(disk, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(disk.path))
    with disk.full():
        assert DeviceProbe(choose_device("cpu")).run() is None


def test_up_and_the_containers_have_the_same_guard_for_rabbitmq():
    root = PROJECT
    [packaged] = root.glob("services/**/disk_guard.erl")
    assert packaged.read_text() == (root / "docker/rabbitmq/disk_guard.erl").read_text()
