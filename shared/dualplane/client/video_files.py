"""Finds the videos among the files and folders that a user names. These calls block."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dualplane.policy.videos.file_names import above_the_date, name_order
from dualplane.schemas.errors import InvalidInput, TooLarge
from dualplane.schemas.limits import (
    MAX_FILE_NAME_CHARACTERS,
    MAX_JOB_FILES,
    MAX_TENANT_VIDEO_BYTES,
    MAX_VIDEO_BYTES,
    MIB,
)
from dualplane.schemas.local_times import time_zone

_VIDEO_SUFFIX = re.compile(
    r"\.(mp4|m4v|mov|3g[p2]|f4v|mkv|webm|avi|ts|m2ts|mts|mpe?g|m2v|vob|ps|flv|asf|wmv|ogv|mxf|nut|dv|dav|ivf|y4m"
    r"|h?26[45]|hevc|obu|mjpe?g)",
    re.IGNORECASE,
)
_NOT_THE_USERS = (".", "@eaDir", "#recycle", "$RECYCLE.BIN", "System Volume Information", "lost+found")
"""Where systems keep thumbnails and deleted files."""
_KINDS_COUNTED = 100
_URL = re.compile(r"(https?|rt[sm]ps?):/", re.IGNORECASE)


class LocalVideo(NamedTuple):
    """A file to upload."""

    path: Path
    name: str
    size_bytes: int
    """0 if it cannot be read."""


def find_videos(paths: Sequence[Path]) -> tuple[list[LocalVideo], dict[str, int]]:
    """The videos in order, and how many other files of each suffix the folders have. Checks the limits of a job."""
    if any(_URL.match(str(path)) for path in paths):  # Not repeated, since it may hold a password.
        raise InvalidInput("a job reads files, not URLs; download the video, or make a stream with that source")
    paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 - A link keeps its own name.
    if len({re.sub(r"\d+", "", str(path)) for path in paths}) == 1:  # A shell puts part-10 before part-2.
        paths.sort(key=lambda path: name_order(path.as_posix()))
    found, left_out, seen = list[Path](), Counter[str](), set[str]()
    for path in paths:
        for file in _files_in(path, seen):
            if file != path and not _VIDEO_SUFFIX.fullmatch(file.suffix):
                left_out[_printable(file.suffix.lower())[:20] or "without a suffix"] += 1
            elif len(found) == MAX_JOB_FILES:
                raise TooLarge(f"a job may have {MAX_JOB_FILES:,} files; submit them in parts, such as day by day")
            else:
                found.append(file)
    if not found:
        where = f"there are no videos in {paths[0]}" if paths else "no video was given"
        raise InvalidInput(f"{where}; give files, or a folder with files such as .mp4, .mkv, .avi, .ts or .dav")
    videos = [LocalVideo(path, name, _size_of(path)) for path, name in zip(found, _names(found, paths), strict=True)]
    _check_sizes(videos)
    return videos, dict(left_out.most_common(_KINDS_COUNTED))


def local_zone() -> str:
    """This computer's time zone, by name if it has one, since only a name tells when summer time began."""
    name = (os.environ.get("TZ") or "/etc/localtime").lstrip(":")
    name = os.path.realpath(name).rpartition("zoneinfo/")[2] if name.startswith("/") else name
    try:
        time_zone(name)
    except ValueError:
        return time.strftime("%z")
    return name


def _files_in(path: Path, seen: set[str], *, is_named: bool = True) -> Iterator[Path]:
    """Each file and folder once, however many links or arguments lead to it."""
    if (real := os.path.realpath(path)) in seen:
        return
    try:
        if is_named:
            path.stat()
        children = sorted(path.iterdir(), key=lambda each: name_order(each.name)) if os.path.isdir(path) else None  # noqa: PTH112
    except OSError as error:
        raise InvalidInput(f"cannot read {path} ({error.strerror}); check the path and its permissions") from None
    if children is None and not is_named and not _VIDEO_SUFFIX.fullmatch(path.suffix):
        yield path  # It may yet be named by itself.
        return
    seen.add(real)
    if children is None:
        yield path
    for child in children or ():
        if not child.name.startswith(_NOT_THE_USERS):
            yield from _files_in(child, seen, is_named=False)


def _names(files: list[Path], given: Sequence[Path]) -> Iterator[str]:
    """From the folder that has them all, or from further up if the date is there."""
    root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in given]))
    root = Path(above_the_date(root.as_posix()))
    for file in files:
        if len(name := _printable(file.relative_to(root).as_posix())) > MAX_FILE_NAME_CHARACTERS:
            raise TooLarge(f"{file} has over {MAX_FILE_NAME_CHARACTERS} characters below {root}; shorten its name")
        yield name


def _printable(name: str) -> str:
    """The same in any locale. Bytes that are not UTF-8 become escapes, so two names stay two."""
    text = os.fsencode(name).decode(errors="backslashreplace")
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _size_of(path: Path) -> int:
    try:
        return path.stat().st_size if path.is_file() and os.access(path, os.R_OK) else 0
    except OSError:
        return 0


def _check_sizes(videos: list[LocalVideo]) -> None:
    largest, gib = max(videos, key=lambda video: video.size_bytes), 1024 * MIB
    if not largest.size_bytes:
        raise InvalidInput(f"{largest.path} is empty, or is not a plain file that can be read; give a video file")
    if largest.size_bytes > MAX_VIDEO_BYTES:
        raise TooLarge(f"a video may have {MAX_VIDEO_BYTES // gib} GiB at most, and {largest.path} has more; split it")
    if (total := sum(video.size_bytes for video in videos)) > MAX_TENANT_VIDEO_BYTES:
        raise TooLarge(
            f"a tenant's videos may have {MAX_TENANT_VIDEO_BYTES // gib} GiB together, and these have "
            f"{total / gib:.1f}; submit them in parts, such as day by day"
        )
