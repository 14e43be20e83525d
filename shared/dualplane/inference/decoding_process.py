"""Decodes slow images in a process of its own, which can be paused, and held to a time and to an amount of memory.

A thread allows none of that, and some of Pillow's readers hold the GIL for seconds.
"""

import asyncio
import contextlib
import math
import os
import pickle
import resource
import signal
import sys
import time
from asyncio.subprocess import DEVNULL, PIPE, Process
from typing import BinaryIO, NamedTuple, cast

from dualplane.inference.sessions.memory import release_unused_memory
from dualplane.media.environment import ONE_THREAD
from dualplane.media.errors import BadFrame
from dualplane.media.images.codec import Box, DecodedImage, PixelBudget, Size, decode_scaled, thumbnail_of
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.limits import MAX_FRAME_PIXELS, MIB
from dualplane.vision.preprocessing import Preprocessor, ResizedImage

HUGE_ABOVE_PIXELS = 16_000_000
_MEMORY_BYTES, _HUGE_MEMORY_BYTES = 512 * MIB, 1280 * MIB
_MOST_CPU_S = 20.0
_START_TIMEOUT_S = 60.0
_RELEASE_AFTER_S = 0.2  # After a quicker image, the next one had better find the memory at hand.
_REDUCED_PX = 640
_LENGTH_BYTES = 8


class DecodeRequest(NamedTuple):
    """An image, and what to make of it."""

    image: bytes
    preprocessor: Preprocessor | None
    """None asks only for the preview."""
    boxes: tuple[Box, ...] | None = None
    """Asks for these crops of the pixels that were kept, in place of an image."""
    keep: bool = False
    """Decodes at full size, and keeps the pixels until the next image or `forget`."""
    preview_px: int | None = None
    may_be_huge: bool = False
    """Otherwise an image of over `HUGE_ABOVE_PIXELS` is answered with `SlowImage`."""
    most_cpu_s: float = _MOST_CPU_S


class DecodeReply(NamedTuple):
    """The model's inputs, or why there are none."""

    inputs: list[ResizedImage | None]
    """One for the frame, or one for each box. None for a box that misses the frame."""
    cpu_s: float
    error: DualplaneError | None = None
    preview: bytes | None = None
    reduced: DecodedImage | None = None
    """A small copy of the pixels that were kept."""


class DecodingProcess:
    """Works on one request at a time, and only while `work` is awaited. It starts with the first request."""

    def __init__(self) -> None:
        self.is_ready = False
        self._may_pause = False
        self._child: Process | None = None
        self._exchange: asyncio.Task[DecodeReply] | None = None

    @property
    def is_alive(self) -> bool:
        return self._child is not None and self._child.returncode is None

    @property
    def is_busy(self) -> bool:
        return self._exchange is not None

    async def work(self, request: DecodeRequest, seconds: float) -> DecodeReply | None:
        """None if it needs more time. Then call it again, with the same request."""
        self._exchange = exchange = self._exchange or asyncio.create_task(self._ask(request))
        self._signal(signal.SIGCONT)
        await asyncio.wait([exchange], timeout=seconds)
        if exchange.cancelled():
            return None
        if exchange.done():
            self._exchange = None
            return exchange.result()
        if self._may_pause:
            self._signal(signal.SIGSTOP)
        return None

    def forget(self) -> None:
        """Frees the pixels that it has kept. Only between requests."""
        if self._child and self._child.stdin and self.is_alive and not self._child.stdin.is_closing():
            self._child.stdin.write(pickle.dumps(None))

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        if self._exchange:
            self._exchange.cancel()

    def _signal(self, number: int) -> None:
        if self._child and self.is_alive:
            with contextlib.suppress(ProcessLookupError):
                self._child.send_signal(number)

    async def _ask(self, request: DecodeRequest) -> DecodeReply:
        command = sys.executable, "-P", "-m", "dualplane.inference.decoding_main"
        try:
            child = self._child = self._child or await asyncio.create_subprocess_exec(
                *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=os.environ | ONE_THREAD
            )
        except OSError as error:
            reason = f"no decoder could start ({error.strerror}); check the worker's memory"
            return DecodeReply([], 0, Unavailable(reason))
        assert child.stdin is not None
        assert child.stdout is not None
        try:
            if not self.is_ready:
                async with asyncio.timeout(_START_TIMEOUT_S):
                    await child.stdout.readexactly(1)
                self._may_pause = True
                await child.stdout.readexactly(1)
                self.is_ready = True
            child.stdin.write(pickle.dumps(request))
            length = int.from_bytes(await child.stdout.readexactly(_LENGTH_BYTES))
            return cast(DecodeReply, pickle.loads(await child.stdout.readexactly(length)))
        except TimeoutError:
            self._signal(signal.SIGKILL)
            return _explain_end(await child.wait(), request)
        except (asyncio.IncompleteReadError, OSError, RuntimeError):  # The last is uvloop's, for a closed pipe.
            return _explain_end(await child.wait(), request)


def _explain_end(status: int, request: DecodeRequest) -> DecodeReply:
    if status == -signal.SIGPROF:
        slow = BadFrame(f"decoding an image may take {request.most_cpu_s:g} s at most; send it as a baseline JPEG")
        return DecodeReply([], request.most_cpu_s, slow)
    reason = f"its decoder ended with status {status}; check the image and the free memory"
    return DecodeReply([], 0, Unavailable(reason))


def _answer(request: DecodeRequest, kept: list[DecodedImage]) -> DecodeReply:
    preprocessor, preview_px = request.preprocessor, request.preview_px
    if preprocessor and request.boxes is not None:
        return DecodeReply([crop and preprocessor.fit_image(crop) for crop in map(kept[0].crop, request.boxes)], 0)

    def max_shrink(frame: Size) -> float:
        for_preview = max(frame) / (preview_px or 1)
        return 1 if request.keep else min(preprocessor.max_shrink(frame) if preprocessor else math.inf, for_preview)

    kept.clear()
    most_pixels = MAX_FRAME_PIXELS if request.may_be_huge else HUGE_ABOVE_PIXELS
    try:
        decoded = decode_scaled(request.image, max_shrink, PixelBudget(most_pixels, most_pixels))
    except BadFrame as error:
        return DecodeReply([], 0, error.with_traceback(None))
    if request.keep:
        kept.append(decoded)
    preview = thumbnail_of(decoded.pixels, preview_px) if preview_px else None
    reduced = decoded.reduced(_REDUCED_PX) if request.keep else None
    return DecodeReply([preprocessor.fit_image(decoded)] if preprocessor else [], 0, None, preview, reduced)


def serve(replies: BinaryIO) -> None:
    """The child's side."""
    replies.write(b"\0")
    replies.flush()
    kept: list[DecodedImage] = []
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        if (request := pickle.load(sys.stdin.buffer)) is None:
            kept.clear()
            continue
        started_s = time.process_time()
        most_bytes = _HUGE_MEMORY_BYTES if request.may_be_huge else _MEMORY_BYTES
        with contextlib.suppress(ValueError):  # The operator's own limit is lower.
            resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, resource.getrlimit(resource.RLIMIT_DATA)[1]))
        signal.setitimer(signal.ITIMER_PROF, request.most_cpu_s)  # Its signal ends the process.
        reply = _answer(request, kept)._replace(cpu_s=time.process_time() - started_s)
        signal.setitimer(signal.ITIMER_PROF, 0)
        if reply.cpu_s > _RELEASE_AFTER_S:
            release_unused_memory()
        packed = pickle.dumps(reply)
        replies.write(len(packed).to_bytes(_LENGTH_BYTES) + packed)
        replies.flush()
