"""Follows the objects of one stream, after ByteTrack (Zhang et al., 2022)."""

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dualplane.schemas.wire.checkpoint import IDS_PER_FRAME, MAX_TRACKED_SEQ, MAX_TRACKS, Box, Track, TrackerState
from dualplane.schemas.wire.results import Detection
from dualplane.vision.detections import DetectionArrays
from dualplane.vision.tracking import kalman
from dualplane.vision.tracking.association import PredictedTracks, associate
from dualplane.vision.tracking.boxes import Doubles, at_border, corners_of
from dualplane.vision.tracking.candidates import Candidate, Candidates, candidates_of
from dualplane.vision.tracking.history import SLOW_CAMERA_S, TrackHistory
from dualplane.vision.tracking.sightings import Sighting, disappearance_of, exit_of, sighting_of

_WEAK_VARIANCE_FACTOR = 12.0
_MOST_COVERED_WEAK = 0.4
"""A weak candidate that is covered by more starts no track."""
_SETTLED_HITS = 3
_ESTIMATE = ("position", "velocity", "position_variance", "covariance", "velocity_variance")
_HISTORY = tuple(each.name for each in dataclasses.fields(TrackHistory))


class Selection(NamedTuple):
    """Which objects a stream wants. An object's label is its track's."""

    threshold: float
    by_label: Mapping[str, float]
    """Thresholds that take its place."""
    hides: Callable[[str, Sequence[float]], bool] | None = None
    """Given a label and a detection's corners."""


class TrackedFrame(NamedTuple):
    """The tracker's answer to a frame."""

    detections: list[Detection]
    """One for each object that reached its threshold, with its track's id and label."""
    sightings: list[Sighting]


class _Step(NamedTuple):
    """From the last frame that the tracker saw to this one."""

    seq: int
    frame_s: float
    """From one `seq` to the next. It is `SLOW_CAMERA_S` at most, as is `step_s`."""
    step_s: float


