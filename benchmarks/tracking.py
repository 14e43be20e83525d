"""Scores the tracker on synthetic scenes, times it, and counts its ids on a real clip.

    [DUALPLANE_BENCH_DATA=FOLDER] python -m benchmarks.tracking [--json]

The ByteTrack of the `trackers` package is scored too, if it is installed.
"""

import argparse
import functools
import importlib.metadata
import importlib.util
import itertools
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dualplane.inference.devices import choose_device
from dualplane.inference.model import Model
from dualplane.media.errors import BadFrame
from dualplane.media.files.reader import read_frames
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.site.models import ModelOptions
from dualplane.schemas.wire.results import Detection
from dualplane.vision.tracking.tracker import WEAK_SCORE, Tracker
from tests.support.samples.scenes import SCENES, THRESHOLD, Frame, film, our_ids, sample

RATES = ((30, 0.0), (10, 0.0), (10, 0.4), (5, 0.0), (2, 0.0))
"""Frames a second, and the share of them that is shed."""
CLIP_RATES = (5, 2)

Ids = list[list[Hashable]]
"""For each frame, the id of each detection that reaches the threshold."""


def perfect_ids(frames: Sequence[Frame]) -> Ids:
    return [[object() if number is None else number for number in _reported(frame)] for frame in frames]


def bytetrack_ids(frames: Sequence[Frame], fps: int, **settings: Any) -> Ids:
    """It withholds an id in a track's first frame. Here that frame is credited to the track afterwards."""
    from supervision import Detections
    from trackers import ByteTrackTracker

    tracker = ByteTrackTracker(
        frame_rate=fps,
        track_activation_threshold=THRESHOLD,
        high_conf_det_threshold=THRESHOLD,
        minimum_consecutive_frames=1,
        **settings,
    )
    answers = []
    for frame in frames:
        boxes = np.array([each.box for each in frame.detections]).reshape(-1, 4)
        scores = np.array([each.score for each in frame.detections])
        given = Detections(boxes, confidence=scores, data={"index": np.arange(len(scores))})
        tracked = tracker.update(given, timestamp=frame.seq / fps)
        pairs = zip(tracked.data.get("index", []), tracked.tracker_id, strict=True)
        ids = {index: track_id for index, track_id in pairs if scores[index] >= THRESHOLD}
        new = [index for index in ids if ids[index] == -1]
        ids.update(zip(new, tracker.tracks[len(tracker.tracks) - len(new) :], strict=True))
        answers.append([ids[index] for index in sorted(ids)])
    return [[_final_id(each) for each in answer] for answer in answers]


def _final_id(id_or_track: Any) -> Hashable:
    track_id = getattr(id_or_track, "tracker_id", -1)
    return id_or_track if track_id == -1 else track_id


def bytetrack_settings() -> Iterator[dict[str, Any]]:
    """Its defaults, and what helps at low rates: longer memory, less overlap, and boxes grown before comparing."""
    from trackers.utils.iou import BIoU, IoU

    for memory, (iou, least) in itertools.product(
        (30, 90), ((IoU(), 0.1), (IoU(), 0.2), (BIoU(0.5), 0.1), (BIoU(0.5), 0.3), (BIoU(1.5), 0.3))
    ):
        yield {"lost_track_buffer": memory, "iou": iou, "minimum_iou_threshold": least}


def score(recordings: Sequence[Sequence[Frame]], track: Callable[[Sequence[Frame]], Ids]) -> dict[str, float]:
    """IDF1 in percent and id switches, over all the recordings together."""
    right = boxes = switches = 0
    for frames in recordings:
        together: Counter[tuple[int, Hashable]] = Counter()
        last_ids: dict[int, Hashable] = {}
        for frame, ids in zip(frames, track(frames), strict=True):
            boxes += frame.present + len(ids)
            for number, track_id in zip(_reported(frame), ids, strict=True):
                if number is not None:
                    together[number, track_id] += 1
                    switches += last_ids.get(number, track_id) != track_id
                    last_ids[number] = track_id
        right += best_pairing(together)
    return {"idf1": round(200 * right / boxes, 1), "switches": int(switches)}


def _reported(frame: Frame) -> list[int | None]:
    return [number for number, each in zip(frame.objects, frame.detections, strict=True) if each.score >= THRESHOLD]


def best_pairing(together: Counter[tuple[int, Hashable]]) -> int:
    """The most frames that a one-to-one pairing of objects and ids explains, by Bertsekas's auction."""
    offers: dict[int, list[tuple[Hashable, int]]] = {}
    for (number, track_id), count in together.items():
        offers.setdefault(number, []).append((track_id, count))
    # With whole counts, a step below 1/n makes the outcome exact.
    step = 1 / (len(offers) + 1)
    prices: dict[Hashable, float] = {}
    owners: dict[Hashable, int] = {}
    waiting = list(offers)
    while waiting:
        number = waiting.pop()
        gains = [(count - prices.get(track_id, 0), track_id) for track_id, count in offers[number]]
        (best, wanted), (second, _) = sorted([*gains, (0, None), (0, None)], key=lambda each: -each[0])[:2]
        if best > 0:
            prices[wanted] = prices.get(wanted, 0) + best - second + step
            if wanted in owners:
                waiting.append(owners[wanted])
            owners[wanted] = number
    return sum(together[number, track_id] for track_id, number in owners.items())


