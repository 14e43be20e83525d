"""Puts a runner together from its settings."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import httpx

from dualplane.inference.gpu.nvml import find_gpus
from dualplane.runner.docker_engine import DockerEngine, connect, size_of_box
from dualplane.runner.guard import make_guard_image
from dualplane.runner.resources import offered_resources
from dualplane.runner.service import Runner
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.control.plane import ControlPlane
from dualplane.runtime.net.tls import client_context
from dualplane.runtime.service.settings import Settings
from dualplane.schemas.errors import InvalidInput


@contextlib.asynccontextmanager
async def docker_runner(settings: Settings, control: ControlPlane) -> AsyncIterator[Runner]:
    # It finds its containers by its name, so that must outlast its own container.
    name = settings.name if "name" in settings.model_fields_set else settings.box or settings.name
    async with _gateway(settings) as gateway:
        with contextlib.closing(await connect()) as api:
            gpus = [] if settings.device.strip() == "cpu" else await asyncio.to_thread(find_gpus)
            offer = offered_resources(settings, *await size_of_box(api), gpus)
            guard_image = await asyncio.to_thread(make_guard_image)
            engine = DockerEngine(api, name, offer.gpu_uuids, guard_image, networked=settings.job_network)
            yield Runner(name, control, engine, gateway, offer, settings.job_grace, Keys.of("runner", settings))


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
