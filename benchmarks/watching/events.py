"""Whether a real cluster finds the events that the model finds in every frame at full size, with no gate."""

import asyncio
import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import av

from benchmarks import people
from benchmarks.ingest import WATCHES, Timed, events_of, missed
from benchmarks.watching.arms import Up, stream
from benchmarks.watching.figures import FPS
from benchmarks.watching.footage import CAMERA_FPS, CARS, KEYFRAME_S, PEOPLE, Clip, load_clip, unread_s
from dualplane.inference.devices import choose_device
from dualplane.inference.model import Model
from dualplane.media.images.codec import DecodedImage
from dualplane.schemas.site.models import ModelOptions
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.results import OK, Result
from dualplane.vision.tracking.candidates import WEAK_SCORE
from tests.support.fakes.cameras import Publisher, RtspServer

SETTINGS = {"defaults": {}, "motion": {"motion": True}, "keyframes": {"motion": {"keyframes": True}}}
_STRIDE = CAMERA_FPS // FPS
_EMPTY_FRAMES = 2 * KEYFRAME_S * CAMERA_FPS
"""Nothing is in sight at the start of either clip."""
_CONNECT_S = 30.0


class _SinglePlay:
    """A camera that shows its empty scene, then its clip once when told to, and then the empty scene again."""

    def __init__(self, clip: Clip) -> None:
        self.clip, self.is_due, self.started_at = clip, False, None

    def __iter__(self) -> Iterator[tuple[bytes, int, bool]]:
        if not self.is_due:
            return iter(self.clip[:_EMPTY_FRAMES])
        self.is_due, self.started_at = False, time.time() + 1 / CAMERA_FPS
        return iter(self.clip)


def reference_events(data: Path, clip: Clip, regions: Mapping[str, Any]) -> list[list[Timed]]:
    """For each of the ways in which a third of the frames can be sampled."""
    options = ModelOptions(decoder="yolox", labels="coco", runtime="onnxruntime")
    model = Model(data / people.DETECTOR.source, options, choose_device("cpu"))
    decoder, results = av.CodecContext.create("h264", "r"), []
    decoder.thread_count = 1
    for number, frame in enumerate(each for packet, _, _ in clip for each in decoder.decode(av.Packet(packet))):
        found = model.infer(model.decode([DecodedImage.of(frame.to_ndarray(format="rgb24", threads=1))]), WEAK_SCORE)[0]
        where = {
            "stream": "default/reference",
            "run": "1",
            "seq": number // _STRIDE,
            "captured_at": number / CAMERA_FPS,
        }
        results.append(Result(status=OK, detections=found.detections, width=found.width, height=found.height, **where))
    spec = StreamSpec(model="detector", **regions)
    return [events_of(results[first::_STRIDE], spec) for first in range(_STRIDE)]


def certain(samplings: Sequence[Sequence[Timed]]) -> list[Timed]:
    """The events that every sampling finds. Which frames a live camera is sampled at is chance."""
    events, *others = samplings
    for other in others:
        lacking = missed(events, other)
        events = [each for each in events if each not in lacking]
    return list(events)


async def measure_events(data: Path, server: RtspServer, up: Up, names: Sequence[str]) -> dict[str, Any]:
    plays = {scene.video: _SinglePlay(load_clip(data, scene)) for scene in (CARS, PEOPLE)}
    cameras = [(video, name) for video in plays for name in names]
    specs = [stream(server.url(f"open-{video}"), **WATCHES[video], **SETTINGS[name]) for video, name in cameras]
    with contextlib.ExitStack() as stack:
        for video, play in plays.items():
            stack.enter_context(Publisher(server.url(f"open-{video}"), play, fps=CAMERA_FPS))
        async with up.with_streams(specs):
            if not await up.wait_for_frames(len(specs), after=0, limit_s=_CONNECT_S):
                raise up.failure("did not answer every camera")
            for play in plays.values():
                play.is_due = True
            await up.wait_for(lambda: all(play.started_at for play in plays.values()), _CONNECT_S)
            # Meanwhile, on the processor time that the cluster leaves.
            pool = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"), os.nice, (19,)))
            jobs = {video: pool.submit(reference_events, data, plays[video].clip, WATCHES[video]) for video in plays}
            end = max(play.started_at + len(play.clip) / CAMERA_FPS for play in plays.values()) + KEYFRAME_S
            behind_s = 0.0
            while time.time() < end:
                behind_s = max([behind_s, *unread_s(server, PEOPLE)])
                await asyncio.sleep(0.5)
            await up.wait_for_frames(len(specs), after=end, limit_s=_CONNECT_S)
        references = {video: await asyncio.wrap_future(job) for video, job in jobs.items()}
    found = {camera: [] for camera in cameras}
    for number, result in up.with_events:
        play = plays[cameras[number][0]]
        if 0 <= (at_s := result.captured_at - play.started_at) < len(play.clip) / CAMERA_FPS + KEYFRAME_S:
            found[cameras[number]] += [(at_s, event) for event in result.events]
    answered = dict.fromkeys(names, 1.0)  # The least of its cameras.
    for number, (video, name) in enumerate(cameras):
        start, seconds = plays[video].started_at, len(plays[video].clip) / CAMERA_FPS
        frames = [each for each in up.answers() if each.camera == number and 0 <= each.captured_at - start < seconds]
        answered[name] = min(answered[name], round(len(frames) / (FPS * seconds), 3))
    # On a machine that is too busy the readers fall behind, and events that come late count as missed.
    return _figures(references, found, answered) | {"events_readers_behind_s": round(behind_s, 1)}


def _listed(video: str, events: Sequence[Timed]) -> list[str]:
    return [f"{video}: {event.type} at {at_s:.1f} s" for at_s, event in events]


def _figures(
    references: Mapping[str, list[list[Timed]]],
    found: Mapping[tuple[str, str], list[Timed]],
    answered: Mapping[str, float],
) -> dict[str, Any]:
    wanted = {video: certain(samplings) for video, samplings in references.items()}
    events: dict[str, Any] = {
        "reference": sum(map(len, wanted.values())),
        "reference_by_sampling": [sum(len(each[n]) for each in references.values()) for n in range(_STRIDE)],
    }
    for name in answered:
        events[name] = {
            "found": sum(len(found[video, name]) for video in wanted),
            "missed": [text for video in wanted for text in _listed(video, missed(wanted[video], found[video, name]))],
            "added": [text for video in wanted for text in _listed(video, missed(found[video, name], wanted[video]))],
            "answered": answered[name],
        }
    counts = {name: len(events[name]["missed"]) for name in answered}
    return {f"events_missed_{name}".removesuffix("_defaults"): count for name, count in counts.items()} | {
        "events": events
    }
