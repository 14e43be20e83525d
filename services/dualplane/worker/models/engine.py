"""Fetches models, and runs them in threads beside the event loop. ONNX Runtime and the JPEG decoder release the GIL."""

import asyncio
import math
import ssl
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Protocol

import httpx

from dualplane.inference.devices import Device
from dualplane.inference.files.cache import AROUND_WAITS
from dualplane.inference.gpu.health import read_health
from dualplane.inference.gpu.timing import thread_gpu_s
from dualplane.inference.model import DecodedBatch, Model, Prediction, sample_jpeg
from dualplane.inference.probe import DeviceProbe
from dualplane.inference.profiles.process import measure
from dualplane.inference.runtimes.openvino_library import installed_runtimes
from dualplane.media.images.codec import DecodedImage
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.schemas.control.heartbeat import DeviceHealth, DeviceReport
from dualplane.schemas.errors import InvalidInput, NotFound, Unauthorized, Unavailable
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.records.profiles import Measurement
from dualplane.vision.preprocessing import Preprocessor, ResizedImage
from dualplane.worker.models.watchdog import Watching

_STALL_TIMEOUT_S = 30.0
_GPU_TIMINGS = 3


class ModelCache:
    """Model files on the worker's disk, by hash. Each is fetched from the gateway once, however many devices ask."""

    def __init__(self, folder: ModelFolder, url: str, token: str, tls: ssl.SSLContext | None = None) -> None:
        self._folder = folder
        self._url = url.rstrip("/")
        self._token = token
        self._tls = tls
        self._fetching: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def fetch(self, sha256: str) -> Path:
        async with self._fetching[sha256]:
            if not self._folder.path(sha256).exists():
                try:
                    await self._download(sha256)
                except (httpx.HTTPError, httpx.InvalidURL, InvalidInput) as error:
                    raise Unavailable(
                        f"cannot download the model from {self._url} ({error or 'no answer'}); "
                        "check the gateway and DUALPLANE_FILES_URL"
                    ) from None
        return self._folder.path(sha256)

    async def _download(self, sha256: str) -> None:
        headers = {"Authorization": f"Bearer {self._token}"}
        async with (
            httpx.AsyncClient(timeout=_STALL_TIMEOUT_S, verify=self._tls or True, trust_env=False) as http,
            http.stream("GET", f"{self._url}/v1/model-files/{sha256}", headers=headers) as response,
        ):
            if response.status_code == httpx.codes.NOT_FOUND:
                raise NotFound("the gateway has lost the model's file; apply the site file again")
            if response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
                raise Unauthorized("the gateway refused DUALPLANE_FILES_TOKEN; give both the same one")
            response.raise_for_status()
            await self._folder.receive(sha256, response.aiter_bytes())


class RunnableModel(Protocol):
    """What stages use of `inference.model.Model`, and so what the simulator stands in for. Its methods block."""

    max_batch: int
    decoder_name: str
    preprocessor: Preprocessor

    def decode(self, images: Sequence[bytes | ResizedImage], keep: Container[int], extra_s: float) -> DecodedBatch: ...

    def infer(
        self, batch: DecodedBatch, min_score: float | None, least_shown: float = 0.0
    ) -> dict[int, Prediction]: ...

    def predict_decoded(self, images: Sequence[DecodedImage | ResizedImage]) -> Iterator[Prediction]: ...


class WarmModel(NamedTuple):
    """A model that is ready on a device, with one frame's time in its warm-up."""

    model: RunnableModel
    frame_s: float
    memory_bytes: int | None = None
    gpu_s: float = 0.0
    """The part of `frame_s` that is a GPU's own time."""


class Engine(Protocol):
    """One device. Anything that runs on it raises `DeviceError` once it has a fault."""

    device: DeviceReport

    async def fetch(self, record: ModelRecord) -> None:
        """Raises `Unavailable` when it is worth trying again soon."""

    async def load(self, record: ModelRecord, watching: Watching) -> WarmModel:
        """Is watched only while it works, and not while it waits for other loads."""

    async def run(self, work: Callable[[], None]) -> None:
        """Calls `work` in one of the slots."""

    def clock(self) -> float:
        """For timing the steps of such work."""

    async def measure(self, record: ModelRecord) -> Measurement:
        """Times a model that was fetched, for its profile. It keeps a deadline of its own."""

    async def read_health(self) -> DeviceHealth: ...

    async def probe(self) -> None:
        """Runs a real inference in one of the slots, or raises."""

    async def close(self) -> None: ...


class OnnxEngine:
    """Runs ONNX models. A slot is a thread that takes a batch through all of its stages.

    On a CPU that gives more frames a second than any split of one frame. On a GPU, some slots decode and copy
    while another's batch is computed.
    """

    def __init__(self, device: Device, slots: int, cache: ModelCache) -> None:
        runtimes = installed_runtimes() if device.kind == "cpu" else ()
        self.device = DeviceReport(id=device.id, name=device.name, slots=slots, runtimes=runtimes)
        self._device = device
        self._cache = cache
        self._probe: DeviceProbe | None = None
        self._slots = ThreadPoolExecutor(slots, thread_name_prefix="slot")
        # One at a time, so that no warm-up is timed beside another load.
        self._loader = ThreadPoolExecutor(1, thread_name_prefix="loader")
        self._health_reader = ThreadPoolExecutor(1, thread_name_prefix="health")

    async def fetch(self, record: ModelRecord) -> None:
        await self._cache.fetch(record.sha256)

    async def load(self, record: ModelRecord, watching: Watching) -> WarmModel:
        path = await self._cache.fetch(record.sha256)

        def load_and_warm() -> WarmModel:
            with watching() as watch:
                AROUND_WAITS.set(watch.paused)
                before = read_health(self._device).memory_used_bytes
                model = Model(path, record.options, self._device, threads=1, slots=self.device.slots)
                warm_s, after = model.warm_up(), read_health(self._device).memory_used_bytes
                memory_bytes = None if before is None or after is None else max(after - before, 0)
                return WarmModel(model, warm_s, memory_bytes, 0.0 if self._device.kind == "cpu" else _gpu_s(model))

        return await asyncio.get_running_loop().run_in_executor(self._loader, load_and_warm)

    async def run(self, work: Callable[[], None]) -> None:
        await asyncio.get_running_loop().run_in_executor(self._slots, work)

    def clock(self) -> float:
        return time.perf_counter()

    async def measure(self, record: ModelRecord) -> Measurement:
        return await measure(await self._cache.fetch(record.sha256), record.options, self._device)

    async def read_health(self) -> DeviceHealth:
        return await asyncio.get_running_loop().run_in_executor(self._health_reader, read_health, self._device)

    async def probe(self) -> None:
        def run() -> None:
            self._probe = self._probe or DeviceProbe(self._device)
            self._probe.run()

        await self.run(run)

    async def close(self) -> None:
        for threads in (self._slots, self._loader, self._health_reader):
            threads.shutdown(wait=False, cancel_futures=True)


def _gpu_s(model: RunnableModel) -> float:
    batch, times_s = model.decode([sample_jpeg()], (), math.inf), []
    for _ in range(_GPU_TIMINGS):
        before_s = thread_gpu_s()
        model.infer(batch, None)
        times_s.append(thread_gpu_s() - before_s)
    return statistics.median(times_s)
