"""Checks a GPU's answers against the CPU's, and measures a worker's frames a second on it beside a bare loop's.

    python -m benchmarks.gpu [--json] [--device cuda] [--model FILE.onnx] [--fp16]

It needs no root, broker or download. It exits with 1 if there is no GPU, or if the answers differ.
"""

import argparse
import asyncio
import contextlib
import hashlib
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import uvloop
from pydantic import ValidationError

from benchmarks.serving.figures import rate_fps
from benchmarks.serving.random_model import write_random_resnet
from dualplane.cli.terminal import say
from dualplane.inference.devices import Device, choose_device, share_cores, usable_cores
from dualplane.inference.errors import DeviceError
from dualplane.inference.model import Model
from dualplane.inference.quantize.report import agreement
from dualplane.inference.sources import fetch_model
from dualplane.media.files.reader import demo_clip, read_frames
from dualplane.media.images.codec import decode_image, encode_jpeg, resize
from dualplane.policy.batching.throughput import frames_per_s
from dualplane.runtime.control.store import Store
from dualplane.runtime.delivery.producer import DirectRunManager, Producer
from dualplane.runtime.delivery.subscriber import Subscriber
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.runtime.memory.control import MemoryControlPlane, MemoryNats
from dualplane.runtime.memory.data import MemoryBroker, MemoryDataPlane
from dualplane.runtime.net.addresses import DEFAULT_BROKER
from dualplane.runtime.service.settings import Settings
from dualplane.scheduler.service import Scheduler
from dualplane.schemas.api.bodies import Feed
from dualplane.schemas.errors import DualplaneError, one_line
from dualplane.schemas.records.cluster import ModelRecord, StreamRecord
from dualplane.schemas.site.models import ModelOptions
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.queues import Queue, durable_queue, frame_queue
from dualplane.schemas.wire.results import Result
from dualplane.worker.models.engine import ModelCache, OnnxEngine
from dualplane.worker.service import Worker

PICTURES = 32
FRAME_SIZE = (640, 360)
CHECKED_BATCHES = (1, 2, 3, 5, 8, 13, 32)
"""Between them they use each size that a GPU runs, with padding and in parts."""
BARE_BATCHES = (1, 4, 16, 32)
MOST_ERROR = 0.1
"""Of what the pictures change in the outputs. Answers that were mixed up would come to about 1."""
LEAST_AGREEMENT = 0.9
SORTING_DECODERS = ("end2end", "rtdetr")
"""Their models sort their own boxes, so rounding reorders the outputs, and only the detections can be compared."""
STREAMS_FOR_EACH_SLOT = 4
UNANSWERED = 16
"""For each stream, so that each slot has a full batch waiting behind the one that it runs."""
RAMP = 0.25
"""Each turn runs this much longer, and its start is not counted."""
LOAD_LIMIT_S, PATIENCE_S = 900.0, 120.0


def pictures() -> list[bytes]:
    """From all over the demo's clip."""
    frames = [decode_image(each.image) for each in read_frames(demo_clip(), 4)]
    return [encode_jpeg(resize(frame, *FRAME_SIZE)) for frame in frames[:PICTURES]]


def output_error(model: Model, on_cpu: Model, images: Sequence[bytes]) -> float:
    """The worst of any output and batch size, against the CPU's outputs for each picture alone."""
    wanted = [np.concatenate(rows) for rows in zip(*(on_cpu.raw_outputs([image]) for image in images), strict=True)]
    errors = []
    for count in CHECKED_BATCHES:
        runs = model.raw_outputs(images[:count])
        for at, rows in enumerate(wanted):
            spread = np.abs(rows - rows.mean(axis=0)).mean() + 1e-6 * np.abs(rows).mean() + 1e-12
            errors.append(np.abs(np.concatenate(runs[at :: len(wanted)]) - rows[:count]).mean() / spread)
    return float(np.max(errors))


def bare_fps(model: Model, images: Sequence[bytes], slots: int, batch: int, seconds: float) -> float:
    """As many threads as the worker has, each decoding and running full batches of frames from memory."""

    def loop(_: int) -> float:
        frames, started_s, done = itertools.cycle(images), time.monotonic(), 0
        while (taken_s := time.monotonic() - started_s) < seconds:
            done += len(model.predict(list(itertools.islice(frames, batch))).items)
        return done / taken_s

    with ThreadPoolExecutor(slots) as threads:
        return sum(threads.map(loop, range(slots)))


