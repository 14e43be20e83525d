"""Publishes a video, an image or a folder into its stream, and keeps a bookmark to resume from."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from dualplane.ingest.publisher import CoreMeter, SourcePublisher
from dualplane.ingest.recording_reader import Recording, RecordingReader
from dualplane.media.files.reader import PlaybackClock
from dualplane.policy.streams import bookmarks
from dualplane.runtime.control.plane import Conflict, ControlPlane
from dualplane.runtime.control.store import Store
from dualplane.runtime.delivery.producer import Producer
from dualplane.runtime.service.timing import backoff, cancel_all, now_s, wall_s
from dualplane.schemas.control.heartbeat import StreamReport
from dualplane.schemas.control.messages import StreamAssignment
from dualplane.schemas.errors import DualplaneError, Refused, Unavailable
from dualplane.schemas.records.bookmarks import BookmarkRecord
from dualplane.schemas.records.cluster import StreamRecord

_SAVE_WAIT_S = 0.1
_HELD_PAUSE_S = 0.02
_LAST_SAVE_S = 3.0


class BookmarkTakenOver(DualplaneError):
    """The bookmark was deleted, or another service has played on from it."""


class BookmarkWriter:
    """Keeps one recording's bookmark in the store, for as long as nobody else has written it."""

    def __init__(self, store: Store, claimed: BookmarkRecord) -> None:
        self._store = store
        self._saved = self._tried = claimed
        self._saving: asyncio.Task[None] | None = None

    async def wait_until_may_send(self, bookmark: BookmarkRecord) -> None:
        """Returns when the bookmark's next frame may be sent. A store that does not answer costs it a moment."""
        while True:
            if self._saving is None and bookmarks.is_due(self._tried, bookmark.position, wall_s()):
                self._tried = bookmarks.while_playing(bookmark, wall_s())
                self._saving = asyncio.create_task(self._write(self._tried))
                await asyncio.wait([self._saving], timeout=_SAVE_WAIT_S)
            if self._saving and self._saving.done():
                saving, self._saving = self._saving, None
                with contextlib.suppress(Unavailable):
                    saving.result()
            if bookmarks.may_send(self._saved, bookmark.position.next_seq, wall_s()):
                return
            await asyncio.sleep(_HELD_PAUSE_S)

    async def save(self, bookmark: BookmarkRecord) -> None:
        if saving := self._saving:
            self._saving = None
            await cancel_all([saving])
        self._tried = bookmark
        await self._write(bookmark)

    async def save_with_retries(self, bookmark: BookmarkRecord) -> None:
        """For a bookmark that nothing may follow until it is known to be stored."""
        for pause_s in backoff():
            with contextlib.suppress(Unavailable):
                await self.save(bookmark)
                return
            await asyncio.sleep(pause_s)

    async def _write(self, bookmark: BookmarkRecord) -> None:
        try:
            await self._put(bookmark)
        except Conflict:  # It may be with a write of our own, whose reply was lost.
            await self._store.refresh()
            try:
                await self._put(bookmark)
            except Conflict as error:
                raise Unavailable(str(error)) from None
        self._saved = bookmark

    async def _put(self, bookmark: BookmarkRecord) -> None:
        records = self._store.records
        stored = records.of(BookmarkRecord).get(bookmark.name)
        if records.was_deleted(BookmarkRecord, bookmark.name) or (stored and stored.writer != bookmark.writer):
            raise BookmarkTakenOver(f"the bookmark of {bookmark.name} was changed by someone else")
        await self._store.put(bookmark)


