"""When each of a job's files was recorded, and which are one recording."""

from datetime import UTC, datetime
from itertools import groupby

import pytest

from dualplane.policy.videos.file_names import read_name
from dualplane.policy.videos.notes import plan_notes
from dualplane.policy.videos.segments import Upload, expected_frames, plan_segments
from dualplane.schemas.control.jobs import VideoFacts
from dualplane.schemas.local_times import time_zone

TEN = datetime(2024, 5, 1, 10, tzinfo=UTC).timestamp()
NOW = TEN + 400 * 86_400


def video(name, duration_s=60.0, **facts):
    return Upload("0" * 32, name, VideoFacts(**{"size": (64, 48), "rate": 10, "duration_s": duration_s} | facts))


def plan(*uploads, start=None, zone="UTC"):
    uploads = [video(each) if isinstance(each, str) else each for each in uploads]
    return plan_segments(uploads, start, time_zone(zone), NOW)


def recordings(segments):
    return [[each.name for each in files] for _, files in groupby(segments, lambda each: each.recording)]


def starts(segments):
    return [each.starts_at and round(each.starts_at - TEN, 3) for each in segments]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("RecM01_20240501_100000_100059_6732808_2B5A3C1.mp4", "RecM01_20240501_100100_100159_6732808_1FF0.mp4"),
        ("2024-05-01/001/dav/10/10.00.00-10.01.00[R][0@0][0].dav", "2024-05-01/001/dav/10/10.01.00-10.02.00[M].dav"),
        ("NVR_ch1_20240501100000_20240501100100.dav", "NVR_ch1_20240501100100_20240501100200.dav"),
        ("2024050110/00M00S_1714557600.mp4", "2024050110/01M00S_1714557660.mp4"),
        ("20240501/10/00.mp4", "20240501/10/01.mp4"),
        ("2024-05-01/10/door/00.00.mp4", "2024-05-01/10/door/01.00.mp4"),
        ("2024/05/01/door_100000.mkv", "2024/05/01/door_100100.mkv"),
        ("Till 2024-05-01 at 10.00.00 AM.mov", "Till 2024-05-01 at 10.01.00 AM.mov"),
        ("2024-05-01T12:00:00+02:00.ts", "20240501T050100-0500.ts"),
        ("door_2024-05-01_10-00.mp4", "door_2024-05-01_10-01.mp4"),
        ("17-20240501100000.mkv", "18-20240501100100.mkv"),
        ("door_20240501_100000_001.mp4", "door_20240501_100000_002.mp4"),
    ],
)
def test_recorders_names_give_the_order_the_time_and_one_recording(first, second):
    segments = plan(second, first)
    assert (recordings(segments), starts(segments)) == ([[first, second]], [0, 60])


@pytest.mark.parametrize(
    "name",
    ["20240501_0001.mp4", "export_20240601_120000/1.mp4", "00010000123000000.mp4", "05-01-2024 10.00.00.mp4"],
)
def test_other_digits_are_no_time(name):
    assert read_name(name).time is None


def test_a_time_that_cannot_be_right_is_not_used():
    unset, future = video("20000101_000130.mp4", created_at=0), video("a.mp4", created_at=NOW + 1e6)
    counted = [video(f"20240501/00000{n}.mp4") for n in (1, 2, 3)]
    exported = [video(f"part{n}.mp4", created_at=TEN + n) for n in (1, 2, 3)]
    segments = plan(unset, future, *counted, *exported)
    assert {each.starts_at for each in segments} == {None}
    assert len(recordings(segments)) == 8


def test_a_name_is_local_time_and_wins_over_the_header_which_tells_the_repeated_hour():
    assert starts(plan(video("20240501_120000.mp4", created_at=TEN + 7200), zone="Europe/Berlin")) == [0]
    for hour in (0, 1):
        at = datetime(2024, 10, 27, hour, 30, tzinfo=UTC).timestamp()
        assert plan(video("20241027_023000.mp4", created_at=at), zone="Europe/Berlin")[0].starts_at == at


def test_a_recording_goes_on_into_the_next_days_folder():
    assert len(recordings(plan("2024-05-01/23/23-59-00.mp4", "2024-05-02/00/00-00-00.mp4"))) == 1


@pytest.mark.parametrize(
    "later",
    [
        video("cam1_20240501_100200.mp4"),
        video("cam2_20240501_100100.mp4"),
        video("yard/cam1_20240501_100100.mp4"),
        video("cam1_20240501_100100.mp4", size=(32, 24)),
        video("cam1_20240501_100000.mkv"),
    ],
)
def test_a_gap_another_camera_or_a_copy_is_another_recording(later):
    assert len(recordings(plan("cam1_20240501_100000.mp4", later))) == 2


def test_two_cameras_in_one_folder_stay_apart_and_the_user_is_told():
    files = [video(f"{where}-{n}.mp4", created_at=TEN + 60 * n) for where, n in zip("abba", (0, 0, 1, 1), strict=True)]
    segments = plan(*files)
    assert recordings(segments) == [["a-0.mp4", "a-1.mp4"], ["b-0.mp4", "b-1.mp4"]]
    assert "cover the same time" in plan_notes(segments, "UTC", has_start=False, left_out={})[-1]


def test_rounded_names_make_no_jump_and_what_two_files_both_hold_is_run_once():
    segments = plan(video("20240501_100000.mp4", 60.4), video("20240501_100100.mp4", 64.6), "20240501_100200.mp4")
    assert (starts(segments), [each.repeats_s for each in segments]) == ([0, 60.4, 120], [0, 0, 5])
    assert (expected_frames(segments, None), expected_frames(segments, 2)) == (1800, 360)


def test_files_without_a_time_are_joined_only_by_their_timestamps_or_by_a_start():
    files = [video("s0.ts"), video("s1.ts", first_timestamp_s=60), video("s2.ts")]
    assert recordings(plan(*files)) == [["s0.ts", "s1.ts"], ["s2.ts"]]
    segments = plan(*files, start=TEN)
    assert (len(recordings(segments)), starts(segments)) == (1, [0, 60, 120])


def test_a_start_moves_times_that_are_known_and_allows_for_a_file_that_cannot_be_read():
    assert starts(plan("20230101_000000.mp4", "20230101_010000.mp4", "other.mp4", start=TEN)) == [0, 3600, None]
    segments = plan("s0.ts", Upload(None, "s1.ts", None, "it is empty"), "s2.ts", start=TEN)
    assert (starts(segments), [each.time_from for each in segments]) == ([0, 120, None], ["start", "estimate", None])
