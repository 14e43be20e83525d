"""A cut-off or damaged video gives what can be read, and then says what is missing. A whole one is never blamed."""

import functools
import io
import re

import av
import pytest

from dualplane.inference.quantize.report import pick_frames
from dualplane.media.errors import IncompleteVideo
from dualplane.media.files.video import read_video
from dualplane.media.probe import probe
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.site.cameras import SourceOptions
from tests.support.samples.videos import FORMATS, FPS, FRAMES, cut, middle_of, spoil, write_video

WITH_LENGTH = ["mp4", "mov", "indexed-fragments", "mkv", "webm", "avi", "flv"]
OTHER_CODECS = [("mp4", "libx265"), ("ts", "libx265"), ("ts", "mpeg2video"), ("avi", "mpeg4"), ("avi", "mjpeg")]
ALL = [(kind, None) for kind in FORMATS] + OTHER_CODECS


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("videos") / "video"
    return functools.cache(lambda kind, codec: write_video(path, kind, codec=codec).read_bytes())


@pytest.fixture
def video(tmp_path, whole):
    def copy(kind, codec=None):
        (tmp_path / "video").write_bytes(whole(kind, codec))
        return tmp_path / "video"

    return copy


def read(path, fps=None):
    """The frames' numbers, and what is said to be wrong."""
    numbers = []
    try:
        for _, offset_s in read_video(path, fps):
            numbers.append(round(offset_s * FPS))
    except IncompleteVideo as error:
        return numbers, str(error).removeprefix(f"{path} ").partition(";")[0]
    return numbers, None


@pytest.mark.parametrize(("kind", "codec"), ALL)
def test_a_whole_video_is_never_called_damaged(tmp_path, video, kind, codec):
    assert read(video(kind, codec)) == (list(range(FRAMES)), None)
    uneven = [*range(12), *range(50, 70, 2), *range(200, 208)]
    numbers, said = read(write_video(tmp_path / "a", kind, codec=codec, stamps=uneven, sound_s=25))
    assert (len(numbers), said) == (len(uneven), None)
    numbers, said = read(write_video(tmp_path / "b", kind, codec=codec, stamps=range(25), from_packet=3))
    assert (len(numbers) >= 12, said) == (True, None)


@pytest.mark.parametrize("zeros", [False, True])
def test_an_asf_file_must_have_all_the_packets_that_it_counts(tmp_path, zeros):
    assert read(write_video(tmp_path / "a", "asf", codec="wmv2", sound_s=25))[1] is None
    path = write_video(tmp_path / "b", "asf", codec="wmv2", stamps=range(200))
    assert read(path) == (list(range(200)), None)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) * 4 // 10].ljust(len(data) if zeros else 0, b"\0"))
    numbers, said = read(path)
    assert 0 < len(numbers) < 100
    assert "cut off at" in said
    assert said.endswith(f"of 20.0 s: about {200 - len(numbers)} of its 200 frames are missing")


@pytest.mark.parametrize(
    ("kind", "codec", "amount"),
    [
        ("ivf", "libvpx", "of its 20 frames are missing"),
        ("mxf", "mpeg2video", "of its (19|20) frames are missing"),
        ("ogg", "libvpx", "does not say how many more"),
        ("mjpeg", "mjpeg", "does not say how many more"),
        ("yuv4mpegpipe", "wrapped_avframe", "does not say how many more"),
    ],
)
def test_a_cut_is_found_in_the_rarer_containers(tmp_path, kind, codec, amount):
    path = write_video(tmp_path / "video", kind, codec=codec, stamps=range(20), fps=25)
    assert read(path)[1] is None
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert re.match(f"is cut off at .*{amount}", read(path)[1])


def test_an_mp4_that_ends_before_its_index_says_so(tmp_path):
    path = write_video(tmp_path / "video", "3gp", stamps=range(10))
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(InvalidInput, match="cut off before its index, so all of its frames are missing"):
        read(path)


@pytest.mark.parametrize("kind", ["mp4", "mkv"])
def test_a_probe_finds_a_cut_past_the_frames_that_it_looks_at(video, kind):
    with pytest.raises(IncompleteVideo, match="of its 60 frames are missing"):
        probe(SourceOptions(source=str(cut(video(kind), 57))))


def test_frames_that_an_edit_list_hides_are_not_missing(tmp_path):
    assert read(write_video(tmp_path / "video", stamps=range(-5, 25))) == (list(range(25)), None)


def test_recordings_may_be_joined(video):
    path = video("ts")
    path.write_bytes(2 * path.read_bytes())
    assert read(path) == (list(range(2 * FRAMES)), None)


@pytest.mark.parametrize("zeros", [False, True], ids=["shortened", "zeros to the end"])
@pytest.mark.parametrize(("kind", "codec"), ALL)
def test_a_cut_off_video_says_where_it_ends(video, kind, codec, zeros):
    numbers, said = read(cut(video(kind, codec), 25, zeros=zeros))
    assert len(numbers) in (25, 26)  # Half a frame may give a picture.
    where = f"is cut off at {(numbers[-1] + 1) / FPS:.1f} s"
    if kind in WITH_LENGTH:
        about = "" if kind in ("mp4", "mov") else "about "
        assert said == f"{where} of 6.0 s: {about}{FRAMES - len(numbers)} of its 60 frames are missing"
    else:
        assert said.startswith(f"{where}: {len(numbers)} frames could be read, and it does not say how many more")


