"""dualplane end to end, beside mosec, LitServe, Ray Serve and a bare loop, all doing the same work on the same cores.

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
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.data import data_folder
from benchmarks.serving.arm import Arm, ArmFailed, Sample
from benchmarks.serving.figures import FULL_PX, TINY_PX, Record, headlines, rate_fps
from benchmarks.serving.processes import isolate, memory, paused
from benchmarks.serving.tuning import ARMS
from benchmarks.serving.work import MODEL, Setup
from dualplane.cli.output import say
from dualplane.schemas.errors import DualplaneError
from dualplane.vision.devices import choose_device, usable_cores
from dualplane.vision.images import encode_jpeg
from dualplane.vision.sources import fetch_model
from dualplane.vision.video import read_video

_FRAMES = 32
_JPEG_QUALITY = 95  # About 60 kB for a frame of the clip.
_WARM_UP_S = 2.0
_RAMP_S = 0.6
"""The start of each turn, while the pipeline fills, is not counted."""
_LATENCY_ROUNDS = 2
_SETTINGS = ("executors", "batch", "wait_ms", "in_flight", "workers", "streams", "lossless")


class Bench:
    """Holds the started arms, and keeps all but the one whose turn it is paused."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.arms: dict[str, Arm] = {}
        self._stack = stack
        self._pauses: dict[str, contextlib.ExitStack] = {}

    async def add(self, name: str, arm: Arm) -> None:
        self._stack.callback(arm.stop)
        await arm.start()
        await arm.saturate(_WARM_UP_S)
        self.arms[name], self._pauses[name] = arm, self._stack.enter_context(contextlib.ExitStack())
        self._pauses[name].enter_context(paused(arm.pids))

    def turns(self, rounds: int) -> Iterator[tuple[str, Arm]]:
        """Every other round runs backwards, so that a steady drift favours no arm."""
        for number in range(rounds):
            for name in list(self.arms)[:: -1 if number % 2 else 1]:
                self._pauses[name].close()
                yield name, self.arms[name]
                self._pauses[name].enter_context(paused(self.arms[name].pids))


async def measure(arms: Mapping[str, Arm], options: argparse.Namespace) -> tuple[dict[str, Record], float]:
    """Also returns the rate that was offered as half load: half of the fastest arm's."""
    records = {name: Record() for name in arms}
    with contextlib.ExitStack() as stack:
        bench = Bench(stack)
        for name, arm in arms.items():
            say(f"starting {name} at {arm.setup.size} px")
            await bench.add(name, arm)
        for name, arm in bench.turns(options.rounds):
            began_s, answered_s = await arm.saturate(_RAMP_S + options.seconds)
            records[name].rounds_fps.append(
                rate_fps(answered_s, began_s + _RAMP_S, began_s + _RAMP_S + options.seconds)
            )
            records[name].memory.append(memory(arm.pids))
            say(f"{name}: {records[name].rounds_fps[-1]:.1f} frames/s")
        offered_fps = max(record.fps for record in records.values()) / 2
        for name, arm in bench.turns(_LATENCY_ROUNDS if options.latency_seconds else 0):
            latencies_s = await arm.pace(offered_fps, _RAMP_S + options.latency_seconds / _LATENCY_ROUNDS)
            records[name].latencies_s += latencies_s[round(offered_fps * _RAMP_S) :]
    return records, offered_fps


def camera_frames(data: Path) -> list[bytes]:
    with contextlib.closing(read_video(data / "video" / "one-by-one-person-detection.mp4", 1.0)) as frames:
        return [encode_jpeg(pixels, _JPEG_QUALITY) for pixels, _ in itertools.islice(frames, _FRAMES)]


def make_arms(names: Sequence[str], common: Setup, images: Sequence[bytes], folder: Path) -> dict[str, Arm]:
    samples = list(map(Sample, images, common.load()(images)))
    arms = {}
    for name in names:
        tuned = ARMS[name.partition(":")[0]]
        changes = {setting: int(value) for setting, value in re.findall(r"(\w+)=(\d+)", name)}
        setup = Setup(**vars(common) | tuned.settings[common.size] | changes)
        arms[name] = tuned.arm(setup, samples, Path(tempfile.mkdtemp(dir=folder)))
    return arms


def run(options: argparse.Namespace, data: Path, model: Path, folder: Path) -> dict[str, Any]:
    images, records, sizes = camera_frames(data), {}, {}
    for size in options.sizes:
        arms = make_arms(options.arms, Setup(str(model), size, options.device, usable_cores()), images, folder)
        gc.freeze()  # Or each full collection in the client would walk all that was imported.
        records[size], offered_fps = uvloop.run(measure(arms, options))
        figures = {name: record.figures() for name, record in records[size].items()}
        sizes[f"{size}px"] = {"half_load_fps": round(offered_fps, 1), **figures}
    frame_kb = round(sum(map(len, images)) / len(images) / 1000)
    machine = {"device": choose_device(options.device).name, "cores": usable_cores(), "frame_kb": frame_kb}
    return headlines(records) | machine | sizes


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
    parser.add_argument("--arms", nargs="+", type=arm_name, default=list(ARMS), metavar="ARM[:SETTING=N,...]")
    parser.add_argument("--sizes", nargs="+", type=int, choices=(FULL_PX, TINY_PX), default=[FULL_PX, TINY_PX])
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=3.0, help="at full load, for each arm in each round")
    parser.add_argument("--latency-seconds", type=float, default=8.0, help="at half load, for each arm; 0 skips it")
    options = parser.parse_args()
    if options.rounds < 1 or options.seconds < 1 or not (options.latency_seconds >= 1 or options.latency_seconds == 0):
        parser.error("--rounds and --seconds must be 1 or more, and --latency-seconds that or 0")
    return options


def main() -> None:
    options, data = parse_options(), data_folder()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        choose_device(options.device)
        model = fetch_model(MODEL)
        isolate()
        with tempfile.TemporaryDirectory(prefix="dp-") as folder:
            figures = run(options, data, model, Path(folder))
    except* (ArmFailed, DualplaneError) as errors:
        sys.exit(f"error: {errors.exceptions[0]}")
    print(json.dumps(figures, indent=None if options.json else 2))


if __name__ == "__main__":
    main()