class WorkerArm:
    """The real scheduler and worker, with lossless streams and a subscriber, on the in-memory planes."""

    def __init__(self, images: Sequence[bytes], engine: OnnxEngine, model: ModelRecord) -> None:
        self.results: dict[int, Result] = {}
        """The latest for each picture."""
        self._images, self._engine, self._model = images, engine, model
        self._nats, self._broker = MemoryNats(), MemoryBroker()
        self._names = [f"default/{number}" for number in range(STREAMS_FOR_EACH_SLOT * engine.device.slots)]

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        operator, for_scheduler, for_worker = planes = [MemoryControlPlane(self._nats) for _ in range(3)]
        for plane in planes:
            await plane.connect()
        await self._broker.add_tenant("default")
        await self._broker.declare(results := durable_queue("default/benchmark", "default/*"))
        await (store := Store(operator)).put(self._model)
        self._producers = []
        for name in self._names:
            await self._broker.declare(queue := frame_queue(name, "lossless"))
            await store.put(StreamRecord(name=name, spec=StreamSpec(model=self._model.name, delivery="lossless")))
            self._producers.append(Producer(name, queue, data := self._data(), DirectRunManager(name, queue, data)))
        await store.announce()
        self._subscriber = Subscriber("default/*", [Feed(queue=results)], self._data(), _stays)
        self._worker = Worker(Settings.model_construct(name="worker"), for_worker, self._data(), [self._engine])
        services = [asyncio.create_task(each.run()) for each in (Scheduler("scheduler", for_scheduler), self._worker)]
        try:
            await self._until_streams_run(services)
            for each in (self._subscriber, *self._producers):
                await each.open()
            yield
            await self._subscriber.close()
        finally:
            for service in services:
                service.cancel()
            await asyncio.wait(services)
            await self._engine.close()

    def estimated_fps(self) -> float:
        """What admission would now take the device to be capable of."""
        [timing] = self._worker.heartbeat().models[0].devices.values()
        return frames_per_s(self._engine.device.slots, timing.service_s, timing.gpu_s or 0.0)

    async def fps(self, seconds: float) -> float:
        """Sends a frame for each that is answered, and at the end waits for them all."""
        producers, answered_s = {each.stream: each for each in self._producers}, list[float]()
        since_s, unanswered = time.monotonic(), UNANSWERED * len(producers)
        async with asyncio.timeout(seconds + PATIENCE_S):
            for producer in self._producers * UNANSWERED:
                await self._send(producer)
            async for result in self._subscriber:
                if result.status != "ok":
                    raise DualplaneError(f"the worker answered {result.status}: {result.reason}")
                self.results[self._picture(result.stream, result.seq)] = result
                # A slow model gets as long as it needs to answer those that were sent first.
                if time.monotonic() < since_s + (1 + RAMP) * seconds or len(answered_s) < unanswered:
                    answered_s.append(time.monotonic())
                    await self._send(producers[result.stream])
                elif not (unanswered := unanswered - 1):
                    break
        return rate_fps(answered_s, since_s + RAMP * (answered_s[-1] - since_s), answered_s[-1])

    async def _send(self, producer: Producer) -> None:
        await producer.send(self._images[self._picture(producer.stream, producer.sent)])

    def _picture(self, stream: str, seq: int) -> int:
        return (seq + UNANSWERED * int(stream.partition("/")[2])) % len(self._images)

    def _data(self) -> dict[str, MemoryDataPlane]:
        return {DEFAULT_BROKER: MemoryDataPlane(self._broker)}

    async def _until_streams_run(self, services: Sequence[asyncio.Task[None]]) -> None:
        async with asyncio.timeout(LOAD_LIMIT_S):
            while [each.state for each in self._worker.heartbeat().streams] != ["running"] * len(self._names):
                for model in self._worker.heartbeat().models:
                    if model.state == "failed":
                        raise DualplaneError(f"the worker cannot load the model: {model.reason}")
                for ended in (await asyncio.wait(services, timeout=0.05))[0]:
                    ended.result()


async def _stays(queue: Queue) -> Queue:
    return queue


