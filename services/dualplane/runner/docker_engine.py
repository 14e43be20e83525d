"""The engine that is Docker."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Iterator, Mapping
from datetime import datetime
from http import HTTPStatus
from typing import Any, Literal

from docker.client import from_env
from docker.errors import InvalidRepository
from pydantic import ValidationError

from dualplane.runner import confinement
from dualplane.runner.docker_calls import CALL_TIMEOUT_S, Rejection, call, gathered
from dualplane.runner.engine import Container
from dualplane.schemas.errors import InvalidInput, Refused, Unavailable
from dualplane.schemas.job_control import JobDuty

log = logging.getLogger(__name__)

_PING_TIMEOUT_S = 5.0
_PULL_STALL_S = 600.0
_PULL_LIMIT_S = 7200.0
_LIMITS = ("MemoryLimit", "CpuCfsQuota", "PidsLimit")


async def connect() -> Any:
    """To the engine that DOCKER_HOST names, or else to the system's."""
    return await call(lambda: from_env(version="auto", timeout=CALL_TIMEOUT_S).api)


async def size_of_box(api: Any) -> tuple[int, int]:
    """Its cores, and its memory in bytes."""
    info = await call(api.info)
    # Docker would drop such a limit with a mere warning.
    if missing := [limit for limit in _LIMITS if not info.get(limit)]:
        raise InvalidInput(f"this Docker cannot enforce {missing[0]}; enable the cgroups cpu, memory and pids for it")
    return info["NCPU"], info["MemTotal"]


class DockerEngine:
    def __init__(self, api: Any, runner: str, gpu_uuids: Mapping[str, str], *, networked: bool) -> None:
        self._api = api
        self._runner = runner
        self._gpu_uuids = gpu_uuids
        self._networked = networked
        self._making_network = asyncio.Lock()

    async def ping(self) -> None:
        await call(self._api.ping, _PING_TIMEOUT_S)

    async def duties(self) -> list[JobDuty]:
        ours, found = {"label": f"{confinement.RUNNER_LABEL}={self._runner}"}, []
        for each in await call(lambda: self._api.containers(all=True, filters=ours)):
            try:
                found.append(JobDuty.model_validate_json(each["Labels"].get(confinement.DUTY_LABEL, "")))
            except ValidationError:
                log.error("the container %.12s has an unreadable label, and is left alone", each["Id"])
        return found

    async def inspect(self, duty: JobDuty) -> Container | None:
        with _ignoring(HTTPStatus.NOT_FOUND):
            return _container((await call(lambda: self._api.inspect_container(self._name(duty))))["State"])
        return None

    async def fetch(self, image: str) -> None:
        with _refusing(f"cannot pull {image}", "check its name, or pull it by hand on the runner's box"):
            with _ignoring(HTTPStatus.NOT_FOUND):
                await call(lambda: self._api.inspect_image(image))
                return
            try:
                async with asyncio.timeout(_PULL_LIMIT_S):
                    await self._pull(image)
            except TimeoutError:
                raise Rejection(None, f"it took over {_PULL_LIMIT_S / 3600:g} hours") from None

    async def create(self, duty: JobDuty) -> None:
        with _refusing("cannot make its container", "check its image, command and limits"):
            image = await call(lambda: self._api.inspect_image(duty.work.image))
            volumes = (image.get("Config") or {}).get("Volumes") or ()
            config = confinement.container_config(
                self._runner, duty, self._gpu_uuids, volumes, networked=self._networked
            )
            if self._networked:
                await self._make_network()
            try:
                await call(lambda: self._api.create_container_from_config(config, self._name(duty)))
            except Rejection as error:
                # An earlier call that timed out is still at work.
                raise Unavailable(str(error)) if error.status == HTTPStatus.CONFLICT else error from None

    async def start(self, duty: JobDuty) -> None:
        name, archive = self._name(duty), confinement.data_folder_archive()
        fix = "check the NVIDIA Container Toolkit on its box" if duty.attempt.gpus else "check its image and command"
        with _refusing("cannot start its container", fix):
            await call(lambda: self._api.put_archive(name, str(confinement.VOLUME_PATH), archive))
            await call(lambda: self._api.start(name))

    async def signal(self, duty: JobDuty, signal: Literal["SIGTERM", "SIGKILL"]) -> None:
        with _ignoring(HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
            await call(lambda: self._api.kill(self._name(duty), signal))

    async def remove(self, duty: JobDuty) -> None:
        with _ignoring(HTTPStatus.NOT_FOUND):
            await call(lambda: self._api.remove_container(self._name(duty), v=True, force=True))

    async def output(self, duty: JobDuty, *, follow: bool) -> AsyncGenerator[bytes, None]:
        with _ignoring(HTTPStatus.NOT_FOUND):
            stream = await call(lambda: self._api.logs(self._name(duty), stream=True, follow=follow))
            async with contextlib.aclosing(gathered(stream)) as pieces:
                async for piece in pieces:
                    yield piece

    def _name(self, duty: JobDuty) -> str:
        return confinement.container_name(self._runner, duty)

    async def _pull(self, image: str) -> None:
        def begin() -> Any:
            try:
                return self._api.pull(image, stream=True, decode=True)
            except InvalidRepository as error:
                raise Rejection(None, error) from None

        news = await call(begin, _PULL_STALL_S)
        while (latest := await call(lambda: next(news, None), _PULL_STALL_S)) is not None:
            if "error" in latest:
                raise Rejection(None, latest["error"])

    async def _make_network(self) -> None:
        apart = {"com.docker.network.bridge.enable_icc": "false"}
        async with self._making_network:
            with _ignoring(HTTPStatus.CONFLICT):
                await call(lambda: self._api.create_network(confinement.NETWORK, "bridge", apart, check_duplicate=True))


def _container(state: Mapping[str, Any]) -> Container:
    started_at, ended_at = _unix_time(state["StartedAt"]), _unix_time(state["FinishedAt"])
    if state["Running"]:
        return Container("running", started_at)
    if started_at is None:
        return Container("created")
    # Docker can stamp the end of a short job before its start.
    return Container("ended", started_at, ended_at and max(ended_at, started_at), state["ExitCode"], state["OOMKilled"])


def _unix_time(text: str) -> float | None:
    return None if text.startswith("0001-") else datetime.fromisoformat(text).timestamp()


@contextlib.contextmanager
def _ignoring(*statuses: int) -> Iterator[None]:
    try:
        yield
    except Rejection as error:
        if error.status not in statuses:
            raise


@contextlib.contextmanager
def _refusing(problem: str, fix: str) -> Iterator[None]:
    try:
        yield
    except Rejection as error:
        raise Refused(f"{problem} ({error.explanation}); {fix}") from None
