"""Gives each object of a stream an id that lasts from frame to frame, after ByteTrack (Zhang et al., 2022)."""

from collections.abc import Sequence

import numpy as np

from dualplane.schemas.wire import checkpoint
from dualplane.schemas.wire.checkpoint import IDS_PER_FRAME, MAX_TRACKED_SEQ, MAX_TRACKS, Track, TrackerState
from dualplane.schemas.wire.results import Detection
from dualplane.vision.detections import DetectionArrays
from dualplane.vision.tracking import kalman
from dualplane.vision.tracking.association import FrameDetections, Integers, PredictedTracks, associate
from dualplane.vision.tracking.kalman import Doubles

WEAK_SCORE = 0.1
"""Detections from here up to the threshold can continue a track, but start none and are not reported."""
MAX_UNSEEN_FRAMES = 30

_MAX_COORDINATE = 1e6
_WEAK_VARIANCE_FACTOR = 4.0
_SETTLED_HITS = 3
_ESTIMATE = ("position", "velocity", "position_variance", "covariance", "velocity_variance")


class Tracker:
    """Follows one stream. Its answers depend only on its state and the arguments of its calls."""

    def __init__(self, state: TrackerState | None = None) -> None:
        state = state or TrackerState()
        self._seq = state.seq
        self._last_ids = list(state.ids)
        self._labels = [track.label for track in state.tracks]
        self._ids = np.array([track.id for track in state.tracks], np.int64)
        self._seen_seqs = np.array([track.seen_seq for track in state.tracks], np.int64)
        self._hits = np.array([track.hits for track in state.tracks], np.int64)
        rows = [[getattr(track, field) for field in _ESTIMATE] for track in state.tracks]
        self._estimates = np.array(rows, np.float64).reshape(-1, 5, 4).swapaxes(0, 1).copy()

    def state(self) -> TrackerState:
        columns = self._ids.tolist(), self._labels, self._seen_seqs.tolist(), self._hits.tolist()
        rows = zip(*columns, self._estimates.swapaxes(0, 1).tolist(), strict=True)
        tracks = tuple(
            Track(id=track_id, label=label, seen_seq=seq, hits=hits, **dict(zip(_ESTIMATE, estimate, strict=True)))
            for track_id, label, seq, hits, estimate in rows
        )
        return TrackerState(seq=self._seq, ids=tuple(self._last_ids), tracks=tracks)

    @property
    def has_tracks(self) -> bool:
        return bool(self._labels)

    def shorten_gap(self, until: int, most_frames: int) -> None:
        """Nobody looked at the frames before `until`, so they count as `most_frames` at most."""
        if self._seq is not None and self._seq + most_frames < until <= MAX_TRACKED_SEQ:
            self._seen_seqs = self._seen_seqs + (until - most_frames - self._seq)

    def hold_still(self, until: int) -> None:
        """Expects each object, in the frame `until`, where it was last seen."""
        self.shorten_gap(until, most_frames=1)
        self._estimates = kalman.stop(self._estimates)

    def update(self, seq: int, detections: Sequence[Detection], threshold: float) -> list[Detection]:
        """Returns the detections that reach `threshold`, in their order, with ids.

        A track's id is `IDS_PER_FRAME` times the `seq` of its first frame, plus its index in that frame's answer.
        `seq` may skip. The last frame, given again, gets the same ids; an earlier one starts the tracker afresh.
        """
        found = DetectionArrays.of(detections)
        strong = found.reaching(threshold)
        if not 0 <= seq <= MAX_TRACKED_SEQ:
            return found.build(strong)
        numbered = strong[:IDS_PER_FRAME]
        if seq != self._seq or len(numbered) != len(self._last_ids):
            weak = [n for n, score in enumerate(found.scores) if WEAK_SCORE <= score < threshold]
            self._forget_before(seq)
            self._last_ids = self._follow(seq, found, numbered, weak[:MAX_TRACKS])
            self._seq = seq
        return found.build(strong, self._last_ids)

    def see_again(self, seq: int) -> None:
        """If `seq` is the next frame: it shows the last one's objects, at rest, and `update` has nothing to match."""
        if self._seq is None or seq != self._seq + 1 or seq > MAX_TRACKED_SEQ:
            return
        if self._labels:
            seen = self._seen_seqs == self._seq
            self._seen_seqs, self._hits = self._seen_seqs + seen, self._hits + seen
            self._estimates[1, seen] = self._estimates[3, seen] = 0.0
            self._forget_before(seq)
        self._seq = seq

    def _forget_before(self, seq: int) -> None:
        went_back = self._seq is not None and seq <= self._seq
        oldest = MAX_TRACKED_SEQ + 1 if went_back else seq - MAX_UNSEEN_FRAMES
        if min(self._seen_seqs.tolist(), default=oldest) < oldest:
            self._keep(np.flatnonzero(self._seen_seqs >= oldest))

    def _follow(self, seq: int, detections: DetectionArrays, strong: list[int], weak: list[int]) -> list[int]:
        if not (strong or (weak and self._labels)):
            return []
        labels = [detections.labels[n][: checkpoint.MAX_LABEL_LENGTH] for n in strong + weak]
        found = FrameDetections(_centred(detections.boxes.take(strong + weak, 0)), labels, len(strong))
        matches = self._continue_tracks(seq, found) if self._labels else {}
        known = self._ids.tolist()
        ids = [known[matches[n]] if n in matches else seq * IDS_PER_FRAME + n for n in range(len(strong))]
        if new := [n for n in range(len(strong)) if n not in matches]:
            self._start_tracks(seq, [ids[n] for n in new], [found.labels[n] for n in new], found.boxes[new])
        return ids

    def _continue_tracks(self, seq: int, found: FrameDetections) -> dict[int, int]:
        frames_unseen = (seq - self._seen_seqs).astype(np.float64)
        predicted = kalman.predict(self._estimates, frames_unseen)
        matches = associate(PredictedTracks(predicted, self._labels, frames_unseen, self._hits), found)
        if not matches:
            return matches
        detections, tracks = np.array([list(matches), list(matches.values())], np.int64)
        boxes = found.boxes.take(detections, 0)
        noise = kalman.detector_variance(boxes)
        noise[detections >= found.strong] *= _WEAK_VARIANCE_FACTOR
        self._estimates[:, tracks] = kalman.correct(predicted.take(tracks, 1), boxes, noise, frames_unseen[tracks])
        self._seen_seqs[tracks] = seq
        self._hits[tracks] += 1
        for detection, track in matches.items():
            if detection < found.strong:
                self._labels[track] = found.labels[detection]
        return matches

    def _start_tracks(self, seq: int, ids: list[int], labels: list[str], boxes: Doubles) -> None:
        new_estimates = kalman.start(boxes, peers=self._estimates[:, self._hits >= _SETTLED_HITS])
        self._labels += labels
        self._ids = np.concatenate([self._ids, ids])
        self._seen_seqs = np.concatenate([self._seen_seqs, [seq] * len(ids)])
        self._hits = np.concatenate([self._hits, [1] * len(ids)])
        self._estimates = np.concatenate([self._estimates, new_estimates], axis=1)
        if len(self._labels) > MAX_TRACKS:
            self._keep(np.sort(np.argsort(-self._seen_seqs, kind="stable")[:MAX_TRACKS]))

    def _keep(self, tracks: Integers) -> None:
        self._labels = [self._labels[track] for track in tracks.tolist()]
        self._ids, self._seen_seqs, self._hits = self._ids[tracks], self._seen_seqs[tracks], self._hits[tracks]
        self._estimates = self._estimates.take(tracks, 1)


def _centred(corners: Doubles) -> Doubles:
    """Centres and sizes, bounded and at least a pixel wide and high, so that no variance is zero or infinite."""
    corners = np.minimum(np.maximum(corners, -_MAX_COORDINATE), _MAX_COORDINATE)
    first, second = corners[:, :2], corners[:, 2:]
    return np.concatenate([(first + second) / 2, np.maximum(np.abs(second - first), 1)], axis=1)