def engine_with(path: Path, options: ModelOptions, device: Device, folder: Path) -> tuple[OnnxEngine, ModelRecord]:
    """The model is put into the worker's cache, so that it asks no gateway."""
    sha256, files = hashlib.sha256(path.read_bytes()).hexdigest(), ModelFolder(folder)
    files.path(sha256).parent.mkdir()
    files.path(sha256).symlink_to(path.absolute())
    engine = OnnxEngine(device, share_cores([device], usable_cores())[device], ModelCache(files, "", ""))
    return engine, ModelRecord(name="model", source=path.name, sha256=sha256, options=options)


async def measure(device: Device, flags: argparse.Namespace, folder: Path) -> dict[str, Any]:
    images = pictures()
    options = ModelOptions(size=flags.size, decoder=flags.decoder, fp16=flags.fp16)
    path = fetch_model(flags.model) if flags.model else write_random_resnet(folder / "random.onnx", options, images)
    say(f"Loading {path.name} on {device.id} ({device.name}), and comparing it with the CPU...")
    on_cpu, model = Model(path, options, choose_device("cpu")), Model(path, options, device)
    model.warm_up()
    error, wanted = output_error(model, on_cpu, images), on_cpu.predict(images).items
    engine, record = engine_with(path, options, device, folder)
    arm, slots = WorkerArm(images, engine, record), engine.device.slots

    batches = {min(batch, model.max_batch) for batch in BARE_BATCHES}
    batch = max(batches, key=lambda batch: bare_fps(model, images, slots, batch, flags.seconds / 2))
    turns = {
        "worker": lambda: arm.fps(flags.seconds),
        "bare": lambda: asyncio.to_thread(bare_fps, model, images, slots, batch, flags.seconds),
    }
    rates: dict[str, list[float]] = {name: [] for name in turns}
    async with arm.running():
        estimated_idle_fps = arm.estimated_fps()
        for number in range(flags.rounds):
            for name in list(turns)[:: -1 if number % 2 else 1]:
                rates[name].append(await turns[name]())
                say(f"{name}: {rates[name][-1]:.1f} frames/s")
        estimated_busy_fps = arm.estimated_fps()

    share, measure_name = agreement([(wanted[picture], result) for picture, result in arm.results.items()])
    is_close = error <= MOST_ERROR or model.decoder_name in SORTING_DECODERS
    return {
        "device": device.id,
        "device_name": device.name,
        "model": path.name if flags.model else "ResNet-18 with random weights",
        "fp16": flags.fp16,
        "slots": slots,
        "max_batch": model.max_batch,
        "agrees_with_cpu": is_close and (share is None or share >= LEAST_AGREEMENT),
        "output_error": round(error, 5),
        "result_agreement": share and round(share, 3),
        "result_agreement_by": measure_name,
        "worker_fps": round(statistics.median(rates["worker"]), 1),
        "bare_fps": round(statistics.median(rates["bare"]), 1),
        "share_of_bare": round(statistics.median(a / b for a, b in zip(*rates.values(), strict=True)), 3),
        "bare_batch": batch,
        "estimated_idle_fps": round(estimated_idle_fps, 1),
        "estimated_busy_fps": round(estimated_busy_fps, 1),
    }


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, tensorrt, tensorrt:N, or cpu")
    parser.add_argument("--model", help="an ONNX file; by default a ResNet-18 with random weights is built")
    parser.add_argument("--size", help="the input's side, for a model that leaves it open")
    parser.add_argument("--decoder", help="for a model whose decoder is not found by itself")
    parser.add_argument("--fp16", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3.0, help="for each arm in each round")
    flags = parser.parse_args(words)
    if flags.rounds < 1 or not flags.seconds > 0:
        parser.error("--rounds and --seconds must be above 0")
    try:
        device = choose_device(flags.device)
    except DeviceError as error:
        sys.exit(f"Nothing was measured: {error} (`--device cpu` runs the same steps without a GPU).")
    try:
        with tempfile.TemporaryDirectory(prefix="dualplane-gpu-") as folder:
            figures = uvloop.run(measure(device, flags, Path(folder)))
    except TimeoutError:
        sys.exit("Nothing was measured: the worker did not answer in time; try a smaller model, or a smaller --size.")
    except (DualplaneError, ValidationError) as error:
        sys.exit(f"Nothing was measured: {one_line(error)}")
    print(json.dumps(figures) if flags.json else "\n".join(f"{key:21} {value}" for key, value in figures.items()))
    if not figures["agrees_with_cpu"]:
        sys.exit(f"The answers of {device.id} differ from the CPU's by more than rounding explains.")


if __name__ == "__main__":
    main()
