"""Plays a video job into its stream, from the first frame that has no result yet."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from dualplane.ingest.job_video import FileServer, read_job_video
from dualplane.ingest.player import Player
from dualplane.policy.streams.bookmarks import run_id
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.delivery.producer import Producer
from dualplane.schemas.control.messages import StreamAssignment
from dualplane.schemas.wire.frames import Origin, SendPosition


class JobPlayer(Player):
    def __init__(self, assignment: StreamAssignment, planes: DataPlanes, server: FileServer, job: str) -> None:
        super().__init__(assignment, planes)
        self._server = server
        self._job = job

    async def _play(self, producer: Producer) -> None:
        await producer.take_lease()
        self._state, self._reason = "running", None
        reader, frames = ThreadPoolExecutor(1, thread_name_prefix="job"), read_job_video(self._server, self._job)
        try:
            while frame := await asyncio.get_running_loop().run_in_executor(reader, next, frames, None):
                image, mark, captured_at = frame
                if not producer.run:
                    self._resume(producer, mark.frame)
                origin = Origin(status="still", last=True) if mark.is_end else None
                await self._send(producer, image, origin, mark.model_dump(exclude_defaults=True), captured_at)
        finally:
            reader.submit(frames.close)  # In the same thread, after any read that is still under way.
            reader.shutdown(wait=False)

    def _resume(self, producer: Producer, frame: int) -> None:
        """A frame that is sent again is a repeat. A new source is a new run, since it asks for lost results again."""
        producer.resume(SendPosition(run=run_id(self.assignment.stream, self.assignment.spec.source), next_seq=frame))
        producer.begin_leg()
