"""Reads videos' headers in a process of its own, so that a file that crashes or stalls FFmpeg harms nothing else."""

import asyncio
import contextlib
import io
import json
import os
import resource
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from pathlib import Path

from dualplane.media.environment import ONE_THREAD
from dualplane.schemas.control.jobs import VideoFacts
from dualplane.schemas.errors import InvalidInput, Unavailable
from dualplane.schemas.limits import MIB

_COMMAND = sys.executable, "-P", "-m", __name__
_LEAST_S = 30
_SLOWEST_BYTES_PER_S = 20 * MIB
"""A file that states no length is read to its end."""
_MEMORY_BYTES = 2048 * MIB
_FIX = "check that it plays, or save it as MP4"


class HeaderReader:
    """Reads one file at a time. Its process starts with the first, and again after one that ends it."""

    def __init__(self) -> None:
        self._child: Process | None = None

    async def describe(self, path: Path) -> VideoFacts:
        """Raises `InvalidInput` with why the file cannot be read."""
        limit_s = _LEAST_S + (await asyncio.to_thread(path.stat)).st_size // _SLOWEST_BYTES_PER_S
        child = self._child = self._child or await _start()
        assert child.stdin is not None
        assert child.stdout is not None
        try:
            async with asyncio.timeout(limit_s):
                child.stdin.write(json.dumps([str(path), limit_s]).encode() + b"\n")
                answer = json.loads(await child.stdout.readuntil())
        except (TimeoutError, EOFError) as error:
            await self.aclose()
            cause = f"takes over {limit_s} s to open" if isinstance(error, TimeoutError) else "crashes the video reader"
            raise InvalidInput(f"the file {cause}; {_FIX}") from None
        if isinstance(answer, str):
            raise InvalidInput(answer)
        return VideoFacts.model_validate(answer)

    async def aclose(self) -> None:
        if child := self._child:
            self._child = None
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            await child.communicate()


async def _start() -> Process:
    try:
        return await asyncio.create_subprocess_exec(
            *_COMMAND, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=os.environ | ONE_THREAD
        )
    except OSError as error:
        raise Unavailable(f"no video reader could start ({error.strerror}); check the gateway's memory") from None


class _NamelessFile(io.FileIO):
    """So that no error shows a path of the gateway's."""

    def __str__(self) -> str:
        return "the file"


def _main() -> None:
    from dualplane.media.files.video import describe_video

    with contextlib.suppress(ValueError):  # The operator's own limit is lower.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    for path, limit_s in map(json.loads, sys.stdin):
        signal.alarm(2 * limit_s)  # Ends it if it is stuck after the gateway was killed.
        try:
            with _NamelessFile(path) as file:
                answer = describe_video(file).model_dump_json()
        except InvalidInput as error:
            answer = json.dumps(str(error))
        signal.alarm(0)
        print(answer, flush=True)


if __name__ == "__main__":
    _main()
