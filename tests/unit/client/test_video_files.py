"""Which files a video job gets, and under which names."""

import os
from pathlib import Path

import pytest

from dualplane.client import InvalidInput, TooLarge, video_files
from dualplane.client.video_files import find_videos, local_zone


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"video")
    return [folder / name for name in names]


def names(*paths):
    return [video.name for video in find_videos(paths)[0]]


def test_a_folder_gives_each_of_its_videos_once_and_counts_the_rest(tmp_path):
    make(tmp_path, "b/10.MP4", "b/9.mp4", "a/9.mp4", "a/._9.mp4", "@eaDir/9.mp4", "a/9.jpg", "a/8.jpg", "index")
    make(tmp_path, os.fsdecode(b"caf\xe9.ts"))
    (tmp_path / "b/again").symlink_to(tmp_path)
    videos, left_out = find_videos([tmp_path, tmp_path / "b/9.mp4"])
    assert [video.name for video in videos] == ["a/9.mp4", "b/9.mp4", "b/10.MP4", "caf\\xe9.ts"]
    assert left_out == {".jpg": 2, "without a suffix": 1}


def test_files_keep_the_order_given_unless_they_are_numbered_and_keep_a_date_above_them(tmp_path):
    assert names(*make(tmp_path, "z.bin", "a.mp4")) == ["z.bin", "a.mp4"]
    assert names(*make(tmp_path, "s10.mp4", "s2.mp4")) == ["s2.mp4", "s10.mp4"]
    assert names(*make(tmp_path, "2024-05-01/10/05.mp4")) == ["2024-05-01/10/05.mp4"]
    assert names(*make(tmp_path, "2024/05/01/100500.mp4")) == ["2024/05/01/100500.mp4"]


@pytest.mark.parametrize("limit", ["MAX_JOB_FILES", "MAX_VIDEO_BYTES", "MAX_TENANT_VIDEO_BYTES"])
def test_limits_are_checked_before_any_upload(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(video_files, limit, 1)
    with pytest.raises(TooLarge, match="may have"):
        find_videos(make(tmp_path, "a.mp4", "b.mp4"))


def test_a_wrong_path_or_a_folder_without_videos_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match="there are no videos in"):
        find_videos([tmp_path])
    with pytest.raises(InvalidInput, match=r"cannot read .*typo"):
        find_videos([*make(tmp_path, "a.mp4"), tmp_path / "typo.mp4"])
    with pytest.raises(InvalidInput, match=r"^a job reads files, not URLs; [^@]*$"):
        find_videos([Path("rtsp://admin:secret@camera.example/sub")])


def test_the_local_time_zone_is_known_by_name(monkeypatch):
    monkeypatch.setenv("TZ", ":Asia/Kolkata")
    assert local_zone() == "Asia/Kolkata"
