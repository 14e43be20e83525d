"""The trackers of the package `trackers`, and supervision's `LineZone` on their tracks."""

import inspect
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import supervision
import trackers
from trackers.utils.iou import BIoU

from benchmarks.mot.protocol import LINES, ends_of
from benchmarks.mot.sequences import MotSequence, Rows

_TRACKERS = ("SORT", "ByteTrack", "OCSORT", "BoTSORT", "CBIoU", "McByte")
_FEET = (supervision.Position.BOTTOM_CENTER,)
LINE_SETTINGS = {"defaults": {}} | {
    f"feet, {frames} frames": {"triggering_anchors": _FEET, "minimum_crossing_threshold": frames}
    for frames in (1, 2, 4, 8, 16)
}


def tracker_settings(threshold: float) -> Iterator[tuple[str, type, dict[str, Any]]]:
    """Each one's defaults, and what helps at low rates: ids from the first frame, and boxes grown before comparing."""
    eager = {"track_activation_threshold": threshold, "minimum_consecutive_frames": 1}
    grown = {
        f"eager, buffer {ratio}": eager
        | {"iou": BIoU(ratio), "buffer_ratio_first": ratio, "buffer_ratio_second": ratio}
        for ratio in (0.5, 1.0)
    }
    for name, (variant, settings) in itertools.product(_TRACKERS, ({"defaults": {}, "eager": eager} | grown).items()):
        tracker = getattr(trackers, f"{name}Tracker")
        # There are no pictures from which to tell the camera's own motion.
        wanted = settings | {"high_conf_det_threshold": threshold, "enable_cmc": False}
        known = inspect.signature(tracker).parameters
        yield f"{name} ({variant})", tracker, {key: value for key, value in wanted.items() if key in known}


def track(sequence: MotSequence, frames: range, tracker_class: type, settings: dict[str, Any]) -> list[Rows]:
    """For each frame, rows of corners and an id."""
    tracker, tracks = tracker_class(frame_rate=sequence.fps / frames.step, **settings), []
    for frame in frames:
        rows = sequence.detections(frame)
        given = supervision.Detections(rows[:, :4], confidence=rows[:, 4])
        found = tracker.update(given, timestamp=frame / sequence.fps)
        tracks.append(np.column_stack([found.xyxy, found.tracker_id])[found.tracker_id >= 0])
    return tracks


def count_crossings(sequence: MotSequence, tracks: Sequence[Rows], settings: dict[str, Any]) -> Counter:
    frames = [supervision.Detections(rows[:, :4], tracker_id=rows[:, 4].astype(int)) for rows in tracks]
    crossings = Counter()
    for name in LINES:
        start, end = np.array(ends_of(name)) * sequence.size
        # Beyond the frame, since it ignores a box that reaches past a line's end.
        line = supervision.LineZone(
            supervision.Point(*2 * start - end), supervision.Point(*2 * end - start), **settings
        )
        for detections in frames:
            line.trigger(detections)
        crossings[name, True], crossings[name, False] = line.out_count, line.in_count
    return crossings