def measure_scenes(seeds: range, with_baseline: bool) -> Iterator[dict[str, object]]:
    for scene in SCENES:
        originals = [film(scene, seed) for seed in seeds]
        for fps, shed in RATES:
            recordings = [sample(frames, fps, shed) for frames in originals]
            row = {"scene": scene, "fps": fps, "shed": shed, "perfect_idf1": score(recordings, perfect_ids)["idf1"]}
            row["dualplane"] = score(recordings, our_ids)
            if with_baseline:
                tried = [
                    score(recordings, functools.partial(bytetrack_ids, fps=fps, **s)) for s in bytetrack_settings()
                ]
                row |= {"bytetrack": tried[0], "bytetrack_best": max(tried, key=lambda each: each["idf1"])}
            yield row


def update_us(objects: int) -> int:
    """The median for objects that drift past each other, a tenth of them weak in any frame."""
    random, tracker, times_s = np.random.default_rng(0), Tracker(), []
    corners, velocities = random.uniform(0, (1920, 1080), (objects, 2)), random.normal(0, 2, (objects, 2))
    for seq in range(200):
        jittered = corners + seq * velocities + random.normal(0, 1, corners.shape)
        detections = [
            Detection(label="person", score=0.2 if random.random() < 0.1 else 0.8, box=(x, y, x + 30, y + 70))
            for x, y in jittered.tolist()
        ]
        started_s = time.perf_counter()
        tracker.update(seq, detections, THRESHOLD)
        times_s.append(time.perf_counter() - started_s)
    return round(float(np.median(times_s)) * 1e6)


def detect_clip(data: Path, name: str, fps: int) -> list[Frame]:
    model = Model(data / "models/yolox_nano/yolox_nano.onnx", ModelOptions(labels="coco"), choose_device("cpu"))
    frames = []
    for seq, encoded in enumerate(read_frames(data / "video" / name, fps)):
        if isinstance(prediction := model.predict([encoded.image], min_score=WEAK_SCORE).items[0], BadFrame):
            raise prediction
        frames.append(Frame(seq, prediction.detections, [], 0))
    return frames


def count_ids(frames: Sequence[Frame], ids: Ids, fps: int) -> dict[str, int]:
    """People visit one by one. A second with nobody ends a visit, and no id should appear in two."""
    visits, last_seq = 0, -2 * fps
    visits_by_id: dict[Hashable, set[int]] = {}
    for frame, answer in zip(frames, ids, strict=True):
        for detection, track_id in zip((d for d in frame.detections if d.score >= THRESHOLD), answer, strict=True):
            if detection.label == "person":
                visits, last_seq = visits + (frame.seq - last_seq > fps), frame.seq
                visits_by_id.setdefault(track_id, set()).add(visits)
    return {
        "ids": len(set(itertools.chain(*ids))),
        "visits": visits,
        "person_ids": len(visits_by_id),
        "ids_in_several_visits": sum(len(each) > 1 for each in visits_by_id.values()),
    }


def measure_clip(data: Path, with_baseline: bool) -> Iterator[dict[str, object]]:
    for fps in CLIP_RATES:
        frames = detect_clip(data, "one-by-one-person-detection.mp4", fps)
        row = {"fps": fps, "frames": len(frames), "dualplane": count_ids(frames, our_ids(frames), fps)}
        if with_baseline:
            row["bytetrack"] = count_ids(frames, bytetrack_ids(frames, fps), fps)
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--seeds", type=int, default=2, choices=range(1, 101), metavar="N", help="recordings of each scene"
    )
    arguments = parser.parse_args()
    with_baseline = importlib.util.find_spec("trackers") is not None
    data = os.environ.get("DUALPLANE_BENCH_DATA")
    try:
        clip = list(measure_clip(Path(data), with_baseline)) if data else None
    except (DualplaneError, OSError) as error:
        sys.exit(str(error))
    figures = {
        "trackers_version": importlib.metadata.version("trackers") if with_baseline else None,
        "update_us": {objects: update_us(objects) for objects in (5, 50, 300)},
        "clip": clip,
    }
    scenes = list(measure_scenes(range(arguments.seeds), with_baseline))
    if arguments.json:
        print(json.dumps({**figures, "scenes": scenes}))
    else:
        for row in [*({name: value} for name, value in figures.items()), *scenes]:
            print(", ".join(f"{name}: {value}" for name, value in row.items()))


if __name__ == "__main__":
    main()
