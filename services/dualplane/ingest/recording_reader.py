"""Samples, gates and shrinks a recording from any playhead, just as if it had been read from its start."""

import asyncio
import dataclasses
import os
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from dualplane.media.errors import IncompleteVideo
from dualplane.media.files.reader import SourceFrame, fingerprint, natural_order, source_frames
from dualplane.media.frames.encoded import EncodedFrame
from dualplane.media.frames.encoder import FrameEncoder
from dualplane.media.frames.sampling import IMAGES_FPS, TimestampSampler
from dualplane.media.frames.sizing import FrameSizing
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.records.bookmarks import GateState, PicturePosition, Playhead, Sampling
from dualplane.schemas.site.cameras import SourceOptions
from dualplane.schemas.wire.frames import Origin
from dualplane.schemas.wire.results import DROPPED, STILL

_GONE = "the rest of the recording was removed while it was played; put it back under another name"
T = TypeVar("T")


class SampledFrame(NamedTuple):
    """The next frame of a recording, ready to send."""

    encoded: EncodedFrame
    origin: Origin | None
    after: Playhead
    """Where the recording stands once this is sent."""


class RecordingReader:
    """Reads sampled frames from a playhead on, one ahead to know which is the last. It blocks as `frames` does."""

    def __init__(self, frames: Callable[[], Generator[SourceFrame, None, None]], playhead: Playhead) -> None:
        self.abandoned = False
        """Set from another thread, it ends a long search."""
        self._open = frames
        self._frames: Generator[SourceFrame, None, None] | None = None
        self._next: SourceFrame | None = None
        self._place, self._gate, self._fault = playhead.place, playhead.gate, playhead.fault
        self._background = playhead.background
        self._encoder = FrameEncoder(FrameSizing(), None)

    def read(self, options: SourceOptions, sampling: Sampling, sizing: FrameSizing) -> SampledFrame:
        if (self._encoder.motion, self._encoder.masks) != (options.motion_options, options.motion_masks):
            self._encoder = FrameEncoder(sizing, options.motion_options, options.motion_masks)
        self._encoder.sizing = sizing
        if frame := self._next or self._seek(sampling.fps):
            # The worker shrinks an image for less.
            as_it_is = frame.file and not (options.max_side or options.motion or sizing.has_still_background)
            encoded = self._encode(frame, None if as_it_is else self._encoder)
            origin = Origin(size=encoded.size, status=STILL if encoded.still else None) if encoded.size else None
        elif self._place.offset_s or self._place.file:
            self._fault = self._fault or _GONE
            encoded, origin = EncodedFrame(b"", self._place.offset_s), Origin(status=DROPPED, reason=_GONE)
        else:
            raise InvalidInput(self._fault or f"{options.source} has no frame that can be read; check the file")
        self._advance(sampling.fps)
        if finished := self._next is None and not sampling.loop:
            origin = (origin or Origin()).model_copy(update={"last": True})
            # The worker forgets the scene, so if it is told to loop after all, it must begin with a picture.
            self._gate, self._encoder = None, FrameEncoder(sizing, self._encoder.motion, self._encoder.masks)
        if self._next is None or not sizing.has_still_background:  # So no lap builds on the one before.
            self._background = self._encoder.background.renewed_s = None
        after = Playhead(
            place=self._place, gate=self._gate, background=self._background, finished=finished, fault=self._fault
        )
        return SampledFrame(encoded, origin, after)

    def close(self) -> None:
        if self._frames:
            self._frames.close()

    def _seek(self, fps: float | None) -> SourceFrame | None:
        gate, state = self._encoder.gate, self._gate
        if gate and state and gate.reference_s is None and state.reference.lap_s < self._place.lap_s:
            self._read_to(state.reference)  # It may lie further on in the recording than the playhead does.
        if frame := self._read_to(self._place, self._background_replay(fps)):
            self._place = self._place_of(frame, self._place.offset_s)
        return frame

    def _background_replay(self, fps: float | None) -> Callable[[SourceFrame], None]:
        """Takes the frames before the playhead, and makes the still background of them again."""
        since, sampler = self._background, TimestampSampler(fps)
        encoder = FrameEncoder(self._encoder.sizing, self._encoder.motion, self._encoder.masks)
        encoder.gate, self._encoder.background = None, encoder.background

        def replay(frame: SourceFrame) -> None:
            if since and not _is_before(frame, since) and (frame.file or sampler.keeps(frame.offset_s)):
                frame.encode(encoder, since.elapsed_s)

        return replay

    def _read_to(
        self, goal: PicturePosition, on_passed: Callable[[SourceFrame], None] | None = None
    ) -> SourceFrame | None:
        """A video's offsets depend on the timestamps before them, so it is decoded from its start."""
        self.close()
        self._frames, gate = self._open(), self._encoder.gate
        while frame := self._pull():
            if gate and self._gate and gate.reference_s is None and not _is_before(frame, self._gate.reference):
                gate_only = FrameEncoder(FrameSizing(side_px=0), None)
                gate_only.gate = gate
                frame.encode(gate_only, self._gate.reference.elapsed_s)
                gate.times = self._gate.times
            if not _is_before(frame, goal):
                return frame
            if on_passed:
                on_passed(frame)
        return None

    def _encode(self, frame: SourceFrame, encoder: FrameEncoder | None) -> EncodedFrame:
        gate, now_s = self._encoder.gate, self._place.elapsed_s  # The gate's time runs on from lap to lap.
        encoded = dataclasses.replace(frame.encode(encoder, now_s), offset_s=self._place.offset_s)
        if self._encoder.background.renewed_s == now_s:
            self._background = self._place
        if gate is None or gate.reference_s is None:
            self._gate = None
        else:
            reference = self._gate.reference if self._gate and gate.reference_s != now_s else self._place
            self._gate = GateState(reference=reference, times=gate.times)
        return encoded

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


class Recording:
    """A recording on disk, read in a thread of its own. Use `fingerprint` and `frames` through `call`."""

    def __init__(self, source: str) -> None:
        self.cpu_s = 0.0
        """What the calls have cost."""
        self._path = Path(source)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="recording")

    def fingerprint(self) -> str:
        return fingerprint(self._path)

    def frames(self) -> Generator[SourceFrame, None, None]:
        return source_frames(self._path)

    async def call(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._metered, work)

    def close(self, last_work: Callable[[], None]) -> None:
        self._thread.submit(last_work)  # It follows any call that is still under way.
        self._thread.shutdown(wait=False)

    def _metered(self, work: Callable[[], T]) -> T:
        before_s = time.thread_time()
        try:
            return work()
        finally:
            self.cpu_s += time.thread_time() - before_s
