"""Every frame that was sampled from a camera reaches the broker, or is told of by one that does."""

import asyncio
import contextlib
import itertools
import shutil
from types import SimpleNamespace

import pytest

from dualplane.ingest.spool import Spool, adopt_spools
from dualplane.ingest.spooling import SendQueue
from dualplane.media.cameras.buffer import BufferedFrame
from dualplane.media.cameras.messages import ReaderFrame, ReaderHeartbeat
from dualplane.schemas.records.bookmarks import SpoolState
from dualplane.schemas.wire.frames import Origin
from dualplane.schemas.wire.results import SKIPPED
from tests.support.samples.models import jpeg
from tests.support.services.ingest import STREAM, IngestHarness
from tests.support.sites import MODELS, apply
from tests.support.waiting import eventually, take

STATE = SpoolState(stream=STREAM, run="r1", delivery="lossless", opened_at=1.0)


class Lens:
    """Stands in for the processes that read cameras. Each picture is its own number."""

    def __init__(self):
        self.configs = []
        self._numbers = itertools.count()
        self._reports = asyncio.Queue()

    async def show(self, count):
        for number in itertools.islice(self._numbers, count):
            picture = ReaderFrame(cpu_s=0, image=b"%d" % number, size=(4, 3), captured_at=number, format="test")
            self._reports.put_nowait(picture)
        await eventually(self._reports.empty)

    async def connect_once(self, launcher, config, on_connect, on_held):
        self.configs.append(config)
        yield ReaderHeartbeat(cpu_s=0)
        while True:
            yield await self._reports.get()


@pytest.fixture
def lens(monkeypatch):
    made = Lens()
    for last_try in ("ingest.cameras._LAST_SEND_S", "runtime.delivery.producer._CLOSE_TIMEOUT_S"):
        monkeypatch.setattr(f"dualplane.{last_try}", 0.1)  # A service that is killed here is only cut off.
    monkeypatch.setattr("dualplane.media.cameras.camera.connect_once", made.connect_once)
    return made


@pytest.fixture
async def harness(tmp_path):
    async with contextlib.aclosing(IngestHarness(tmp_path)) as made:
        yield made


async def cut_off(harness, lens, delivery):
    """After three frames."""
    await harness.set(source="rtsp://camera.invalid/door", delivery=delivery)
    await harness.start()
    await lens.show(3)
    await eventually(lambda: len(harness.frames) == 3)
    harness.data.cut = True


def outcomes(harness):
    """Each picture's number, or None for one that is dropped. Also checks that every run is whole and in order."""
    seen = []
    for _, frames in itertools.groupby(harness.frames, lambda frame: frame.run):
        start = len(seen)
        for frame in frames:
            seen += [None] * frame.skipped + [int(frame.image) if frame.image else None]
            assert len(seen) == start + frame.seq + 1
            assert frame.captured_at == len(seen) - 1
    return seen


def spool_files(harness):
    return [path for path in harness.spool.folder.rglob("*") if path.name.isdecimal() and path.is_file()]


async def test_a_lossless_camera_spools_through_an_outage_and_a_kill_and_sends_all_in_order(harness, lens):
    await cut_off(harness, lens, "lossless")
    for shown in (200, 400):
        await lens.show(200)
        await eventually(lambda: harness.report.spool.frames == shown)  # noqa: B023
    await harness.kill()
    await harness.start(cut=True)
    await lens.show(20)
    await eventually(lambda: harness.report.spool.frames == 420)
    harness.data.cut = False
    await eventually(lambda: len(harness.frames) == 423)
    assert outcomes(harness) == list(range(423))
    assert [frame.seq for frame in harness.frames] == [*range(403), *range(20)]
    assert [frame.origin.left_over for frame in harness.frames[4:]] == [True] * 399 + [False] * 20
    await harness.stop()
    assert list(harness.spool.folder.iterdir()) == []


@pytest.mark.parametrize("killed", [False, True])
async def test_past_the_bound_frames_keep_their_numbers_and_are_dropped(harness, lens, killed):
    harness.spool = harness.spool._replace(size_bytes=10 * 4096)
    await cut_off(harness, lens, "lossless")
    await lens.show(20)
    # The first three may have been written too, and their room is taken only by the save after their release.
    await eventually(lambda: sorted(int(path.name) for path in spool_files(harness)) == [*range(3, 13)])
    await eventually(lambda: "spool is full" in (harness.report.spool.trouble or ""))
    await lens.show(300)
    assert len(spool_files(harness)) == 10
    if killed:
        await harness.kill()
        await harness.start(ordered=False)
    harness.data.cut = False
    await eventually(lambda: harness.frames[-1].seq == 322)
    in_memory = [None] * 256 if killed else range(67, 323)
    assert outcomes(harness) == [*range(13), *[None] * 54, *in_memory]
    assert harness.frames[-1].origin.reason == (SKIPPED if killed else None)


