"""Counts the small people that YOLOX-Nano finds in composed 4K frames: with no tiles, all tiles and moving tiles.

    DUALPLANE_BENCH_DATA=FOLDER python -m benchmarks.tiles [--json]

docs/results/models.md describes the method.
"""

import argparse
import asyncio
import itertools
import json
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from benchmarks.accuracy import MIN_OVERLAP
from benchmarks.data import data_folder
from benchmarks.people import DETECTOR
from benchmarks.tiling.scenes import HEIGHT, LAYOUTS, PEOPLE, WIDTH, Composer, Composition
from dualplane.inference.devices import choose_device
from dualplane.inference.model import Model
from dualplane.inference.sources import fetch_model
from dualplane.media.frames.encoder import FrameEncoder
from dualplane.media.frames.pictures import RgbPicture
from dualplane.media.frames.sizing import sizing_for
from dualplane.media.images.codec import Pixels
from dualplane.schemas.control.messages import StreamAssignment
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.site.spec import StreamSpec, TileSettings
from dualplane.schemas.wire.results import Detection
from dualplane.vision.decoders.boxes import overlaps
from dualplane.worker.models.engine import WarmModel
from dualplane.worker.models.registry import LoadedModel, Replica
from dualplane.worker.models.watchdog import Watch
from dualplane.worker.stages.base import BatchFrame
from dualplane.worker.stages.plan import BATCH_STAGES, plan_stages, run_batch_stages

ARMS: dict[str, bool | TileSettings] = {"no_tiles": False, "all_tiles": True, "moving_tiles": TileSettings(moving=True)}
_WALKERS, _STEP_PX, _FRAME_S = 2, 20, 0.2
_NOISE = 3.0


def judge(detections: Sequence[Detection], scene: Composition) -> Counter[str]:
    """A box that finds nobody new is a double if it lies mostly on someone who is found, and else false."""
    truth = np.array([each.box for each in (*scene.small, *scene.large)], np.float32)
    found, others = set[int](), []
    for box in (np.array(each.box, np.float32) for each in detections if each.label == "person"):
        shares = overlaps(box, truth)
        if shares.max() >= MIN_OVERLAP and shares.argmax() not in found:
            found.add(int(shares.argmax()))
        else:
            others.append(box)
    doubled, false = set[int](), 0
    for box in others:
        shared = (np.minimum(truth[:, 2:], box[2:]) - np.maximum(truth[:, :2], box[:2])).clip(0).prod(axis=1)
        if shared.max() > 0.5 * (box[2:] - box[:2]).prod() and shared.argmax() in found:
            doubled.add(int(shared.argmax()))
        else:
            false += 1
    small = sum(n < PEOPLE for n in found)
    counts = Counter(frames=1, people=PEOPLE, found=small, found_twice=len(doubled), false=false)
    counts.update(large=len(scene.large), large_found=len(found) - small)
    counts.update(frames_with_7_and_none_twice=int(small >= PEOPLE - 1 and not doubled))
    return counts


def run_arm(
    tiles: bool | TileSettings, model: LoadedModel, pictures: Sequence[Pixels]
) -> tuple[Sequence[Detection], dict[str, float]]:
    """The last picture's detections and costs, through an ingest service's encoder and a worker's stages."""
    spec, models = StreamSpec(model="people", tiles=tiles), {"people": model.record}
    encoder = FrameEncoder(sizing_for(StreamAssignment(stream="bench", epoch=1, spec=spec, models=models)), None)
    plan = plan_stages(spec, {"people": model})
    for n, pixels in enumerate(pictures if spec.has_moving_tiles else pictures[-1:]):
        started_s = time.process_time()
        frame = BatchFrame(plan, encoder.encode(RgbPicture(pixels), n * _FRAME_S).image)
        encoded_s = time.process_time()
        run_batch_stages(BATCH_STAGES, [frame], "cpu", time.process_time, Watch(0))
        if frame.error:
            raise frame.error
    costs = {"frame_ms": 1000 * sum(frame.stage_s.values()), "encode_ms": 1000 * (encoded_s - started_s)}
    return frame.detections, costs | {"tiles_run": frame.tiles_run or 0}


async def measure(data: Path, seeds: int) -> dict[str, object]:
    device = choose_device("cpu")
    detector = Model(fetch_model(DETECTOR.source, data), DETECTOR, device)
    model = LoadedModel(ModelRecord(name="people", source=DETECTOR.source, sha256="", options=DETECTOR))
    model.replicas["cpu"] = Replica(model.record, 1, WarmModel(detector, detector.warm_up()), None)
    composer = Composer(data, detector)
    noise = np.random.default_rng(0).normal(0, _NOISE, (2, HEIGHT, WIDTH, 3)).round().astype(np.int8)
    counts, costs = defaultdict[tuple[str, ...], Counter[str]](Counter), defaultdict[str, list[dict[str, float]]](list)
    for seed, layout, source in itertools.product(range(seeds), LAYOUTS, composer.people):
        scene = composer.compose(seed, layout, source)
        clean = scene.after_step(_WALKERS, _STEP_PX).pixels(), scene.pixels()
        pictures = [np.asarray(cv2.add(*pair, dtype=cv2.CV_8U), np.uint8) for pair in zip(clean, noise, strict=True)]
        for arm, tiles in ARMS.items():
            detections, cost = run_arm(tiles, model, pictures)
            costs[arm].append(cost)
            judged = judge(detections, scene)
            for key in ((arm,), (arm, source), (arm, source, layout)):
                counts[key].update(judged)
    figures: dict[str, object] = {
        arm: {
            **counts[arm,],
            **{name: round(statistics.median(each[name] for each in costs[arm]), 1) for name in costs[arm][0]},
            **{
                source: {**counts[arm, source], **{layout: counts[arm, source, layout] for layout in LAYOUTS}}
                for source in composer.people
            },
        }
        for arm in ARMS
    }
    return figures | {"device": device.name}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--seeds", type=int, default=10, help="each gives eight frames")
    arguments = parser.parse_args()
    try:
        figures = asyncio.run(measure(data_folder(), max(arguments.seeds, 1)))  # A loaded model needs a loop.
    except (DualplaneError, OSError) as error:
        sys.exit(str(error))
    print(json.dumps(figures, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
