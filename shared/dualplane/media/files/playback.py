"""Plays a file as a camera would deliver it: read off the event loop, at its own pace."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dualplane.media.files.reader import read_frames
from dualplane.media.frames.encoded import EncodedFrame
from dualplane.media.frames.sampling import IMAGES_FPS
from dualplane.schemas.errors import DualplaneError, InvalidInput

_MAX_LAG_S = 1.0
_MAX_GAP_S = 2.0


class PlaybackClock:
    """Tells when each frame of a file is due. Pure."""

    def __init__(self, started_s: float) -> None:
        self._started_s = started_s

    def due_s(self, elapsed_s: float, fps: float | None, now_s: float) -> float:
        # After a stall, carry on from here: a camera would not send a burst to catch up.
        self._started_s = max(self._started_s, now_s - elapsed_s - _MAX_LAG_S)
        # Nor is a jump in the timestamps waited out.
        self._started_s = min(self._started_s, now_s - elapsed_s + 1 / (fps or IMAGES_FPS) + _MAX_GAP_S)
        return self._started_s + elapsed_s


async def play(path: Path, fps: float | None, *, paced: bool) -> AsyncGenerator[EncodedFrame, None]:
    loop = asyncio.get_running_loop()
    reader = ThreadPoolExecutor(1, thread_name_prefix="playback")
    frames = read_frames(path, fps)
    started_s = loop.time()
    failure: Exception | None = None
    clock = PlaybackClock(started_s)
    try:
        if not (ahead := await loop.run_in_executor(reader, next, frames, None)):
            raise InvalidInput(f"{path} has no frame that can be read; check the file")
        while frame := ahead:
            try:  # One ahead, to know which is the last.
                ahead = await loop.run_in_executor(reader, next, frames, None)
            except DualplaneError as error:
                ahead, failure = None, error
            due_s = started_s + frame.offset_s
            if paced:
                due_s = clock.due_s(frame.offset_s, fps, loop.time())
                await asyncio.sleep(due_s - loop.time())
            # By the file's own pace, however fast it is read: zones and lines count time by this.
            yield dataclasses.replace(frame, captured_at=time.time() + due_s - loop.time(), last=ahead is None)
        if failure:
            raise failure
    finally:
        reader.submit(frames.close)  # In the same thread, after any read that is still under way.
        reader.shutdown(wait=False)
