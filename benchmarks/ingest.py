"""How many RTSP cameras this machine holds, what the motion gate saves, what shrinking costs, and whether memory leaks.

python -m benchmarks.ingest --json
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import signal
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import av
import psutil

from benchmarks.accuracy import Labelled, count_matches, read_instances
from benchmarks.data import data_folder
from dualplane.cli.local.cluster import LocalCluster
from dualplane.cli.site import LocalSite
from dualplane.cli.terminal import say
from dualplane.client import Cluster
from dualplane.inference.devices import choose_device
from dualplane.inference.model import Model
from dualplane.media.files.reader import demo_clip, read_frames
from dualplane.media.frames.encoded import encode_within_limit
from dualplane.media.frames.encoder import FrameEncoder
from dualplane.media.frames.sizing import FrameSizing
from dualplane.media.frames.video_pictures import picture_of
from dualplane.media.images.codec import DecodedImage, decode_image, resize, shrink
from dualplane.schemas.records.cluster import ModelInput
from dualplane.schemas.site.cameras import CAMERA_MAX_SIDE, MotionOptions
from dualplane.schemas.site.models import ModelOptions, ModelSpec
from dualplane.schemas.site.spec import Site, StreamSpec
from dualplane.schemas.wire.checkpoint import Tracking
from dualplane.schemas.wire.results import OK, STILL, Event, Result
from dualplane.vision.tracking.candidates import WEAK_SCORE
from dualplane.worker.stages.base import OrderedFrame, TrackerInput
from dualplane.worker.stages.plan import OrderedStages
from tests.support.fakes.cameras import Publisher, RtspServer, encode_clip
from tests.support.samples.models import write_classifier

FPS = 5
CAMERA_FPS = 10
CAMERA_SIZE = (640, 360)
HELD_SHARE = 0.98
SETTLE_S = 10.0
SOAK_CAMERAS = 30
THRESHOLD = 0.3
SURE_SCORE = 0.5
SAME_EVENT_S = 2.0
WATCHES = {
    "one-by-one-person-detection": {
        "zones": {"table": {"points": [[0.45, 0.6], [0.75, 0.6], [0.75, 0.97], [0.45, 0.97]], "labels": ["person"]}},
        "lines": {"aisle": {"points": [[0.8, 1], [0.8, 0]], "labels": ["person"]}},
    },
    # Without labels, since the model boxes these cars but calls them other things.
    "car-detection": {
        "zones": {"road": {"points": [[0.1, 0.2], [0.9, 0.2], [0.9, 0.8], [0.1, 0.8]], "anchor": "centre"}},
        "lines": {"middle": {"points": [[0, 0.5], [1, 0.5]], "anchor": "centre"}},
    },
}

Timed = tuple[float, Event]


def events_of(results: Sequence[Result], spec: StreamSpec) -> list[Timed]:
    stages = OrderedStages(Tracking())
    frames = [OrderedFrame(result, spec, TrackerInput(result.detections, THRESHOLD)) for result in results]
    for frame in frames:
        stages.run(frame)
    return [(frame.result.captured_at, event) for frame in frames for event in frame.result.events]


def missed(wanted: Sequence[Timed], found: Sequence[Timed]) -> list[Timed]:
    """Each event that was found stands for one of its kind, at about the same time."""
    free, lacking = list(found), []
    for at_s, event in wanted:
        alike = (each for each in free if kind_of(each[1]) == kind_of(event) and abs(each[0] - at_s) <= SAME_EVENT_S)
        if match := next(alike, None):
            free.remove(match)
        else:
            lacking.append((at_s, event))
    return lacking


def kind_of(event: Event) -> tuple[str | None, ...]:
    return event.type, event.zone, event.line, event.direction


def gate_clip(clip: Path, model: Model, motion: MotionOptions) -> dict[str, float]:
    spec = StreamSpec(model="detector", **WATCHES[clip.stem])
    every, gated = [], []
    source_frames = zip(
        read_frames(clip, FPS), read_frames(clip, FPS, FrameEncoder(FrameSizing(), motion)), strict=True
    )
    for seq, (encoded, filtered) in enumerate(source_frames):
        (prediction,) = model.predict([encoded.image], min_score=WEAK_SCORE).items
        frame = {"stream": "default/clip", "run": "1", "seq": seq, "captured_at": encoded.offset_s}
        width, height = filtered.size
        every.append(Result(status=OK, detections=prediction.detections, width=width, height=height, **frame))
        gated.append(Result(status=STILL, **frame) if filtered.still else every[-1])
    wanted, found = events_of(every, spec), events_of(gated, spec)
    return {
        "frames": len(every),
        "motion_saving": round(sum(result.status == STILL for result in gated) / len(every), 3),
        "events": len(wanted),
        "events_missed": len(missed(wanted, found)),
        "events_added": len(missed(found, wanted)),
    }


def yolox(data: Path) -> Model:
    options = ModelOptions(decoder="yolox", labels="coco", threshold=THRESHOLD)
    return Model(data / "models/yolox_nano/yolox_nano.onnx", options, choose_device("cpu"))


def labelled_frames(data: Path) -> Iterator[tuple[str, av.VideoFrame, list[Labelled]]]:
    """The photographs as a video's frames, and then frames of the clips, which have no labels."""
    for name, labelled in read_instances(data / "coco" / "instances.json").items():
        pixels = decode_image((data / "coco" / "images" / name).read_bytes())
        yield "coco", av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format="yuv420p"), labelled
    for clip, step in (*((data / "video" / f"{name}.mp4", 10) for name in WATCHES), (demo_clip(), 3)):
        with av.open(str(clip)) as container:
            yield from ((clip.stem, frame, []) for frame in itertools.islice(container.decode(video=0), 0, None, step))


