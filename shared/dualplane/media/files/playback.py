"""Footage as a camera would deliver it: read off the event loop, at its own pace."""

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
    """When each frame is due. Pure."""

    def __init__(self, started_s: float) -> None:
        self._started_s = started_s

    def due_s(self, elapsed_s: float, fps: float | None, now_s: float) -> float:
        # After a stall, carry on from here: a camera would not send a burst to catch up.
        self._started_s = max(self._started_s, now_s - elapsed_s - _MAX_LAG_S)
        # Nor is a jump in the timestamps waited out.
        self._started_s = min(self._started_s, now_s - elapsed_s + 1 / (fps or IMAGES_FPS) + _MAX_GAP_S)
        return self._started_s + elapsed_s


async def play(path: Path, fps: float | None, *, paced: bool) -> AsyncGenerator[EncodedFrame, None]:
    clock = asyncio.get_running_loop()
    reader = ThreadPoolExecutor(1, thread_name_prefix="footage")
    shots = read_frames(path, fps)
    started_s = clock.time()
    failure: Exception | None = None
    pace = PlaybackClock(started_s)
    try:
        if not (ahead := await clock.run_in_executor(reader, next, shots, None)):
            raise InvalidInput(f"{path} has no frame that can be read; check the file")
        while shot := ahead:
            try:  # One ahead, to know which is the last.
                ahead = await clock.run_in_executor(reader, next, shots, None)
            except DualplaneError as error:
                ahead, failure = None, error
            due_s = started_s + shot.offset_s
            if paced:
                due_s = pace.due_s(shot.offset_s, fps, clock.time())
                await asyncio.sleep(due_s - clock.time())
            # By the footage's own pace, however fast it is read: zones and lines count time by this.
            yield dataclasses.replace(shot, captured_at=time.time() + due_s - clock.time(), last=ahead is None)
        if failure:
            raise failure
    finally:
        reader.submit(shots.close)  # In the same thread, after any read that is still under way.
        reader.shutdown(wait=False)
