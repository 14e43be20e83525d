"""A recording goes on where it was."""

import contextlib
import itertools

import av
import numpy as np
import pytest

from dualplane.ingest.recording_reader import RecordingReader
from dualplane.media.files.reader import source_frames
from dualplane.media.frames.sizing import FrameSizing
from dualplane.media.images.codec import encode_jpeg
from dualplane.policy.streams.bookmarks import may_send, take_over, while_playing
from dualplane.schemas.records.bookmarks import BookmarkRecord, Playhead, Sampling
from dualplane.schemas.site.cameras import SourceOptions
from dualplane.schemas.site.spec import StreamSpec
from tests.support.fakes.cameras import scene
from tests.support.services.ingest import STREAM, IngestHarness
from tests.support.sites import MODELS, apply, stream_status
from tests.support.waiting import eventually, take

RATE = 100


def write_clip(path, frames, rate=RATE, **options):
    """A square that moves in ten frames of every forty."""
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("libx264", rate=rate, width=96, height=64, options={"bf": "0"})
        for number in range(frames):
            pixels, x = np.full((64, 96, 3), 40, np.uint8), 6 * min(number % 40, 10)
            pixels[20:40, x : x + 20] = 200 + frames % 50
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


@pytest.fixture
async def harness(tmp_path):
    async with contextlib.aclosing(IngestHarness(tmp_path)) as made:
        yield made


def offsets(frames):
    return [frame.meta["offset_s"] for frame in frames]


@pytest.mark.parametrize("kind", ["video", "folder"])
def test_reading_from_any_playhead_gives_what_reading_on_would(tmp_path, kind):
    path = write_clip(tmp_path / "clip.mp4", 60, rate=10) if kind == "video" else tmp_path
    for number in range(14 if kind == "folder" else 0):
        (tmp_path / f"{number}.jpg").write_bytes(encode_jpeg(scene(min(number, 3), (96, 64), moving=True)))
    options, sampling = SourceOptions(motion={"recheck": 2}, max_side=48), Sampling(fps=3, loop=True)

    def read(playhead, count):
        with contextlib.closing(RecordingReader(lambda: source_frames(path), playhead)) as reader:
            return [reader.read(options, sampling, FrameSizing(side_px=48)) for _ in range(count)]

    whole = read(Playhead(), 30)
    assert {sample.encoded.still for sample in whole} == {True, False}
    for done, sample in enumerate(whole[:22], 1):
        assert read(sample.after, 8) == whole[done : done + 8]


@pytest.mark.parametrize("images", [1, 3])
def test_the_motion_gate_is_kept_from_lap_to_lap_and_through_a_resume(tmp_path, images):
    for number in range(images):
        (tmp_path / f"{number}.jpg").write_bytes(encode_jpeg(scene(0, (96, 64))))
    options, sampling = SourceOptions(motion={"recheck": 2}), Sampling(fps=4, loop=True)

    def read(playhead, count):
        with contextlib.closing(RecordingReader(lambda: source_frames(tmp_path), playhead)) as reader:
            return [reader.read(options, sampling, FrameSizing()) for _ in range(count)]

    whole = read(Playhead(), 24)
    assert [seq for seq, sample in enumerate(whole) if not sample.encoded.still] == [0, 1, 2, 3, 11, 19]
    for done, sample in enumerate(whole[:-1], 1):
        assert read(sample.after, 24 - done) == whole[done:]


def test_a_mask_holds_through_a_resume_and_an_edit_of_it_takes_effect_at_once(tmp_path):
    for number in range(10):
        (tmp_path / f"{number}.jpg").write_bytes(encode_jpeg(scene(number, (96, 64))))
    points = [[0.1, 0.1], [0.9, 0.1], [0.9, 0.7], [0.1, 0.7]]
    masked, people = (
        StreamSpec(model="m", motion=True, masks={"band": {"points": points, "labels": labels}})
        for labels in ([], ["person"])
    )

    def read(playhead, specs):
        with contextlib.closing(RecordingReader(lambda: source_frames(tmp_path), playhead)) as reader:
            return [reader.read(spec, Sampling(fps=4, loop=False), FrameSizing()) for spec in specs]

    specs = [masked] * 8 + [people] * 2
    whole = read(Playhead(), specs)
    assert [seq for seq, sample in enumerate(whole) if sample.encoded.still] == [4, 5, 6, 7]
    assert read(whole[4].after, specs[5:]) == whole[5:]


async def test_a_lossless_recording_is_the_same_through_a_stop_an_edit_and_kills(harness, tmp_path):
    await harness.set(source=write_clip(tmp_path / "clip.mp4", 120), delivery="lossless", fps=RATE)
    for disturb in (harness.stop, harness.kill, lambda: harness.set(track=True, max_side=96), harness.kill):
        await harness.start()
        await harness.more(15)
        await disturb()
    await harness.start()
    await harness.finished()
    frames = harness.frames
    assert [(frame.run, frame.seq) for frame in frames] == [(frames[0].run, seq) for seq in range(120)]
    assert offsets(frames) == [seq / RATE for seq in range(120)]
    assert [frame.captured_at - frames[0].captured_at for frame in frames] == pytest.approx(offsets(frames), abs=1e-5)
    assert [frame.seq for frame in frames if frame.origin and frame.origin.last] == [119]

    sent = len(harness.received)
    await harness.kill()  # Before any scheduler has noted the end.
    await harness.start()
    await harness.finished()
    assert len(harness.received) == sent