@dataclass(repr=False)
class RecordingPublisher(SourcePublisher):
    """Publishes a recording from its bookmark, at the recording's own pace if it has a rate."""

    _control: ControlPlane
    _store: Store
    _recordings: Callable[[str], Recording]
    _service: str
    _recording: Recording | None = None
    _meter: CoreMeter = field(default_factory=CoreMeter)
    _bookmark: BookmarkRecord | None = None
    """As of the last frame that the broker confirmed."""

    def reconfigure(self, assignment: StreamAssignment) -> bool:
        """One that has finished may have been told to loop."""
        return self._state != "finished" and super().reconfigure(assignment)

    def report(self) -> StreamReport:
        # A recording that is not paced takes what is free, and so reserves nothing.
        paced = self._state == "running" and self.assignment.spec.declared_fps is not None
        cpu_s = self._recording.cpu_s if self._recording else 0.0
        cores = None if self._state == "finished" else self._meter.cores(cpu_s, now_s(), reading=paced)
        reason = self._reason or (self._bookmark.playhead.fault if self._bookmark else None)
        return super().report().model_copy(update={"decode_cores": cores, "reason": reason})

    async def _publish(self, producer: Producer) -> None:
        await producer.take_lease()  # First: whoever had it has saved its bookmark by now.
        while True:
            with contextlib.suppress(BookmarkTakenOver):
                return await self._play_from_bookmark(producer)

    async def _play_from_bookmark(self, producer: Producer) -> None:
        if (stored := await self._stored()) and bookmarks.is_finished(stored, self.assignment.spec):
            self._bookmark = stored
            return
        recording = self._recording = self._recordings(self.assignment.spec.source or "")
        self._meter, reader = CoreMeter(), None
        try:
            fingerprint = await recording.call(recording.fingerprint)
            writer = f"{self._service}@{wall_s()}"
            stored = await self._stored()
            bookmark = bookmarks.take_over(stored, self.stream, self.assignment.spec, fingerprint, writer, wall_s())
            await self._store.put(claimed := bookmarks.while_playing(bookmark, wall_s()))
            reader = RecordingReader(recording.frames, bookmark.playhead)
            await self._send_all(producer, bookmark, BookmarkWriter(self._store, claimed), recording, reader)
        finally:
            if reader:
                reader.abandoned = True
            recording.close(reader.close if reader else lambda: None)

    async def _stored(self) -> BookmarkRecord | None:
        await self._store.refresh()
        records, stream = self._store.records, self.stream
        record = records.of(StreamRecord).get(stream)
        if records.was_deleted(StreamRecord, stream) or (record and record.spec.source != self.assignment.spec.source):
            raise Refused(f"the ingest service has not been told that {stream} has changed; check the scheduler")
        return records.of(BookmarkRecord).get(stream)

    async def _send_all(
        self,
        producer: Producer,
        bookmark: BookmarkRecord,
        writer: BookmarkWriter,
        recording: Recording,
        reader: RecordingReader,
    ) -> None:
        self._bookmark, clock = bookmark, None
        producer.resume(bookmark.position)
        try:
            while not bookmarks.is_finished(bookmark, self.assignment.spec):
                self._bookmark = bookmark = await self._with_new_sampling(bookmark, writer)
                await writer.wait_until_may_send(bookmark)
                read = functools.partial(reader.read, self.assignment.spec, bookmark.sampling, self._sizing)
                sample = await recording.call(read)
                if not producer.sent:  # Only now, so that a source that cannot be read opens no run.
                    await self._announce(producer.run)
                elif producer.sent == bookmark.horizon:
                    producer.begin_leg()  # The last writer may have changed brokers, and died before it saved that.
                self._state, self._reason = "running", None
                elapsed_s, started_at = bookmark.playhead.place.elapsed_s, bookmark.started_at
                if fps := bookmark.sampling.fps:
                    clock = clock or PlaybackClock(now_s() - elapsed_s)
                    due_s = clock.due_s(elapsed_s, fps, now_s())
                    await asyncio.sleep(due_s - now_s())
                    # A lossless one keeps the file's time, whatever stalls.
                    if self.assignment.spec.delivery == "live":
                        started_at = wall_s() + due_s - now_s() - elapsed_s
                encoded = sample.encoded
                await self._send(producer, encoded.image, sample.origin, encoded.meta, started_at + elapsed_s)
                update = {"position": producer.position, "playhead": sample.after, "started_at": started_at}
                self._bookmark = bookmark = bookmark.model_copy(update=update)
            await writer.save_with_retries(bookmarks.at_rest(bookmark, producer.sent, wall_s()))
        except (DualplaneError, asyncio.CancelledError):
            with contextlib.suppress(DualplaneError, TimeoutError):
                async with asyncio.timeout(_LAST_SAVE_S):
                    await writer.save(bookmarks.at_rest(bookmark, producer.sent, wall_s()))
            raise

    async def _with_new_sampling(self, bookmark: BookmarkRecord, writer: BookmarkWriter) -> BookmarkRecord:
        wanted = bookmarks.sampling_of(self.assignment.spec)
        is_free = bookmark.position.next_seq >= bookmark.horizon and self._control.connected
        if wanted == bookmark.sampling or not is_free:
            return bookmark
        bookmark = bookmark.model_copy(update={"sampling": wanted})
        await writer.save_with_retries(bookmarks.while_playing(bookmark, wall_s()))
        return bookmark