async def test_a_live_camera_stores_no_picture_and_tells_of_those_that_it_never_sent(harness, lens):
    await cut_off(harness, lens, "live")
    await lens.show(30)
    await eventually(lambda: list(harness.spool.folder.glob("*/state")))
    await harness.kill()
    assert spool_files(harness) == []
    await harness.start(ordered=False)
    await eventually(lambda: harness.frames[-1].seq == 32)
    assert outcomes(harness) == [0, 1, 2, *[None] * 30]


async def test_an_edit_keeps_the_run_and_a_change_of_delivery_loses_no_spooled_frame(harness, lens):
    await cut_off(harness, lens, "lossless")
    await lens.show(5)
    await harness.set(fps=2, max_side=64)
    await eventually(lambda: lens.configs[-1].fps == 2)
    await harness.set(track=True)
    await lens.show(5)
    await harness.set(delivery="live")
    await eventually(lambda: len(lens.configs) == 3)
    harness.data.cut = False
    await eventually(lambda: len(harness.frames) == 13)
    assert outcomes(harness) == list(range(13))
    assert [frame.seq for frame in harness.frames if frame.origin.camera_state] == [0]


async def test_a_spool_is_a_problem_while_it_waits_and_goes_with_its_stream(harness, lens):
    await cut_off(harness, lens, "lossless")
    await lens.show(5)
    await harness.kill()
    await harness.start(ordered=False, cut=True)
    await eventually(
        lambda: any(f"5 earlier frames of {STREAM}" in each for each in harness.ingest.heartbeat().problems)
    )
    await harness.delete()
    harness.data.cut = False
    await eventually(lambda: not list(harness.spool.folder.iterdir()))
    assert len(harness.frames) == 3


async def test_a_disk_that_cannot_be_written_is_told_of_and_stops_no_camera(harness, lens):
    harness.spool.folder.write_text("not a folder")
    await cut_off(harness, lens, "lossless")
    await eventually(lambda: "cannot write" in (harness.report.spool.trouble or ""))
    await lens.show(5)
    harness.data.cut = False
    await eventually(lambda: len(harness.frames) == 8)
    assert outcomes(harness) == list(range(8))


def filled(folder):
    spool = Spool(folder, STATE)
    spool.save(4, 3.0, [BufferedFrame(seq, b"image", seq, Origin()) for seq in range(4)], 2**20)
    return spool


async def test_only_a_spool_that_nobody_holds_is_adopted_and_its_damaged_frames_are_dropped(tmp_path):
    spool = filled(tmp_path)
    assert list(adopt_spools(tmp_path)) == []
    spool.close()
    (tmp_path / "r1" / "1").write_bytes((tmp_path / "r1" / "1").read_bytes().replace(b"\x05image", b"\x05other"))
    (tmp_path / "r1" / "3").write_bytes(b"")
    (send_queue,) = map(SendQueue, adopt_spools(tmp_path))
    sent = []

    async def send_many(frames):
        sent.extend(each for frame in frames for each in (frame.least_seq, frame.origin.status))

    async def report_skipped(captured_at):
        sent.append(SKIPPED)

    while send_queue.unsent:
        await send_queue.send_next(
            SimpleNamespace(sent=0, skip_to=sent.append, send_many=send_many, report_skipped=report_skipped)
        )
    await send_queue.close(0)
    assert sent == [0, None, 2, None, 4, SKIPPED]


def test_a_spool_leaves_room_on_a_disk_that_is_nearly_full(tmp_path, monkeypatch):
    usage = SimpleNamespace(total=10 * 2**30, free=2 * 2**30 + 2 * 4096)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with contextlib.closing(filled(tmp_path)) as spool:
        assert spool.frames == 2
        assert "nearly full" in spool.error


@pytest.mark.parametrize("delivery", ["live", "lossless"])
async def test_what_a_producer_skips_is_dropped_for_subscribers_even_at_its_end(local, cluster, folder, delivery):
    await apply(local, folder, MODELS)
    async with cluster.subscribe("door") as results:
        async with cluster.publish("door", model="colours", delivery=delivery, deadline="30s") as stream:
            stream.skip_to(2)
            assert await stream.send(jpeg()) == 2
            stream.skip_to(6)
        seen = await take(results, 6)
    assert [(each.seq, each.reason) for each in seen] == [(seq, None if seq == 2 else SKIPPED) for seq in range(6)]
    assert {each.status for each in seen if each.reason} == {"dropped"}
