"""A real runner on virtual time, with an engine in memory and the gateway's own rules for logs."""

import asyncio
import contextvars
import math
from collections import Counter
from dataclasses import dataclass, field

import httpx

from dualplane.gateway.jobs.files import JobFiles
from dualplane.runner.engine import Container
from dualplane.runner.service import OfferedResources, Runner
from dualplane.runtime.control.attempt_checks import answer_attempt_checks
from dualplane.runtime.control.plane import HEARTBEATS, inbox
from dualplane.runtime.control.store import Store
from dualplane.runtime.memory.control import MemoryControlPlane, MemoryNats
from dualplane.runtime.service.timing import now_s, wall_s
from dualplane.schemas.api.jobs import ContainerWork
from dualplane.schemas.codec import decode, encode
from dualplane.schemas.control.heartbeat import DeviceReport, Heartbeat
from dualplane.schemas.control.jobs import JobAssignment, JobAssignmentUpdate
from dualplane.schemas.errors import Refused, Unavailable
from dualplane.schemas.limits import MIB
from dualplane.schemas.records.jobs import Attempt, ImageRecord
from dualplane.simulator.cluster.loop import VirtualLoop
from tests.support.secrets import KEYS

GRACE_S = 10
OFFER = OfferedResources([DeviceReport(id="cpu", name="Xeon", slots=4)], 4096 * MIB, {})


def assignment(job="a", attempt=1, *, tenant="shop", gpus=(), image="team/train", **work):
    start = Attempt(number=attempt, started_at=0, runner="box", device="T4" if gpus else "cpu", gpus=gpus)
    return JobAssignment(job=job, tenant=tenant, attempt=start, work=ContainerWork(image=image, gpus=len(gpus), **work))


@dataclass
class MadeContainer:
    assignment: JobAssignment
    seen: Container = field(default_factory=lambda: Container("created"))
    output: bytes = b""
    obeys: bool = True
    code_when_told: int = 143
    pause_s: float = -math.inf
    expiry: object = None

    @property
    def state(self):
        return "paused" if self.seen.state == "running" and now_s() >= self.pause_s else self.seen.state

    def end(self, exit_code, *, ran_out_of_memory=False):
        self.seen = self.seen._replace(
            state="ended", ended_at=wall_s(), exit_code=exit_code, ran_out_of_memory=ran_out_of_memory
        )

    def end_guard(self, how, exit_code):
        if self.seen.state == "running":
            self.end(exit_code)
        if self.seen.guard == "alive":
            self.seen = self.seen._replace(guard=how, guard_ended_at=wall_s())


def _key(assignment):
    return assignment.job, assignment.attempt.number


