"""The loop that a good engineer would write for each camera: PyAV, ONNX Runtime, and no work done twice.

python -m benchmarks.watching.plain_loop MODEL FPS gated|ungated URL...
"""

import math
import sys
import threading
import time

import av
import cv2
import numpy as np

from benchmarks.watching.detector import Detector, OverlapTracker, fitted_size, open_model, write_answer

_RTSP = {"rtsp_transport": "tcp", "probesize": "32", "analyzeduration": "1", "fpsprobesize": "0"}
_HOLD_FRAMES = 3
_RECHECK_S = 5.0
_LEAST_CONTRAST = 12
_LEAST_SHARE = 0.001


class LumaGate:
    """Like dualplane's, it ignores noise and light, stays open for three frames, and passes one every 5 s."""

    def __init__(self) -> None:
        self._reference: np.ndarray | None = None
        self._passed_s, self._frames_since_motion = -math.inf, 0

    def passes(self, luma: np.ndarray, now_s: float) -> bool:
        small = cv2.blur(cv2.resize(luma, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), (3, 3))
        self._frames_since_motion += 1
        if self._reference is None or self._moved(cv2.subtract(small, self._reference, dtype=cv2.CV_16S)):
            self._reference, self._frames_since_motion = small, 0
        elif now_s - self._passed_s >= _RECHECK_S:
            self._reference = small
        elif self._frames_since_motion > _HOLD_FRAMES:
            return False
        self._passed_s = now_s
        return True

    @staticmethod
    def _moved(change: np.ndarray) -> bool:
        edges = cv2.absdiff(change, cv2.blur(change, (21, 21)))
        return np.count_nonzero(edges > _LEAST_CONTRAST) > _LEAST_SHARE * edges.size


def scaled(plane: av.video.plane.VideoPlane, width: int, height: int) -> np.ndarray:
    """Straight from the decoder's memory, and bilinear, as in YOLOX's own code."""
    rows = np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)
    return cv2.resize(rows[: plane.height, : plane.width], (width, height))


def watch(camera: int, url: str, detector: Detector, fps: float, gate: LumaGate | None) -> None:
    tracker, last_slot = OverlapTracker(), None
    with av.open(url, options=_RTSP, timeout=30) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        for frame in container.decode(stream):
            if frame.time is None or (slot := math.floor((frame.time + 0.01) * fps)) == last_slot:
                continue
            last_slot, captured_at, (width, height) = slot, time.time(), fitted_size(frame.width, frame.height)
            luma = scaled(frame.planes[0], width, height)
            if gate and not gate.passes(luma, frame.time):
                write_answer(camera, captured_at, None)
                continue
            chroma = [scaled(plane, width // 2, height // 2) for plane in frame.planes[1:]]
            bgr = cv2.cvtColor(np.concatenate([luma, *chroma], axis=None).reshape(-1, width), cv2.COLOR_YUV2BGR_I420)
            write_answer(camera, captured_at, tracker.update(detector.detect(bgr)))


def main(model: str, fps: str, gating: str, *urls: str) -> None:
    session = open_model(model)
    for camera, url in enumerate(urls):
        gate = LumaGate() if gating == "gated" else None
        threading.Thread(target=watch, args=(camera, url, Detector(session), float(fps), gate)).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