def measure_shrinking(data: Path) -> dict[str, object]:
    """Detections in a large JPEG and in one of the model's size, against those in the frame's own pixels."""
    model, counts = yolox(data), defaultdict[str, Counter[str]](Counter)
    sizing = FrameSizing(side_px=0, model=ModelInput(width=416, height=416, is_padded=True))
    for source, frame, labelled in labelled_frames(data):
        pixels, picture = frame.to_ndarray(format="rgb24"), picture_of(frame)
        (whole,) = model.predict_decoded([DecodedImage.of(pixels)])
        large, small = encode_within_limit(shrink(pixels, CAMERA_MAX_SIDE)), picture.jpeg_for(sizing)
        sure = [(each.label, each.box) for each in whole.detections if each.score >= SURE_SCORE]
        counts[source].update(frames=1, detections=len(whole.detections), sure=len(sure))
        for arm, image in (("large", large), ("small", small)):
            (found,) = model.predict([image]).items
            scales = (whole.width / found.width, whole.height / found.height) * 2
            boxes = [
                each.model_copy(update={"box": tuple(side * by for side, by in zip(each.box, scales, strict=True))})
                for each in found.detections
            ]
            same = count_matches(boxes, [(each.label, each.box) for each in whole.detections])
            figures = {"same": same, "other": len(boxes) - same, "right": count_matches(boxes, labelled)}
            figures |= {"sure": count_matches(boxes, sure), "bytes": len(image)}
            counts[source].update({f"{arm}_{key}": value for key, value in figures.items()})
    return {"shrinking": dict(counts)}


def measure_motion(data: Path) -> dict[str, object]:
    model = yolox(data)
    clips = {name: gate_clip(data / "video" / f"{name}.mp4", model, MotionOptions()) for name in WATCHES}
    return {
        "motion_saving": {name: clip["motion_saving"] for name, clip in clips.items()},
        "events_missed": sum(clip["events_missed"] for clip in clips.values()),
        "clips": clips,
    }