class MemoryEngine:
    def __init__(self):
        self.made, self.starts, self.signals = {}, Counter(), []
        self.pull_s, self.is_up, self.loses_answers, self.refusals = 0, True, False, {}
        self.start_s, self.before_signal = 0, lambda: None

    def restart(self, exit_code):
        for made in self.made.values():
            made.end_guard("killed", exit_code)

    async def ping(self):
        await asyncio.sleep(0.01)
        if not self.is_up:
            raise Unavailable("cannot reach Docker")

    async def assignments(self):
        await self.ping()
        return [each.assignment for each in self.made.values()]

    async def inspect(self, assignment):
        await self.ping()
        return self.made[_key(assignment)].seen if _key(assignment) in self.made else None

    async def fetch(self, image):
        await asyncio.sleep(self.pull_s)
        await self._attempt("fetch")

    async def create(self, assignment):
        await self._attempt("create")
        self.made.setdefault(_key(assignment), MadeContainer(assignment))

    async def renew(self, assignment, deadlines):
        await self.ping()
        if made := self.made.get(_key(assignment)):
            pause_in_s, kill_in_s, may_resume = deadlines()
            if made.state == "paused" and not may_resume:
                made.end_guard("expired", 137)
            made.pause_s = max(made.pause_s, now_s() + pause_in_s)
            if made.expiry:
                made.expiry.cancel()
            # In a context of its own, since it goes on when the runner is frozen.
            made.expiry = asyncio.get_running_loop().call_later(
                kill_in_s, made.end_guard, "expired", 137, context=contextvars.Context()
            )

    async def start(self, assignment):
        await self._attempt("start")
        await asyncio.sleep(self.start_s)
        if self.made[_key(assignment)].seen.guard != "alive":
            raise Refused("its guard has ended")
        self.starts[_key(assignment)] += 1
        self.made[_key(assignment)].seen = Container("running", wall_s())
        if self.loses_answers:
            raise Unavailable("no answer")

    async def signal(self, assignment, signal):
        await self.ping()
        self.before_signal()
        if (made := self.made[_key(assignment)]).seen.state != "running":
            return
        self.signals.append(signal)
        made.seen = made.seen._replace(was_signalled=True)
        if (made.obeys and made.state != "paused") or signal == "SIGKILL":
            made.output += b"bye\n" * made.obeys
            made.end(made.code_when_told if made.obeys else 137)

    async def remove(self, assignment):
        await self.ping()
        self.made.pop(_key(assignment), None)

    async def output(self, assignment, *, follow):
        read = 0
        while (made := self.made.get(_key(assignment))) and not (follow and made.seen.state == "ended"):
            await self.ping()
            if piece := made.output[read : read + MIB]:
                read += len(piece)
                yield piece
            elif follow:
                await asyncio.sleep(0.25)
            else:
                return

    async def _attempt(self, call):
        await self.ping()
        if call in self.refusals:
            raise Refused(self.refusals[call])


def append_log(files, request):
    assert len(request.content) <= MIB
    (*_, job, _, attempt), query = request.url.path.split("/"), request.url.params
    succeeded = query["succeeded"] == "true"
    return files.append_log(job, int(attempt), int(query["offset"]), request.content, succeeded=succeeded)


class RunnerHarness:
    def __init__(self, folder):
        self.nats, self.engine, self.files = MemoryNats(), MemoryEngine(), JobFiles(folder)
        self.control = MemoryControlPlane(self.nats)
        self.store = Store(self.control)
        self.heartbeats, self.gateway_answers = [], []
        self.gateway_is_up = True

    async def start(self):
        await (control := MemoryControlPlane(self.nats)).connect()
        gateway = httpx.AsyncClient(transport=httpx.MockTransport(self._append_log), base_url="http://gateway")
        self.runner = Runner("box", control, self.engine, gateway, OFFER, GRACE_S, KEYS)
        self.heartbeats.clear()
        self.running = asyncio.create_task(self.runner.run())
        await asyncio.sleep(1)

    async def stop(self):
        await self.runner.leave()
        self.running.cancel()
        await self.runner.control.close()
        await asyncio.sleep(1)

    async def order(self, *start, **remove):
        await self.control.publish(
            inbox("runner", "box"), encode(JobAssignmentUpdate(start=list(start), remove=remove))
        )
        await asyncio.sleep(2)

    def states(self):
        return {(report.job, report.attempt): report.state for report in self.heartbeats[-1].jobs}

    def report(self):
        [only] = self.heartbeats[-1].jobs
        return only

    def log(self, job="a"):
        return b"".join(path.read_bytes() for path in sorted(self.files.log(job, 1).parent.glob("*")))

    def _append_log(self, request):
        if not self.gateway_is_up:
            raise httpx.ConnectError("refused")
        size = append_log(self.files, request)
        return httpx.Response(self.gateway_answers.pop() if self.gateway_answers else 200, json={"size": size})


def on_virtual_time(story):
    async def play(harness):
        await harness.control.connect()
        await harness.control.subscribe(HEARTBEATS, lambda data: harness.heartbeats.append(decode(data, Heartbeat)))
        await harness.store.put(ImageRecord(name="team/*"))
        harness.answering = asyncio.create_task(answer_attempt_checks(harness.control, harness.store))
        await harness.start()
        await story(harness, harness.engine)
        assert not harness.running.done()

    return lambda tmp_path: VirtualLoop().finish(play(RunnerHarness(tmp_path)))
