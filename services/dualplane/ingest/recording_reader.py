"""Samples, gates and shrinks a recording from any playhead, just as if it had been read from its start."""

import asyncio
import dataclasses
import os
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from dualplane.media.errors import IncompleteVideo
from dualplane.media.files.reader import SourceFrame, fingerprint, natural_order, source_frames
from dualplane.media.frames.encoded import EncodedFrame
from dualplane.media.frames.encoder import FrameEncoder
from dualplane.media.frames.sampling import IMAGES_FPS, TimestampSampler
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.records.bookmarks import GateState, PicturePosition, Playhead, Sampling
from dualplane.schemas.site.cameras import SourceOptions
from dualplane.schemas.wire.frames import Origin
from dualplane.schemas.wire.results import DROPPED, STILL

_GONE = "the rest of the recording was removed while it was played; put it back under another name"


class SampledFrame(NamedTuple):
    shot: EncodedFrame
    origin: Origin | None
    after: Playhead
    """Where the recording stands once this is sent."""


class RecordingReader:
    """It is one picture ahead, to know which is the last. Its calls block as `frames` does."""

    def __init__(self, frames: Callable[[], Generator[SourceFrame, None, None]], playhead: Playhead) -> None:
        self.abandoned = False
        """Set from another thread, it ends a long search."""
        self._open = frames
        self._frames: Generator[SourceFrame, None, None] | None = None
        self._next: SourceFrame | None = None
        self._place, self._gate, self._fault = playhead.place, playhead.gate, playhead.fault
        self._shaper = FrameEncoder(None, None)

    def read(self, options: SourceOptions, sampling: Sampling) -> SampledFrame:
        if self._shaper.motion != options.motion_options:
            self._shaper = FrameEncoder(None, options.motion_options)
        self._shaper.max_side = options.max_side
        if frame := self._next or self._seek():
            shot = self._shape(frame, self._shaper if options.max_side or options.motion else None)
            origin = Origin(size=shot.size, status=STILL if shot.still else None) if shot.size else None
        elif self._place.offset_s or self._place.file:
            self._fault = self._fault or _GONE
            shot, origin = EncodedFrame(b"", self._place.offset_s), Origin(status=DROPPED, reason=_GONE)
        else:
            raise InvalidInput(self._fault or f"{options.source} has no frame that can be read; check the file")
        self._advance(sampling.fps)
        if finished := self._next is None and not sampling.loop:
            origin = (origin or Origin()).model_copy(update={"last": True})
            # The worker forgets the scene, so if it is told to loop after all, it must begin with a picture.
            self._gate, self._shaper = None, FrameEncoder(None, self._shaper.motion)
        return SampledFrame(
            shot, origin, Playhead(place=self._place, gate=self._gate, finished=finished, fault=self._fault)
        )

    def close(self) -> None:
        if self._frames:
            self._frames.close()

    def _seek(self) -> SourceFrame | None:
        gate, state = self._shaper.gate, self._gate
        if gate and state and gate.reference_s is None and state.reference.lap_s < self._place.lap_s:
            self._read_to(state.reference)  # It may lie further on in the footage than the playhead does.
        if frame := self._read_to(self._place):
            self._place = self._place_of(frame, self._place.offset_s)
        return frame

    def _read_to(self, goal: PicturePosition) -> SourceFrame | None:
        """A video's offsets depend on the timestamps before them, so it is decoded from its start."""
        self.close()
        self._frames, gate = self._open(), self._shaper.gate
        while frame := self._pull():
            if gate and self._gate and gate.reference_s is None and not _is_before(frame, self._gate.reference):
                frame.shot(self._shaper, self._gate.reference.elapsed_s)
                gate.restore(self._gate.times)
            if not _is_before(frame, goal):
                return frame
        return None

    def _shape(self, frame: SourceFrame, shaper: FrameEncoder | None) -> EncodedFrame:
        gate, now_s = self._shaper.gate, self._place.elapsed_s  # The gate's time runs on from lap to lap.
        shot = dataclasses.replace(frame.shot(shaper, now_s), offset_s=self._place.offset_s)
        if gate is None or gate.reference_s is None:
            self._gate = None
        else:
            reference = self._gate.reference if self._gate and gate.reference_s != now_s else self._place
            self._gate = GateState(reference=reference, times=gate.times)
        return shot

    def _advance(self, fps: float | None) -> None:
        """A video is sampled down to `fps`. Images are all read, and `fps` only spaces them."""
        place, sampler, step_s = self._place, TimestampSampler(fps), 1 / (fps or IMAGES_FPS)
        sampler.keeps(place.offset_s)
        while (frame := self._pull()) and not (frame.file or sampler.keeps(frame.offset_s)):
            pass
        self._next = frame
        if frame:
            self._place = self._place_of(frame, place.offset_s + step_s)
        else:
            self._place = PicturePosition(lap_s=place.elapsed_s + step_s)

    def _place_of(self, frame: SourceFrame, image_offset_s: float) -> PicturePosition:
        if frame.file is None:
            return PicturePosition(lap_s=self._place.lap_s, offset_s=frame.offset_s)
        return PicturePosition(lap_s=self._place.lap_s, offset_s=image_offset_s, file=os.fsencode(frame.file))

    def _pull(self) -> SourceFrame | None:
        try:
            return None if self.abandoned or not self._frames else next(self._frames, None)
        except IncompleteVideo as error:
            self._fault = str(error)
            return None


def _is_before(frame: SourceFrame, place: PicturePosition) -> bool:
    if frame.file is None:
        return frame.offset_s < place.offset_s
    return place.file is not None and natural_order(frame.file) < natural_order(os.fsdecode(place.file))


T = TypeVar("T")


class Recording(Protocol):
    """`fingerprint` and `frames` may block, and are used only through `call`."""

    cpu_s: float
    """What the calls have cost."""

    def fingerprint(self) -> str:
        """Differs for another recording at the same path."""

    def frames(self) -> Generator[SourceFrame, None, None]:
        """All of them, from the start."""

    async def call(self, work: Callable[[], T]) -> T: ...

    def close(self, last_work: Callable[[], None]) -> None:
        """`last_work` follows any call that is still under way."""


class FileRecording:
    def __init__(self, source: str) -> None:
        self.cpu_s = 0.0
        self._path = Path(source)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="footage")

    def fingerprint(self) -> str:
        return fingerprint(self._path)

    def frames(self) -> Generator[SourceFrame, None, None]:
        return source_frames(self._path)

    async def call(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._metered, work)

    def close(self, last_work: Callable[[], None]) -> None:
        self._thread.submit(last_work)
        self._thread.shutdown(wait=False)

    def _metered(self, work: Callable[[], T]) -> T:
        before_s = time.thread_time()
        try:
            return work()
        finally:
            self.cpu_s += time.thread_time() - before_s