async def test_edits_of_the_rate_the_delivery_and_the_loop_keep_the_run_and_the_place(harness, tmp_path):
    await harness.set(source=write_clip(tmp_path / "clip.mp4", 150), fps=RATE, loop=False)
    await harness.start()
    for edit in ({"fps": 25}, {"delivery": "lossless"}, {"fps": None}):
        await harness.more(6)
        await harness.set(**edit)
    await harness.finished()
    steps = [round(RATE * (after - before)) for before, after in itertools.pairwise(offsets(harness.frames))]
    assert (min(steps), max(steps), steps[0], steps[-1], sum(steps)) == (1, 4, 1, 1, 149)
    assert len(harness.received) <= len(harness.frames) + 1

    await harness.set(loop=True, fps=RATE)
    await harness.more(2)
    assert offsets(harness.frames)[len(steps) :][:3] == [1.49, 0, 0.01]
    assert [(frame.run, frame.seq) for frame in harness.frames] == [
        (harness.frames[0].run, n) for n in range(len(harness.frames))
    ]


async def test_a_rate_that_is_edited_while_ingest_is_dead_gives_no_seq_another_picture(harness, tmp_path):
    await harness.set(source=write_clip(tmp_path / "clip.mp4", 800), delivery="lossless")
    await harness.start()
    await harness.more(5)
    harness.control.cut = True
    await harness.more(max(280 - len(harness.frames), 1))  # Past what the bookmark had allowed for.
    await harness.kill()
    await harness.set(fps=25)
    await harness.start()
    await eventually(lambda: np.diff(offsets(harness.frames)).max() > 0.035)
    assert len(harness.received) > len(harness.frames) + 100
    assert min(np.diff(offsets(harness.frames))) > 0


def test_a_successor_expects_every_frame_that_its_predecessor_may_send():
    for fps, later_s in itertools.product((None, 0.1, 5, 1000), (0, 0.5, 7, 599)):
        spec = StreamSpec(model="m", source="a.mp4", delivery="lossless", fps=fps)
        saved = while_playing(take_over(None, STREAM, spec, "f", "one", 0.0), 0.0)
        horizon = take_over(saved, STREAM, spec, "f", "two", later_s).horizon
        assert may_send(saved, int(later_s * (fps or 1)), later_s)
        assert not may_send(saved, horizon, later_s)


async def test_another_file_at_the_same_path_is_a_new_run(harness, tmp_path):
    await harness.set(source=write_clip(tmp_path / "clip.mp4", 100), delivery="lossless", fps=RATE)
    await harness.start()
    await harness.more(3)
    await harness.stop()
    before = len(harness.frames)
    write_clip(tmp_path / "clip.mp4", 10)
    await harness.start()
    await harness.finished()
    assert [frame.seq for frame in harness.frames if frame.run != harness.frames[0].run] == list(range(10))
    assert len(harness.frames) == before + 10


async def test_a_folder_that_is_away_for_a_while_goes_on_with_the_images_it_has_then(harness, tmp_path):
    (stills := tmp_path / "stills").mkdir()
    for number in range(1, 30):
        (stills / f"{number}.jpg").write_bytes(b"%d" % number)
    await harness.set(source=stills, delivery="lossless", fps=50)
    await harness.start()
    await harness.more(3)
    await harness.stop()
    stills.rename(away := tmp_path / "away")
    await harness.start()
    await eventually(lambda: harness.report.state == "failed")
    (away / "1.jpg").rename(away / "30.jpg")
    away.rename(stills)
    await harness.finished()
    assert [(frame.seq, frame.meta["file"]) for frame in harness.frames] == [(n, f"{n + 1}.jpg") for n in range(30)]


async def test_a_lost_store_gets_the_bookmark_back(harness, tmp_path):
    await harness.set(source=write_clip(tmp_path / "clip.mp4", 40), fps=RATE)
    await harness.start()
    await harness.more(3)
    harness.nats.lose_store()
    await eventually(lambda: f"{BookmarkRecord.kind}/{STREAM}" in harness.nats.entries)
    await harness.more(3)
    assert len({frame.run for frame in harness.frames}) == 1


async def test_a_cut_off_recording_ends_once_and_says_why_and_plays_again_when_made_again(local, cluster, folder):
    data = write_clip(folder / "clip.mp4", 80, movflags="faststart").read_bytes()
    (folder / "clip.mp4").write_bytes(data[: len(data) * 9 // 10])
    site = f"{MODELS}streams:\n  door: {{model: squares, source: clip.mp4, delivery: lossless}}\n"

    async def finished():
        return (status := await stream_status(cluster, "default/door")).state == "finished" and status

    async with cluster.subscribe("door") as results:
        await apply(local, folder, site)
        status = await eventually(finished)
        assert "cut off" in status.reason
        count = status.outcomes["ok"]
        first = await take(results, count)
        await cluster.delete_stream("door", force=True)
        await apply(local, folder, site)
        second = await take(results, count)
    assert 0 < count < 80
    assert [each.seq for each in first + second] == 2 * list(range(count))
    assert first[0].run != second[0].run
