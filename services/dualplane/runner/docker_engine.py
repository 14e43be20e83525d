"""The container engine that is Docker. Its SDK blocks, so each call runs in a thread."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from http import HTTPStatus
from signal import SIGTERM
from typing import Any, Literal, TypeVar

import anyio.to_thread
from docker.client import from_env
from docker.errors import APIError, DockerException, InvalidRepository
from pydantic import ValidationError
from urllib3.exceptions import HTTPError

from dualplane.runner import confinement, guard
from dualplane.runner.engine import Container, Deadlines
from dualplane.schemas.control.jobs import JobAssignment
from dualplane.schemas.errors import InvalidInput, Refused, Unavailable
from dualplane.schemas.limits import MIB

log = logging.getLogger(__name__)

_CALL_TIMEOUT_S = 60
_FAILURES = (DockerException, HTTPError, OSError)
_GATHER_S = 0.25
_MOST_CHARACTERS = 300
_PING_TIMEOUT_S = 5.0
_PULL_STALL_S = 600.0
_PULL_LIMIT_S = 7200.0
_GUARD_POLLS, _GUARD_POLL_S = 40, 0.05
_LIMITS = ("MemoryLimit", "CpuCfsQuota", "PidsLimit")

T = TypeVar("T")


class DockerError(Unavailable):
    """Docker answered with an error. Only the caller knows whether that is final."""

    def __init__(self, status: int | None, explanation: object) -> None:
        self.status = status
        self.explanation = "".join(filter(str.isprintable, " ".join(str(explanation).split())))[:_MOST_CHARACTERS]
        super().__init__(f"Docker answers {self.explanation!r}; see its log")


async def call(work: Callable[[], T], timeout_s: float = _CALL_TIMEOUT_S) -> T:
    try:
        async with asyncio.timeout(timeout_s):
            # AnyIO's threads, unlike asyncio's, do not hold up the end of the process.
            return await anyio.to_thread.run_sync(work, abandon_on_cancel=True)
    except APIError as error:
        raise DockerError(error.status_code, error.explanation) from None
    except _FAILURES as error:
        raise _unreachable(error) from None


async def _read_in_pieces(stream: Any) -> AsyncGenerator[bytes, None]:
    """Docker gives a line at a time, and a job may be silent for days, so each stream has a thread of its own."""
    buffer, changed, closed = bytearray(), threading.Condition(), threading.Event()
    failures: list[Exception] = []

    def read() -> None:
        try:
            for line in stream:
                with changed:
                    changed.wait_for(lambda: len(buffer) < MIB or closed.is_set())
                    if closed.is_set():
                        return
                    buffer.extend(line)
        except _FAILURES as error:
            failures.append(error)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        pause_s = _GATHER_S / 16
        while reader.is_alive() or buffer:
            if len(buffer) < MIB:
                await asyncio.sleep(pause_s := min(2 * pause_s, _GATHER_S))
            with changed:
                piece = bytes(buffer[:MIB])
                del buffer[:MIB]
                changed.notify()
            if len(piece) == MIB:
                pause_s = _GATHER_S / 16
            if piece:
                yield piece
        if failures:
            raise _unreachable(failures[0])
    finally:
        with changed:
            closed.set()
            changed.notify()
        with contextlib.suppress(*_FAILURES):
            stream.close()


def _unreachable(error: BaseException) -> Unavailable:
    while inner := error.__cause__ or error.__context__:
        error = inner
    cause = (error.strerror if isinstance(error, OSError) else None) or str(error) or "no answer"
    return Unavailable(f"cannot reach Docker ({cause}); check that it runs, its socket and DOCKER_HOST")


async def connect() -> Any:
    """To the engine that DOCKER_HOST names, or else to the system's."""
    return await call(lambda: from_env(version="auto", timeout=_CALL_TIMEOUT_S).api)


async def size_of_box(api: Any) -> tuple[int, int]:
    """Its cores, and its memory in bytes."""
    info = await call(api.info)
    # Docker would drop such a limit with a mere warning.
    if missing := [limit for limit in _LIMITS if not info.get(limit)]:
        raise InvalidInput(f"this Docker cannot enforce {missing[0]}; enable the cgroups cpu, memory and pids for it")
    return info["NCPU"], info["MemTotal"]


