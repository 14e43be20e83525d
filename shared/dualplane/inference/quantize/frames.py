"""Picks the frames to calibrate on, and others to judge the result by."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from dualplane.inference.files.hub import Progress
from dualplane.media.errors import BadFrame, IncompleteVideo
from dualplane.media.files.footage import count_shots, read_footage
from dualplane.media.images.codec import decode_picture
from dualplane.schemas.errors import InvalidInput

_MIN_FRAMES, _MAX_FRAMES = 8, 128
_VIDEO_FPS = 2.0
_ONE_HELD_OUT_IN = 4


class Frames(NamedTuple):
    calibration: list[bytes]
    held_out: list[bytes]
    unreadable: int
    damage: list[str]
    """What is wrong with each video that could be read only in part."""


def pick_frames(paths: Sequence[Path], progress: Progress) -> Frames:
    damage: list[str] = []
    picked = list(dict.fromkeys(spread(_read(paths, progress, damage), _MAX_FRAMES)))  # A copy would not be held out.
    frames = list(filter(_is_readable, picked))
    if len(frames) < _MIN_FRAMES:
        if damage:
            raise IncompleteVideo(damage[0])
        raise InvalidInput(
            f"calibrating needs {_MIN_FRAMES} different, readable frames, and these give {len(frames)}; "
            "give about 100 images from your cameras, or a minute of video"
        )
    held_out = frames[1::_ONE_HELD_OUT_IN]
    del frames[1::_ONE_HELD_OUT_IN]
    return Frames(frames, held_out, len(picked) - len(frames) - len(held_out), damage)


def spread(frames: Iterable[bytes], most: int) -> list[bytes]:
    """Evenly spaced, without knowing beforehand how many there are. Over half of `most`, if there are so many."""
    kept: list[bytes] = []
    step = 1
    for number, frame in enumerate(frames):
        if number % step == 0:
            kept.append(frame)
        if len(kept) > most:
            kept, step = kept[::2], 2 * step
    return kept


def _read(paths: Sequence[Path], progress: Progress, damage: list[str]) -> Iterator[bytes]:
    done, total = 0, sum(count_shots(path, _VIDEO_FPS) or 0 for path in paths)
    for path in paths:
        try:
            with closing(read_footage(path, _VIDEO_FPS)) as shots:
                for shot in shots:
                    progress("reading frames", done := done + 1, max(done, total))
                    yield shot.image
        except IncompleteVideo as error:
            damage.append(str(error))


def _is_readable(frame: bytes) -> bool:
    try:
        decode_picture(frame, min)
    except BadFrame:
        return False
    return True