@pytest.mark.parametrize("kind", ["mp4", "mkv", "avi"])
def test_a_cut_between_two_frames_is_found(video, kind):
    data = (path := video(kind)).read_bytes()
    with av.open(io.BytesIO(data)) as container:
        packet = list(container.demux(video=0))[29]
    path.write_bytes(data[: packet.pos + packet.size + (4 if kind == "mkv" else 0)])
    numbers, said = read(path)
    assert numbers == list(range(30))
    assert re.fullmatch(r"is cut off at 3.0 s of 6.0 s: (about )?30 of its 60 frames are missing", said)


@pytest.mark.parametrize("kind", ["mp4", "mkv"])
def test_a_longer_sound_track_adds_no_missing_frames(tmp_path, kind):
    path = write_video(tmp_path / "video", kind, sound_s=20)
    path.write_bytes(path.read_bytes()[:-400])
    assert read(path) == (list(range(FRAMES)), None)
    assert read(cut(path, 25))[1].endswith(" 35 of its 60 frames are missing")


@pytest.mark.parametrize(("kind", "codec"), [each for each in ALL if "fragment" not in each[0]])
def test_the_frames_after_damage_are_read_at_their_own_times(video, kind, codec):
    numbers, said = read(spoil(video(kind, codec), 23, 36))
    assert numbers[:22] == list(range(22))
    if kind != "avi":  # It has no times, only an order.
        assert numbers[-20:] == list(range(40, 60))
    start, missing = re.fullmatch(r"is damaged (?:from|at) (\S+) .*: (?:about )?(\d+) of its 60 .*", said).groups()
    assert 2.2 <= float(start) <= 2.5
    assert 12 <= int(missing) == FRAMES - len(numbers) <= 18


def test_fragments_after_a_broken_one_count_as_missing(video):
    numbers, said = read(spoil(video("fragmented"), 23, 36))
    assert len(numbers) == 24
    assert "at 2.4 s: 24 frames could be read" in said


@pytest.mark.parametrize("kind", ["fragmented", "indexed-fragments"])
@pytest.mark.parametrize(
    ("fragment", "frames", "start"),
    [(3, [*range(30), *range(40, 60)], "is damaged from 3.0 to 4.0 s"), (5, [*range(50)], "is cut off at 5.0 s")],
)
def test_a_fragment_with_a_damaged_index_is_missed(video, kind, fragment, frames, start):
    data = bytearray((path := video(kind)).read_bytes())
    at = [each.start() for each in re.finditer(b"traf", data)][fragment]
    data[at : at + 40] = bytes(40)
    path.write_bytes(data)
    numbers, said = read(path)
    assert (numbers, said[: len(start)]) == (frames, start)


def test_a_fragment_that_ffmpeg_refuses_does_not_cost_those_before_it(video):
    data = bytearray((path := video("fragmented")).read_bytes())
    at = [each.start() for each in re.finditer(b"trun", data)][3] + 16
    data[at : at + 50] = bytes(50)
    path.write_bytes(data)
    numbers, said = read(path)
    assert numbers == list(range(30))
    assert said.startswith("is cut off at 3.0 s: 30 frames could be read")


@pytest.mark.parametrize("kind", ["mp4", "mkv"])
def test_a_damaged_start_leaves_the_other_frames_their_times(video, kind):
    data = bytearray((path := video(kind)).read_bytes())
    with av.open(io.BytesIO(data)) as container:
        packet = next(container.demux(video=0))
    start = data.index(bytes(packet))
    data[start : start + packet.size] = bytes(packet.size)
    path.write_bytes(data)
    said = "is damaged from 0.0 to 1.0 s: 10 of its 60 frames are missing"
    assert read(path) == (list(range(10, FRAMES)), said)


def test_a_frame_that_had_to_be_filled_in_is_damage(video):
    data = bytearray((path := video("mp4", "mpeg4")).read_bytes())
    at = middle_of(data, 28)
    data[at : at + 40] = bytes(40)
    path.write_bytes(data)
    assert read(path) == (list(range(FRAMES)), "is damaged at 3.0 s: parts of 1 of its 60 frames are missing")


def test_sampling_does_not_change_what_is_missing(video):
    path = cut(video("mp4"), 30)
    said = "is cut off at 3.0 s of 6.0 s: 30 of its 60 frames are missing"
    assert read(path, 1) == ([0, 10, 20], said)


def test_calibration_uses_what_a_damaged_video_has(video):
    frames = pick_frames([cut(video("mp4"), 50)], lambda *_: None)
    assert len(frames.calibration + frames.held_out) == 10
    assert ["10 of its 60 frames are missing" in each for each in frames.damage] == [True]
    with pytest.raises(IncompleteVideo, match="50 of its 60 frames are missing"):
        pick_frames([cut(video("mp4"), 10)], lambda *_: None)
