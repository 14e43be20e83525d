"""Footage as a camera would deliver it: read off the event loop, at its own pace, and perhaps for ever."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from dualplane.schemas.errors import InvalidInput
from dualplane.vision.footage import IMAGES_FPS, Shot, read_footage

if TYPE_CHECKING:
    from dualplane.vision.cameras.shaping import Shaper

_MAX_LAG_S = 1.0
_MAX_GAP_S = 2.0


async def play(
    path: Path, fps: float | None, *, paced: bool, loop: bool = False, shaper: "Shaper | None" = None
) -> AsyncGenerator[Shot, None]:
    clock = asyncio.get_running_loop()
    reader = ThreadPoolExecutor(1, thread_name_prefix="footage")
    shots = read_footage(path, fps, shaper)
    started_s, last = clock.time(), None
    try:
        while True:
            shot = await clock.run_in_executor(reader, _next_with_cost, shots)
            if shot is not None:
                if paced:
                    # After a stall, carry on from here: a camera would not send a burst to catch up.
                    started_s = max(started_s, clock.time() - shot.offset_s - _MAX_LAG_S)
                    # Nor is a jump in the timestamps waited out.
                    started_s = min(started_s, clock.time() - shot.offset_s + 1 / (fps or IMAGES_FPS) + _MAX_GAP_S)
                    await asyncio.sleep(started_s + shot.offset_s - clock.time())
                last = shot
                # By the footage's own pace, however fast it is read: zones and lines count time by this.
                yield dataclasses.replace(shot, captured_at=time.time() + started_s + shot.offset_s - clock.time())
            elif last is None:
                raise InvalidInput(f"{path} has no frame that can be read; check the file")
            elif loop:
                started_s += last.offset_s + 1 / (fps or IMAGES_FPS)
                shots, last = read_footage(path, fps, shaper), None
            else:
                return
    finally:
        reader.submit(shots.close)  # In the same thread, after any read that is still under way.
        reader.shutdown(wait=False)


def _next_with_cost(shots: Iterator[Shot]) -> Shot | None:
    before_s = time.thread_time()
    shot = next(shots, None)
    return shot and dataclasses.replace(shot, cpu_s=time.thread_time() - before_s)
