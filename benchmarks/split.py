"""How well work is shared between two unequal devices: live streams in a real worker, and whole jobs.

See docs/results/devices.md.
"""

import argparse
import json
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.data import data_folder
from benchmarks.splitting.live import LivePlan, measure_worker
from benchmarks.splitting.whole_jobs import measure_jobs
from benchmarks.throughput import camera_frames
from dualplane.inference.sources import fetch_model

JOBS = ("inference", "stencil", "sparse")

_WORST = {"share_of_sum": min, "vs_best_device": min, "readapt_s": max, "profile_error": max}


def headline(figures: dict[str, Any]) -> dict[str, float]:
    """Of the jobs, each figure is the worst one's."""
    found = {}
    if worker := figures.get("worker"):
        found["worker_share_of_sum"] = worker["dualplane"]["share_of_sum"]["value"]
        found |= {f"worker_{key}": worker[key]["value"] for key in ("vs_fast_alone", "vs_any_free")}
    if jobs := [figures[name] for name in JOBS if name in figures]:
        found |= {key: pick(each[key]["value"] for each in jobs) for key, pick in _WORST.items()}
    return found


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="one line")
    parser.add_argument("--gpu", metavar="DEVICE", default="", help="such as cuda: split between this and the CPU")
    parser.add_argument("--only", nargs="+", choices=("worker", *JOBS), default=("worker", *JOBS))
    parser.add_argument("--seconds", type=float, default=3.0, help="at least, for each size of a job")
    parser.add_argument("--rounds", type=int, default=5, help="of the worker, each with a seed of its own")
    parser.add_argument("--first-seed", type=int, default=0, help="tune with 1000 and up")
    parser.add_argument("--worker-seconds", type=float, default=6.0, help="that each arm is judged for in a round")
    parser.add_argument("--load", type=float, default=1.2, help="what the cameras offer, in times the devices' sum")
    options = parser.parse_args()
    if options.rounds < 1 or options.worker_seconds < 1 or options.load < 0.2:
        parser.error("--rounds and --worker-seconds must be 1 or more, and --load 0.2 or more")
    return options


def main() -> None:
    options, started_s, figures = parse_options(), time.monotonic(), {}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="dualplane-split-") as folder:
        if "worker" in options.only:
            seeds = range(options.first_seed, options.first_seed + options.rounds)
            plan = LivePlan(seeds, options.worker_seconds, options.load, options.gpu)
            model, images = fetch_model("resnet-18"), camera_frames(data_folder())
            figures["worker"] = measure_worker(Path(folder), model, images, plan)
        if jobs := [name for name in JOBS if name in options.only]:
            figures |= measure_jobs(Path(folder), jobs, options.seconds, options.gpu)
    seconds = {"seconds": round(time.monotonic() - started_s)}
    print(json.dumps(headline(figures) | seconds | figures, indent=None if options.json else 2))


if __name__ == "__main__":
    main()