@dataclass
class DockerEngine:
    """Runs each job in a container beside its guard, through Docker's API."""

    api: Any
    runner: str
    gpu_uuids: Mapping[str, str]
    guard_image: guard.GuardImage
    networked: bool
    _importing: asyncio.Lock = field(default_factory=asyncio.Lock)
    _making_network: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def ping(self) -> None:
        await call(self.api.ping, _PING_TIMEOUT_S)

    async def assignments(self) -> list[JobAssignment]:
        ours, found = {"label": f"{confinement.RUNNER_LABEL}={self.runner}"}, {}
        for each in await call(lambda: self.api.containers(all=True, filters=ours)):
            try:
                assignment = JobAssignment.model_validate_json(each["Labels"].get(confinement.ASSIGNMENT_LABEL, ""))
            except ValidationError:
                log.error("the container %.12s has an unreadable label, and is left alone", each["Id"])
            else:
                found[self._name(assignment)] = assignment
        for name in list(found):
            if await self._state(name) is None:  # Only its guard is there: a runner died while it made or removed them.
                await self.remove(found.pop(name))
        return list(found.values())

    async def inspect(self, assignment: JobAssignment) -> Container | None:
        if (state := await self._state(self._name(assignment))) is None:
            return None
        if (seen := _container(state)).state == "running":
            return seen
        seen = seen._replace(was_signalled=await self._is_marked(assignment))
        if (its_guard := await self._state(self._guard(assignment))) is None:
            return seen._replace(guard="killed")
        if (guarding := _container(its_guard)).state != "ended":
            return seen
        return seen._replace(guard=guard.ENDINGS.get(its_guard["ExitCode"], "killed"), guard_ended_at=guarding.ended_at)

    async def fetch(self, image: str) -> None:
        with _refusing(f"cannot pull {image}", "check its name, or pull it by hand on the runner's box"):
            with _ignoring(HTTPStatus.NOT_FOUND):
                await call(lambda: self.api.inspect_image(image))
                return
            try:
                async with asyncio.timeout(_PULL_LIMIT_S):
                    await self._pull(image)
            except TimeoutError:
                raise DockerError(None, f"it took over {_PULL_LIMIT_S / 3600:g} hours") from None

    async def create(self, assignment: JobAssignment) -> None:
        with _refusing("cannot make its container", "check its image, command and limits"):
            image = await call(lambda: self.api.inspect_image(assignment.work.image))
            volumes = (image.get("Config") or {}).get("Volumes") or ()
            config = confinement.container_config(
                self.runner, assignment, self.gpu_uuids, volumes, networked=self.networked
            )
            if self.networked:
                await self._make_network()
            await self._make_guard(assignment)
            await self._make(self._name(assignment), config)

    async def renew(self, assignment: JobAssignment, deadlines: Callable[[], Deadlines]) -> None:
        name = self._guard(assignment)
        if (state := await self._state(name)) is None or _container(state).state == "ended":
            return
        if not state["Running"]:
            with _refusing("cannot start its guard", "run the runner on the box that Docker runs on"):
                await call(lambda: self.api.start(name))
        # In this order: the guard's clock is then no earlier than what was read, so any delay shortens the lease.
        uptime_s = await self._read_clock(name)
        archive = guard.deadlines_archive(uptime_s, deadlines())
        await call(lambda: self.api.put_archive(name, "/", archive))

    async def start(self, assignment: JobAssignment) -> None:
        name, archive = self._name(assignment), confinement.data_folder_archive()
        suspect = "the NVIDIA Container Toolkit on its box" if assignment.attempt.gpus else "its image and command"
        with _refusing("cannot start its container", f"check {suspect}"):
            await call(lambda: self.api.put_archive(name, str(confinement.VOLUME_PATH), archive))
            await call(lambda: self.api.start(name))

    async def signal(self, assignment: JobAssignment, signal: Literal["SIGTERM", "SIGKILL"]) -> None:
        if signal == "SIGTERM" and await self._ignores_sigterm(assignment):
            return  # So if it exits in time, it has finished.
        was_marked, mark = await self._is_marked(assignment), self._mark(assignment)
        # First, or a runner that died in between would take the exit for the job's own.
        await call(lambda: self.api.create_volume(mark, labels={confinement.RUNNER_LABEL: self.runner}))
        with _ignoring(HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
            await call(lambda: self.api.kill(self._name(assignment), signal))
            return
        if not was_marked:
            await self._unmark(assignment)  # It had ended already.

    async def remove(self, assignment: JobAssignment) -> None:
        """The guard goes last, so that `assignments` finds what a crash leaves behind."""
        await self._remove(self._name(assignment))
        await self._unmark(assignment)
        await self._remove(self._guard(assignment))

    async def output(self, assignment: JobAssignment, *, follow: bool) -> AsyncGenerator[bytes, None]:
        with _ignoring(HTTPStatus.NOT_FOUND):
            stream = await call(lambda: self.api.logs(self._name(assignment), stream=True, follow=follow))
            async with contextlib.aclosing(_read_in_pieces(stream)) as pieces:
                async for piece in pieces:
                    yield piece

    def _name(self, assignment: JobAssignment) -> str:
        return confinement.name_of("job", self.runner, assignment)

    def _guard(self, assignment: JobAssignment) -> str:
        return confinement.name_of("guard", self.runner, assignment)

    def _mark(self, assignment: JobAssignment) -> str:
        return confinement.name_of("signalled", self.runner, assignment)

    async def _state(self, name: str) -> Any:
        with _ignoring(HTTPStatus.NOT_FOUND):
            return (await call(lambda: self.api.inspect_container(name)))["State"]
        return None

    async def _make(self, name: str, config: Mapping[str, Any]) -> None:
        try:
            await call(lambda: self.api.create_container_from_config(config, name))
        except DockerError as error:
            # An earlier call that timed out is still at work.
            raise Unavailable(str(error)) if error.status == HTTPStatus.CONFLICT else error from None

    async def _remove(self, name: str) -> None:
        with _ignoring(HTTPStatus.NOT_FOUND):
            await call(lambda: self.api.remove_container(name, v=True, force=True))

    async def _make_guard(self, assignment: JobAssignment) -> None:
        image = self.guard_image
        async with self._importing:
            if not await call(lambda: self.api.images(image.name, quiet=True)):
                await call(lambda: self.api.import_image_from_data(image.archive, guard.REPOSITORY, image.tag))
        if await self._state(name := self._guard(assignment)) is None:
            await self._make(name, guard.guard_config(image, confinement.labels(self.runner, assignment)))

    async def _read_clock(self, name: str) -> int:
        for _ in range(_GUARD_POLLS):
            if (line := (await call(lambda: self.api.logs(name, tail=1))).strip()).isdigit():
                return int(line)
            await asyncio.sleep(_GUARD_POLL_S)
        raise Unavailable(f"the container {name} prints nothing; see Docker's log")

    async def _ignores_sigterm(self, assignment: JobAssignment) -> bool:
        if state := await self._state(self._name(assignment)):
            with contextlib.suppress(DockerError):  # It has ended, or the box has no `ps`.
                listed = await call(lambda: self.api.top(self._name(assignment), "-o pid,ignored"))
                masks = (int(row[1], 16) for row in listed["Processes"] or () if int(row[0]) == state["Pid"])
                return any(mask >> (SIGTERM - 1) & 1 for mask in masks)
        return False

    async def _is_marked(self, assignment: JobAssignment) -> bool:
        with _ignoring(HTTPStatus.NOT_FOUND):
            await call(lambda: self.api.inspect_volume(self._mark(assignment)))
            return True
        return False

    async def _unmark(self, assignment: JobAssignment) -> None:
        with _ignoring(HTTPStatus.NOT_FOUND):
            await call(lambda: self.api.remove_volume(self._mark(assignment)))

    async def _pull(self, image: str) -> None:
        def begin() -> Any:
            try:
                return self.api.pull(image, stream=True, decode=True)
            except InvalidRepository as error:
                raise DockerError(None, error) from None

        progress = await call(begin, _PULL_STALL_S)
        while (latest := await call(lambda: next(progress, None), _PULL_STALL_S)) is not None:
            if "error" in latest:
                raise DockerError(None, latest["error"])

    async def _make_network(self) -> None:
        name, apart = confinement.NETWORK, {"com.docker.network.bridge.enable_icc": "false"}
        async with self._making_network:
            with _ignoring(HTTPStatus.CONFLICT):
                await call(lambda: self.api.create_network(name, "bridge", apart, check_duplicate=True))


def _container(state: Mapping[str, Any]) -> Container:
    started_at, ended_at = _unix_time(state["StartedAt"]), _unix_time(state["FinishedAt"])
    if state["Running"]:
        return Container("running", started_at)
    if started_at is None:
        # A command that cannot be run gets a shell's exit code. So can a start that fails for another reason.
        return Container("created", exit_code=state["ExitCode"] if "exec: " in state["Error"] else None)
    # Docker can stamp the end of a short job before its start.
    return Container("ended", started_at, ended_at and max(ended_at, started_at), state["ExitCode"], state["OOMKilled"])


def _unix_time(text: str) -> float | None:
    return None if text.startswith("0001-") else datetime.fromisoformat(text).timestamp()


@contextlib.contextmanager
def _ignoring(*statuses: int) -> Iterator[None]:
    try:
        yield
    except DockerError as error:
        if error.status not in statuses:
            raise


@contextlib.contextmanager
def _refusing(problem: str, fix: str) -> Iterator[None]:
    try:
        yield
    except DockerError as error:
        raise Refused(f"{problem} ({error.explanation}); {fix}") from None
