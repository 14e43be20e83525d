"""Times tracking and events, and counts the ids that six people get in a real clip.

[DUALPLANE_BENCH_DATA=FOLDER] python -m benchmarks.tracking [--json]
"""

import argparse
import itertools
import json
import os
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks import people
from benchmarks.data import VARIABLE
from benchmarks.mot.clips import watch_clip
from benchmarks.mot.worker import run_stages
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.results import Detection

_SIZE, _FPS = (1920, 1080), 5


def frame_us(objects: int, spec: StreamSpec) -> int:
    """The median for objects that drift past each other, a tenth of them weak in any frame."""
    random = np.random.default_rng(0)
    corners, velocities = random.uniform(0, _SIZE, (objects, 2)), random.normal(0, 2, (objects, 2))
    frames = [
        [
            Detection(label="person", score=0.2 if random.random() < 0.1 else 0.8, box=(x, y, x + 30, y + 70))
            for x, y in (corners + seq * velocities + random.normal(0, 1, corners.shape)).tolist()
        ]
        for seq in range(200)
    ]
    done_at = [time.perf_counter() for _ in run_stages(spec, frames, _SIZE, 1 / _FPS, people.DETECTOR.threshold)]
    return round(float(np.median(np.diff(done_at))) * 1e6)


def count_ids(data: Path, fps: int) -> dict[str, int]:
    """People visit one by one. A second with nobody ends a visit, and no id should appear in two."""
    results = watch_clip(data, people.VIDEO, StreamSpec(model="detector", fps=fps, track=True))
    visits, last_seq, visits_by_id = 0, -2 * fps, defaultdict(set)
    for result in results:
        for detection in result.detections:
            if detection.label == "person":
                visits, last_seq = visits + (result.seq - last_seq > fps), result.seq
                visits_by_id[detection.track_id].add(visits)
    return {
        "ids": len({each.track_id for each in itertools.chain(*(result.detections for result in results))}),
        "visits": visits,
        "person_ids": len(visits_by_id),
        "ids_in_several_visits": sum(len(each) > 1 for each in visits_by_id.values()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments, data = parser.parse_args(), os.environ.get(VARIABLE)
    specs = {
        "track_us": StreamSpec(model="detector", track=True),
        "with_events_us": StreamSpec(model="detector", zones=people.ZONES, lines=people.LINES),
    }
    figures = {name: {objects: frame_us(objects, spec) for objects in (5, 50, 300)} for name, spec in specs.items()}
    try:
        figures["clip"] = {f"{fps}_fps": count_ids(Path(data), fps) for fps in (5, 2)} if data else None
    except (DualplaneError, OSError) as error:
        sys.exit(str(error))
    print(json.dumps(figures, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
