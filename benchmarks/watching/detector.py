"""YOLOX and a tracker as one would write them by hand, for both peers. It imports nothing of dualplane."""

import itertools
import json
import sys

import cv2
import numpy as np
import onnxruntime

SIDE = 416
THRESHOLD = 0.3
_MAX_OVERLAP = 0.45
_SAME_OBJECT = 0.2
_MAX_UNSEEN_FRAMES = 30
_CELLS = np.array(
    [(x, y, stride) for stride in (8, 16, 32) for y in range(SIDE // stride) for x in range(SIDE // stride)], np.float32
)

Box = list[float]
"""Left, top, width and height, in the model's pixels."""
Found = list[tuple[int, Box]]
"""Each object's class and box, the surest first."""
Tracked = list[tuple[int, int]]
"""Each object's track id and class."""


def open_model(path: str) -> onnxruntime.InferenceSession:
    """It runs on the thread that calls it, and nothing spins."""
    cv2.setNumThreads(0)
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def fitted_size(width: int, height: int) -> tuple[int, int]:
    """Even, as the planes of a video need."""
    ratio = SIDE / max(width, height)
    return round(width * ratio / 2) * 2, round(height * ratio / 2) * 2


class Detector:
    """For one camera, since it keeps its input and the padding in it from frame to frame."""

    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        self._session = session
        self._input = np.full((1, 3, SIDE, SIDE), 114, np.float32)
        self._feeds = {session.get_inputs()[0].name: self._input}

    def detect(self, bgr: np.ndarray) -> Found:
        """The picture has its `fitted_size`."""
        for channel, plane in enumerate(cv2.split(bgr)):
            self._input[0, channel, : len(plane), : plane.shape[1]] = plane
        rows = self._session.run(None, self._feeds)[0][0]
        likely = np.flatnonzero(rows[:, 4] >= THRESHOLD)
        if not len(likely):
            return []
        rows, cells = rows[likely], _CELLS[likely]
        sizes = np.exp(rows[:, 2:4]) * cells[:, 2:]
        boxes = np.hstack([(rows[:, :2] + cells[:, :2]) * cells[:, 2:] - sizes / 2, sizes]).tolist()
        scores, classes = (rows[:, 4] * rows[:, 5:].max(axis=1)).tolist(), rows[:, 5:].argmax(axis=1).tolist()
        return [
            (classes[n], boxes[n]) for n in cv2.dnn.NMSBoxesBatched(boxes, scores, classes, THRESHOLD, _MAX_OVERLAP)
        ]


class OverlapTracker:
    """An object gets the id of the track whose last box it overlaps most. No tracker costs less."""

    def __init__(self) -> None:
        self._tracks: dict[int, tuple[Box, int]] = {}
        self._new_ids = itertools.count()

    def update(self, found: Found) -> Tracked:
        unmatched, self._tracks = self._tracks, {}
        for _, box in found:
            best, track = max(((_overlap(box, last), each) for each, (last, _) in unmatched.items()), default=(0, 0))
            track = track if best >= _SAME_OBJECT else next(self._new_ids)
            unmatched.pop(track, None)
            self._tracks[track] = box, 0
        tracked = [(track, kind) for track, (kind, _) in zip(self._tracks, found, strict=True)]
        self._tracks |= {each: (box, age + 1) for each, (box, age) in unmatched.items() if age < _MAX_UNSEEN_FRAMES}
        return tracked


def write_answer(camera: int, captured_at: float, tracked: Tracked | None) -> None:
    """A peer's only output: a line for each frame. None stands for a frame that was held back as still."""
    sys.stdout.write(f"{json.dumps([camera, captured_at, tracked])}\n")
    sys.stdout.flush()


def _overlap(one: Box, other: Box) -> float:
    width, height = (max(min(one[n] + one[n + 2], other[n] + other[n + 2]) - max(one[n], other[n]), 0) for n in (0, 1))
    return width * height / (one[2] * one[3] + other[2] * other[3] - width * height)