class Rig:
    """Every camera is its own connection to one looping source, so that the sources cost little."""

    def __init__(self, local: LocalCluster, url: str, model: Path) -> None:
        self._local = local
        self._url = url
        self._model = model

    async def set_cameras(self, count: int) -> None:
        camera = StreamSpec(model="trivial", source=self._url, fps=FPS)
        streams = {f"default/camera-{number}": camera for number in range(count)}
        site = Site(models={"trivial": ModelSpec(source=str(self._model))}, streams=streams)
        async with contextlib.aclosing(self._local.gateway()) as gateway:
            await LocalSite(site, Path.cwd()).apply(gateway, prune=True)

    async def ok_share(self, count: int, seconds: float) -> float:
        """Of the frames that the cameras should have delivered, so one that was never sent counts as lost."""
        await self.set_cameras(count)
        start, ok = time.time() + SETTLE_S, dict.fromkeys(range(count), 0)
        async with (
            contextlib.aclosing(Cluster(self._local.gateway())) as cluster,
            cluster.subscribe("default/*") as results,
        ):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(start + seconds + 2 - time.time()):
                    async for result in results:
                        if result.status == OK and start <= result.captured_at < start + seconds:
                            ok[int(result.stream.rpartition("-")[2])] += 1
        return sum(min(frames / (FPS * seconds), 1) for frames in ok.values()) / count

    def memory_mib(self) -> float:
        """Of the ingest service and its readers, with each shared page counted once."""
        service, total = psutil.Process(self._local.services["ingest"].pid), 0
        for process in (service, *service.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total / 2**20


async def search_held(rig: Rig, most: int, seconds: float) -> dict[str, object]:
    held, too_many, count, shares = 0, most + 1, most, {}
    while too_many - held > 1 and len(shares) < 5:
        shares[count] = await rig.ok_share(count, seconds)
        say(f"{count} cameras: {shares[count]:.1%} of the frames ok")
        held, too_many = (count, too_many) if shares[count] >= HELD_SHARE else (held, count)
        count = (held + too_many) // 2
    return {"cameras_held": held, "ok_share": {count: round(share, 4) for count, share in shares.items()}}


async def soak(rig: Rig, count: int, warm_up_s: float, seconds: float) -> dict[str, object]:
    say(f"{seconds:g} s of watching the memory, with {count} cameras")
    await rig.set_cameras(count)
    await asyncio.sleep(warm_up_s)
    samples_mib, start_s = [], time.monotonic()
    for step in range(31):
        await asyncio.sleep(start_s + seconds * step / 30 - time.monotonic())
        samples_mib.append(rig.memory_mib())
    first, last = statistics.median(samples_mib[:3]), statistics.median(samples_mib[-3:])
    return {"memory_growth": round(last / first - 1, 4), "memory_mib": round(last), "memory_cameras": count}


async def measure_cameras(rig: Rig, options: argparse.Namespace) -> dict[str, object]:
    figures = await search_held(rig, options.cameras, options.hold)
    count = min(SOAK_CAMERAS, figures["cameras_held"] or 1)
    return figures | (await soak(rig, count, options.warm_up, options.soak) if options.soak else {})


def run_cameras(data: Path, options: argparse.Namespace) -> dict[str, object]:
    with contextlib.closing(read_frames(data / "video" / "car-detection.mp4", CAMERA_FPS)) as source_frames:
        pictures = [resize(decode_image(next(source_frames).image), *CAMERA_SIZE) for _ in range(20 * CAMERA_FPS)]
    clip = encode_clip(pictures, fps=CAMERA_FPS, gop=2 * CAMERA_FPS)
    with (
        tempfile.TemporaryDirectory(prefix="dualplane-ingest-") as folder,
        RtspServer(Path(folder)) as server,
        Publisher(server.url("open"), clip, fps=CAMERA_FPS),
        LocalCluster(Path(folder) / "cluster", disposable=True).running() as local,
    ):
        write_classifier(model := Path(folder) / "trivial.onnx")
        return asyncio.run(measure_cameras(Rig(local, server.url("open"), model), options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--cameras", type=int, default=40, help="the most to try; 0 skips the cluster")
    parser.add_argument("--hold", type=float, default=15, help="seconds for each number of cameras")
    parser.add_argument("--warm-up", type=float, default=20, help="seconds before the memory is first read")
    parser.add_argument("--soak", type=float, default=600, help="seconds of watching the memory; 0 skips it")
    parser.add_argument("--no-motion", action="store_true")
    parser.add_argument("--no-shrinking", action="store_true")
    options, data = parser.parse_args(), data_folder()
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # So that it cleans up.
    figures = run_cameras(data, options) if options.cameras else {}
    figures |= {} if options.no_motion else measure_motion(data)
    figures |= {} if options.no_shrinking else measure_shrinking(data)
    print(json.dumps(figures) if options.json else "\n".join(f"{key}: {value}" for key, value in figures.items()))


if __name__ == "__main__":
    main()
