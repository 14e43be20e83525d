"""What was sent, against what came back. Pure."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from benchmarks.soaking.site import CAMERA_PREFIX
from dualplane.client import Result
from dualplane.schemas.names import name_of
from dualplane.simulator.cluster.checker import FrameId, History, SeenResult, judge


class Accounts:
    def __init__(self) -> None:
        self.history = History()
        self.counts = Counter[str]()
        self.errors = Counter[str]()
        self.answered: set[FrameId] = set()
        self._outcomes = Counter[str]()
        self._from_cameras = defaultdict[tuple[str, str], set[int]](set)
        self._workers: dict[str, str] = {}
        self._lines_missing = 0

    def note_accepted(self, frame: FrameId, ticket: int, *, lossless: bool) -> None:
        self.history.offered[frame] = ("ok", ticket)
        self.history.accepted.add(frame)
        if lossless:
            self.history.lossless.add(frame.stream)

    def note_result(self, result: Result) -> None:
        frame = FrameId(result.stream, result.run, result.seq)
        if name_of(result.stream).startswith(CAMERA_PREFIX):
            self._from_cameras[result.stream, result.run].add(result.seq)
        else:
            self.history.seen.append(SeenResult(frame, result.status, result.meta.get("ticket")))
            self.answered.add(frame)
        self._outcomes[result.status] += 1
        self.counts["tracked_frames"] += any(each.track_id is not None for each in result.detections)
        self.counts["zone_events"] += sum(event.type != "camera" for event in result.events)
        if result.worker:
            self.counts["moves"] += self._workers.get(result.stream, result.worker) != result.worker
            self._workers[result.stream] = result.worker

    def note_job(self, frames: int, logged_seqs: Sequence[int]) -> None:
        self.counts["job_frames"] += frames
        self._lines_missing += len(set(range(frames)).difference(logged_seqs))

    def figures(self) -> dict[str, object]:
        verdict = judge(self.history)
        # Only the ingest service knows how many frames it sent, so these are counted up to the last that was seen.
        from_cameras = sum(max(seqs) + 1 for seqs in self._from_cameras.values())
        holes = from_cameras - sum(map(len, self._from_cameras.values()))
        return {
            "unaccounted": len(verdict.lost) + holes + self._lines_missing,
            "repeated": len(verdict.repeated),
            "reordered": len(verdict.reordered),
            "wrong": len(verdict.wrong),
            "errors": dict(self.errors),
            "outcomes": dict(self._outcomes),
            "load": dict(
                sorted(
                    {"pushed_frames": len(self.history.accepted), "camera_frames": from_cameras, **self.counts}.items()
                )
            ),
        }