class Tracker:
    """Its answers depend only on its state and the arguments of its calls. If `seq` does not rise, it starts afresh."""

    def __init__(self, state: TrackerState | None = None) -> None:
        state = state or TrackerState()
        self._seq, self._size = state.seq, state.frame_size
        self._is_watching = state.seq is not None
        self._tracks = [TrackHistory(**each.model_dump(include=set(_HISTORY))) for each in state.tracks]
        rows = [[getattr(track, field) for field in _ESTIMATE] for track in state.tracks]
        self._estimates = np.array(rows, np.float64).reshape(-1, 5, 4).swapaxes(0, 1).copy()

    def state(self) -> TrackerState:
        tracks = tuple(
            Track(**{name: getattr(track, name) for name in _HISTORY}, **dict(zip(_ESTIMATE, estimate, strict=True)))
            for track, estimate in zip(self._tracks, self._estimates.swapaxes(0, 1).tolist(), strict=True)
        )
        return TrackerState(seq=self._seq, frame_size=self._size, tracks=tracks)

    @property
    def has_tracks(self) -> bool:
        """Tentative and hidden ones aside."""
        return any(track.id is not None and not track.is_hidden for track in self._tracks)

    def shorten_gap(self, until: int, most_frames: int) -> None:
        """Nobody looked at the frames before `until`, so they count as `most_frames` at most."""
        if self._seq is not None and self._seq + most_frames < until <= MAX_TRACKED_SEQ:
            for track in self._tracks:
                track.seen_seq += until - most_frames - self._seq
            self._seq = until - most_frames

    def hold_still(self, until: int) -> None:
        """Expects each object, in the frame `until`, where it was last seen. Any other may have been there for long."""
        self.shorten_gap(until, most_frames=1)
        kalman.stop(self._estimates, slice(None))
        self._is_watching = False

    def update(
        self,
        seq: int,
        detections: Sequence[Detection],
        wanted: Selection,
        frame_size: tuple[int, int],
        frame_s: float,
    ) -> TrackedFrame:
        """A track's id is `IDS_PER_FRAME` times the `seq` of its first answer, plus its index in that frame."""
        given, (threshold, by_label, hides) = DetectionArrays.of(detections), wanted
        if seq > MAX_TRACKED_SEQ:
            return TrackedFrame(given.build(given.reaching(threshold, by_label)), [])
        if frame_size != self._size:
            across, down = (new / old for new, old in zip(frame_size, self._size, strict=True))
            self._estimates = kalman.rescale(self._estimates, across, down)
        self._size, step = frame_size, self._step_to(seq, frame_s)
        if not given:
            return TrackedFrame([], self._end_frame(step, (), {}))
        found = candidates_of(given, threshold, by_label)
        owners, surprising, resized = self._continue_tracks(found, step)
        owners |= self._start_tracks(found, owners, seq, step.frame_s)
        shown: dict[int, dict[str, object]] = {}
        for n in sorted(owners):
            each, track = found.each[n], self._tracks[owners[n]]
            track.see(seq, each, step.step_s, step.frame_s)
            track.is_hidden = hides is not None and hides(track.label, given.boxes[each.position].tolist())
            if each.votes and track.id is None:
                track.id = seq * IDS_PER_FRAME + n
            position = each.position if each.label == track.label else _with_label(track.label, each, given)
            if each.votes and given.scores[position] >= by_label.get(track.label, threshold) and not track.is_hidden:
                shown[position] = {"track_id": track.id, "label": track.label}
        sightings = self._end_frame(step, surprising, resized)
        return TrackedFrame(given.with_fields(shown).build([*shown, *found.surplus]), sightings)

    def rest(self, seq: int, frame_s: float) -> list[Sighting]:
        """Nothing has moved since the last frame, so it shows the same objects."""
        if seq > MAX_TRACKED_SEQ:
            return []
        step = self._step_to(seq, frame_s)
        for n, track in enumerate(self._tracks):
            if not track.misses:
                track.see_at_rest(seq, step.step_s)
                kalman.stop(self._estimates, n)
        return self._end_frame(step, (), {})

    def finish(self) -> list[Sighting]:
        """No frame will follow."""
        return [disappearance_of(track, *self._at(n)) for n, track in enumerate(self._tracks) if _is_under_way(track)]

    def _step_to(self, seq: int, frame_s: float) -> _Step:
        if self._seq is not None and seq <= self._seq:
            self._seq, self._is_watching = None, False
            self._keep([])
        frames, frame_s = 1 if self._seq is None else seq - self._seq, min(frame_s, SLOW_CAMERA_S)
        step = _Step(seq, frame_s, min(frames * frame_s, SLOW_CAMERA_S))
        for track in self._tracks:
            track.age_s += step.step_s
        self._seq = seq
        return step

    def _continue_tracks(self, found: Candidates, step: _Step) -> tuple[dict[int, int], set[int], dict[int, Box]]:
        """Gives each candidate's track, the tracks that their candidates surprised, and `_resize`'s answer."""
        if not (self._tracks and found.each):
            return {}, set(), {}
        frames = np.array([step.seq - each.seen_seq if each.is_predictable else 1 for each in self._tracks], np.float64)
        predicted = kalman.predict(self._estimates, frames, step.frame_s)
        expected = PredictedTracks(self._tracks, self._estimates[0], predicted)
        tracks, candidates, seen = associate(expected, found, np.array(self._size, np.float64), step.step_s)
        predicted = predicted.take(tracks, 1)
        noise = kalman.detector_variance(predicted[0])
        noise[~found.is_strong[candidates]] *= _WEAK_VARIANCE_FACTOR
        self._estimates[:, tracks], is_surprising = kalman.correct(predicted, seen, noise, frames[tracks])
        resized = self._resize(tracks.tolist(), seen, step.step_s)
        owners = dict(zip(candidates.tolist(), tracks.tolist(), strict=True))
        return owners, set(tracks[is_surprising].tolist()).difference(resized), resized

    def _resize(self, tracks: list[int], seen: kalman.Innovation, step_s: float) -> dict[int, Box]:
        """Takes on the odd sizes that have lasted. Gives those tracks' boxes from before."""
        before: dict[int, Box] = {}
        for n, odd, pivot in zip(tracks, (seen.growth * seen.is_odd).tolist(), seen.pivot.tolist(), strict=True):
            for axis in self._tracks[n].accepted_sizes(odd, pivot, step_s):
                before.setdefault(n, self._at(n)[0])
                self._estimates[0, n, axis::2] += (0.5 - pivot[axis]) * odd[axis], odd[axis]
        return before

    def _start_tracks(self, found: Candidates, owners: dict[int, int], seq: int, frame_s: float) -> dict[int, int]:
        new = [
            n
            for n, each in enumerate(found.each)
            if n not in owners and (each.votes or each.covered <= _MOST_COVERED_WEAK)
        ]
        if not new:
            return {}
        boxes, first = found.boxes[new], len(self._tracks)
        is_cut = np.logical_or(*at_border(corners_of(boxes), np.array(self._size, np.float64)))
        peers = self._estimates[:, [each.hits >= _SETTLED_HITS and each.id is not None for each in self._tracks]]
        self._estimates = np.concatenate([self._estimates, kalman.start(boxes, is_cut, peers, frame_s)], axis=1)
        for n, origin in zip(new, self._in_frame(boxes), strict=True):
            self._tracks.append(TrackHistory(None, found.each[n].label, seq, origin, self._is_watching))
        return {n: first + count for count, n in enumerate(new)}

    def _end_frame(self, step: _Step, surprising: Container[int], resized: Mapping[int, Box]) -> list[Sighting]:
        """A surprising box is reported once the next frame agrees with it, since one alone may be a glitch."""
        self._is_watching = True
        if not self._tracks:
            return []
        sightings, kept = [], []
        for n, (track, box) in enumerate(zip(self._tracks, self._in_frame(self._estimates[0]), strict=True)):
            if track.seen_seq == step.seq:
                if track.is_hidden and not track.has_moved:
                    track.origin = box  # For lines, its path begins where it comes into view.
                elif track.is_believed and n not in surprising:
                    sightings.append(sighting_of(track, box, self._size, step.frame_s, resized.get(n)))
            else:
                departures, has_exited = self._miss(n, step)
                sightings += departures
                if has_exited:
                    continue
            if not track.is_forgotten:
                kept.append(n)
        self._keep(kept)
        return sightings

    def _miss(self, n: int, step: _Step) -> tuple[list[Sighting], bool]:
        """Gives the track's departure once it has gone out of sight, and says whether that was over the border."""
        track = self._tracks[n]
        was_under_way, departures = _is_under_way(track), []
        track.miss(step.step_s)
        if was_under_way:
            box, velocity = self._at(n)
            if leaving := exit_of(track, box, velocity, step.seq, step.frame_s):
                return [leaving], True
            if track.is_lost:
                departures = [disappearance_of(track, box, velocity)]
        if not track.is_predictable:
            kalman.stop(self._estimates, n)
        return departures, False

    def _keep(self, kept: list[int]) -> None:
        if len(kept) > MAX_TRACKS:
            by_worth = sorted(kept, key=lambda n: (self._tracks[n].id is None, self._tracks[n].misses))
            kept = sorted(by_worth[:MAX_TRACKS])
        if len(kept) < len(self._tracks):
            self._tracks, self._estimates = [self._tracks[n] for n in kept], self._estimates.take(kept, 1)

    def _at(self, n: int) -> tuple[Box, tuple[float, float]]:
        """A track's last box and its velocity, as shares of the frame."""
        across, down = self._estimates[1, n, :2].tolist()
        return self._in_frame(self._estimates[0, n : n + 1])[0], (across / self._size[0], down / self._size[1])

    def _in_frame(self, boxes: Doubles) -> list[Box]:
        return [(x1, y1, x2, y2) for x1, y1, x2, y2 in (corners_of(boxes) / (self._size * 2)).tolist()]


def _with_label(label: str, found: Candidate, given: DetectionArrays) -> int:
    """Of an object's detections, the one with this label, or else the best."""
    return next((n for n in found.duplicates if given.labels[n] == label), found.position)


def _is_under_way(track: TrackHistory) -> bool:
    return track.is_reported and track.has_moved and not (track.is_lost or track.is_hidden)
