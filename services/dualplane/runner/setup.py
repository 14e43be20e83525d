"""Puts a runner together from its settings and from what its box has."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

import httpx

from dualplane.inference.devices import choose_device, pick_devices
from dualplane.inference.gpu.nvml import Gpu, find_gpus
from dualplane.runner.docker_engine import DockerEngine, connect, size_of_box
from dualplane.runner.guard import make_guard_image
from dualplane.runner.service import OfferedResources, Runner
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.control.plane import ControlPlane
from dualplane.runtime.net.tls import client_context
from dualplane.runtime.service.settings import Settings
from dualplane.schemas.control.heartbeat import DeviceReport
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.limits import MIB


def offered_resources(settings: Settings, cores: int, memory_bytes: int, gpus: Sequence[Gpu]) -> OfferedResources:
    """A job brings its own CUDA, so the runner needs nothing but the driver."""
    if (settings.threads or 0) > cores:
        raise InvalidInput(f"Docker has only {cores} cores; lower DUALPLANE_THREADS")
    if (settings.job_memory or 0) > memory_bytes:
        raise InvalidInput(f"Docker has only {memory_bytes // MIB} MiB; lower DUALPLANE_JOB_MEMORY")
    cpu = choose_device("cpu")
    # Under `up` it shares this setting with the workers, and jobs get only NVIDIA's GPUs.
    entries = [entry for entry in settings.device.split(",") if not entry.strip().startswith("intel")] or ["cpu"]
    picked = pick_devices(",".join(entries).replace("tensorrt", "cuda"), cpu, gpus, lambda _: None)
    cards = [device for device in picked if device != cpu]
    devices = [
        DeviceReport(id=cpu.id, name=cpu.name, slots=settings.threads or cores),
        *(DeviceReport(id=card.id, name=card.name, slots=1) for card in cards),
    ]
    return OfferedResources(devices, settings.job_memory or memory_bytes // 2, {card.id: card.uuid for card in cards})


@contextlib.asynccontextmanager
async def docker_runner(settings: Settings, control: ControlPlane) -> AsyncIterator[Runner]:
    # It finds its containers by its name, so that must outlast its own container.
    name = settings.name if "name" in settings.model_fields_set else settings.box or settings.name
    async with _gateway(settings) as gateway:
        with contextlib.closing(await connect()) as api:
            gpus = [] if settings.device.strip() == "cpu" else await asyncio.to_thread(find_gpus)
            resources = offered_resources(settings, *await size_of_box(api), gpus)
            guard_image = await asyncio.to_thread(make_guard_image)
            engine = DockerEngine(api, name, resources.gpu_uuids, guard_image, networked=settings.job_network)
            yield Runner(name, control, engine, gateway, resources, settings.job_grace, Keys.of("runner", settings))


def _gateway(settings: Settings) -> httpx.AsyncClient:
    try:
        return httpx.AsyncClient(
            base_url=settings.required("files_url"),
            headers={"Authorization": f"Bearer {settings.required('files_token').strip()}"},
            verify=client_context(settings.tls_ca) or True,
            trust_env=False,
        )
    except httpx.InvalidURL:
        raise InvalidInput("DUALPLANE_FILES_URL is no address; write it as http://HOST:PORT") from None
