"""Real clips, as YOLOX-Nano sees them."""

from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.mot.worker import run_stages
from benchmarks.people import DETECTOR
from dualplane.inference.devices import choose_device
from dualplane.inference.model import Model
from dualplane.media.errors import BadFrame
from dualplane.media.files.reader import read_frames
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.results import Result
from dualplane.vision.tracking.candidates import WEAK_SCORE

CAR_VIDEO = "video/car-detection.mp4"
_CARS_EACH_WAY = 2
_GRID = {
    f"{anchor}-{round(100 * y)}": {"points": [[0, y], [1, y]], "anchor": anchor}
    for anchor in ("bottom", "centre")
    for y in np.linspace(0.15, 0.85, 8).tolist()
}


def watch_clip(data: Path, video: str, spec: StreamSpec) -> list[Result]:
    model, frames = Model(data / DETECTOR.source, DETECTOR, choose_device("cpu")), []
    for encoded in read_frames(data / video, spec.fps):
        if isinstance(found := model.predict([encoded.image], min_score=WEAK_SCORE).items[0], BadFrame):
            raise found
        frames.append(found.detections)
    return list(run_stages(spec, frames, (found.width, found.height), 1 / spec.fps, DETECTOR.threshold))


def count_cars(data: Path, fps: float) -> dict[str, object]:
    """Two cars drive up the picture and two down. The lines have no labels, since the model calls them many things."""
    results = watch_clip(data, CAR_VIDEO, StreamSpec(model="detector", fps=fps, lines=_GRID))
    crossings = Counter((event.line, event.direction) for result in results for event in result.events)
    counts = {name: [crossings[name, way] for way in ("left_to_right", "right_to_left")] for name in _GRID}
    wrong = {name: each for name, each in counts.items() if each != [_CARS_EACH_WAY] * 2}
    return {"lines": len(_GRID), "lines_right": len(_GRID) - len(wrong), "wrong": wrong}
