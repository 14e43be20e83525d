"""dualplane end to end, beside mosec, LitServe, Ray Serve and a bare loop, all doing the same work on the same cores.

Every arm runs ONNX Runtime in float32, except `tuned`: dualplane with its own choice of runtime, in a lower precision.

python -m benchmarks.throughput --json
python -m benchmarks.throughput --arms bare dualplane dualplane:workers=1 --sizes 64 --rounds 3 --latency-seconds 0
"""

import argparse
import contextlib
import gc
import itertools
import json
import re
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.data import data_folder
from benchmarks.serving.arm import Arm, ArmFailed, Sample
from benchmarks.serving.figures import FULL_PX, TINY_PX, headlines
from benchmarks.serving.processes import isolate
from benchmarks.serving.rounds import Plan, measure
from benchmarks.serving.tuned import SCORE_TOLERANCES, TunedDualplane, lower_precisions
from benchmarks.serving.tuning import ARMS
from benchmarks.serving.work import MODEL, RUNTIME, Setup
from dualplane.inference.devices import choose_device, usable_cores
from dualplane.inference.sources import fetch_model
from dualplane.media.files.video import read_video
from dualplane.media.images.codec import encode_jpeg
from dualplane.schemas.errors import DualplaneError

_FRAMES = 32
_JPEG_QUALITY = 95  # About 60 kB for a frame of the clip.
_SETTINGS = ("executors", "batch", "wait_ms", "in_flight", "workers", "streams", "lossless")


def camera_frames(data: Path) -> list[bytes]:
    with contextlib.closing(read_video(data / "video" / "one-by-one-person-detection.mp4", 1.0)) as frames:
        return [encode_jpeg(pixels, _JPEG_QUALITY) for pixels, _ in itertools.islice(frames, _FRAMES)]


def make_arms(names: Sequence[str], common: Setup, images: Sequence[bytes], folder: Path) -> dict[str, Arm]:
    samples = list(map(Sample, images, common.load()(images)))
    arms = {}
    for number, name in enumerate(names):
        tuned = ARMS[name.partition(":")[0]]
        if common.size not in tuned.settings:
            continue
        changes = {setting: int(value) for setting, value in re.findall(r"(\w+)=(\d+)", name)}
        setup = Setup(**vars(common) | tuned.settings[common.size] | changes)
        arms[name] = tuned.arm(setup, samples, folder / f"{common.size}-{number}")  # Short, for Ray's socket paths.
        arms[name].folder.mkdir()
    return arms


def run(options: argparse.Namespace, data: Path, model: Path, folder: Path) -> dict[str, Any]:
    images, records, sizes = camera_frames(data), {}, {}
    labels: dict[str, Any] = {"runtime": RUNTIME}
    plan = Plan(options.rounds, options.seconds, options.latency_seconds)
    for size in options.sizes:
        common = Setup(str(model), size, options.device, usable_cores(), precision=options.precision)
        if not (arms := make_arms(options.arms, common, images, folder)):
            continue
        gc.freeze()  # Or each full collection in the client would walk all that was imported.
        records[size], offered_fps = uvloop.run(measure(arms, plan))
        if isinstance(tuned := arms.get("tuned"), TunedDualplane):
            labels["tuned"] = tuned.label()
        figures = {name: record.figures() for name, record in records[size].items()}
        sizes[f"{size}px"] = {"half_load_fps": round(offered_fps, 1), **figures}
    frame_kb = round(sum(map(len, images)) / len(images) / 1000)
    machine = {"device": choose_device(options.device).name, "cores": usable_cores(), "frame_kb": frame_kb}
    return headlines(records) | labels | machine | sizes


def arm_name(text: str) -> str:
    if not re.fullmatch(rf"({'|'.join(ARMS)})([:,]({'|'.join(_SETTINGS)})=\d+)*", text) or "," in text.split(":")[0]:
        raise argparse.ArgumentTypeError(
            f"write ARM or ARM:SETTING=N,SETTING=N; the arms are {', '.join(ARMS)}, the settings {', '.join(_SETTINGS)}"
        )
    return text


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--arms", nargs="+", type=arm_name, metavar="ARM[:SETTING=N,...]")
    parser.add_argument(
        "--precision", choices=SCORE_TOLERANCES, help="of the arm tuned; by default the first that runs"
    )
    parser.add_argument("--sizes", nargs="+", type=int, choices=(FULL_PX, TINY_PX), default=[FULL_PX, TINY_PX])
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=3.0, help="at full load, for each arm in each round")
    parser.add_argument("--latency-seconds", type=float, default=8.0, help="at half load, for each arm; 0 skips it")
    options = parser.parse_args()
    if options.rounds < 1 or options.seconds < 1 or not (options.latency_seconds >= 1 or options.latency_seconds == 0):
        parser.error("--rounds and --seconds must be 1 or more, and --latency-seconds that or 0")
    usable = lower_precisions() if options.device == "cpu" else []
    options.precision = options.precision or next(iter(usable), None)
    if not options.arms:
        options.arms = [name for name in ARMS if name != "tuned" or options.precision]
    if any(name.startswith("tuned") for name in options.arms) and options.precision not in usable:
        parser.error("the arm tuned needs a CPU with bfloat16 and dualplane[openvino], or for int8 one with VNNI")
    return options


def main() -> None:
    options, data = parse_options(), data_folder()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        choose_device(options.device)
        for name in options.arms:
            ARMS[name.partition(":")[0]].arm.check_installed()
        model = fetch_model(MODEL)
        isolate()
        with tempfile.TemporaryDirectory(prefix="dp-") as folder:
            figures = run(options, data, model, Path(folder))
    except* (ArmFailed, DualplaneError) as errors:
        sys.exit(f"error: {errors.exceptions[0]}")
    print(json.dumps(figures, indent=None if options.json else 2))


if __name__ == "__main__":
    main()
