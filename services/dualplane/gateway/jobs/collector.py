"""Writes one video job's results to its file, each frame once and in order."""

import asyncio
import contextlib
import fcntl
import os
from typing import BinaryIO

from dualplane.gateway.jobs.files import JobFiles
from dualplane.runtime.brokers import DataPlanes
from dualplane.runtime.subscriber import Subscriber
from dualplane.runtime.timing import backoff
from dualplane.schemas.api import Feed
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.job_records import JobProgress, JobRecord
from dualplane.schemas.names import job_stream
from dualplane.schemas.queues import Queue, durable_queue
from dualplane.schemas.results import Result
from dualplane.schemas.video_jobs import Mark


class Collector:
    """The file alone says how far the job has come, so any crash is mended by counting its lines."""

    def __init__(self, job: JobRecord, files: JobFiles, data: DataPlanes) -> None:
        self.progress = JobProgress(name=job.name)
        self.run_with_gap: str | None = None
        """Results were lost, as in a power cut, and the video must be played again from the first of those."""
        self._stream = job_stream(job.tenant, job.name)
        self._files = files
        self._data = data

    async def run(self) -> None:
        for pause_s in backoff(0.2, most_s=5.0):
            try:
                with await asyncio.to_thread(self._files.open_results, self.progress.name) as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Gateways may share a folder.
                    await self._collect(file)
                    return
            except DualplaneError as error:
                self._note(reason=str(error))
            except OSError as error:
                self._note(reason=f"the gateway cannot write its results ({error.strerror}); check its disk")
            await asyncio.sleep(pause_s)

    async def _collect(self, file: BinaryIO) -> None:
        async def relocate(queue: Queue) -> Queue:
            return queue  # The gateway's upkeep declares it again.

        lines, whole_bytes = await asyncio.to_thread(self._files.count_results, self.progress.name)
        file.truncate(whole_bytes)
        feed = Feed(queue=durable_queue(self._stream, self._stream))
        async with contextlib.AsyncExitStack() as stack:
            await (results := Subscriber(self._stream, [feed], self._data, relocate)).open()
            stack.push_async_callback(results.close)
            self._note(frames_done=lines, reason=None)
            async for result in results:
                if (mark := Mark.of(result)) and self._take(result, mark, file):
                    await asyncio.to_thread(os.fsync, file.fileno())
                    self._note(ending="failed" if mark.failure else "succeeded", reason=mark.failure)
                    return

    def _take(self, result: Result, mark: Mark, file: BinaryIO) -> bool:
        """Whether that was the end."""
        done = self.progress.frames_done
        if mark.frame > done:
            self.run_with_gap = result.run
        elif mark.is_end:
            return True
        elif mark.frame == done:
            line = result.model_copy(update={"seq": done, "meta": {"offset_s": mark.offset_s}})
            file.write(line.model_dump_json(exclude={"stream", "run", "captured_at"}).encode() + b"\n")
            file.flush()  # Before the next result is asked for, which acknowledges this one.
            self._note(frames_done=done + 1, frames_expected=mark.expected)
        return False

    def _note(self, **fields: object) -> None:
        self.progress = self.progress.model_copy(update=fields)
