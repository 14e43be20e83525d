"""Real predictors on virtual time, beside a worker that only answers them."""

import asyncio

from dualplane.policy.profiles.profiling_plan import FIRST_PAUSE_S, IDLE_S, REPEAT_S
from dualplane.predictor.service import Predictor
from dualplane.runtime.control.plane import inbox, worker_requests
from dualplane.runtime.control.store import Store
from dualplane.runtime.memory.control import MemoryControlPlane, MemoryNats
from dualplane.runtime.service.base import Service
from dualplane.schemas.control.messages import MeasureReply, MeasureRequest
from dualplane.simulator.cluster.loop import VirtualLoop
from tests.support.fakes.cluster import MODEL, device, loaded, samples

CPU = device("cpu", "Xeon(R) @ 2.2 GHz")
SOON_S = IDLE_S + 3
ANSWER = MeasureReply(identity=MODEL.identity, device_name=CPU.name, samples=samples(0.02))


class Answerer(Service):
    role = "worker"

    def __init__(self, name, control):
        super().__init__(name, control)
        self.answers, self.asked_by, self.models = [], [], []

    async def start(self):
        await self.listen(worker_requests(self.name), self.tell, MeasureRequest)
        await super().start()

    async def handle(self, message):
        self.asked_by.append(message.asker)
        if answer := self.answers.pop(0) if self.answers else ANSWER:
            await self.send(inbox("predictor", message.asker), answer)

    def heartbeat(self):
        return super().heartbeat().model_copy(update={"devices": [CPU], "models": self.models})


class PredictorCluster:
    def __init__(self):
        self.nats, self.tasks = MemoryNats(), {}

    async def connect(self):
        control = MemoryControlPlane(self.nats)
        await control.connect()
        return control

    async def start(self, kind, name):
        service = kind(name, await self.connect())
        self.tasks[name] = asyncio.create_task(service.run())
        return service

    async def profile_after(self, seconds):
        await asyncio.sleep(seconds)
        store = Store(await self.connect())
        await store.refresh()
        return store.records.profiles()[MODEL.identity].get(CPU.name)


def on_virtual_time(story):
    async def play():
        harness = PredictorCluster()
        await Store(await harness.connect()).put(MODEL)
        await story(harness, await harness.start(Answerer, "worker"), await harness.start(Predictor, "first"))
        assert not any(task.done() for task in harness.tasks.values())

    return lambda: VirtualLoop().finish(play())


@on_virtual_time
async def test_two_predictors_ask_once_and_a_successor_does_not_ask_again(harness, worker, predictor):
    await harness.start(Predictor, "second")
    profile = await harness.profile_after(SOON_S)
    assert profile.samples == ANSWER.samples
    harness.tasks.pop("first").cancel()
    assert (await harness.profile_after(3 * SOON_S), worker.asked_by) == (profile, ["first"])


@on_virtual_time
async def test_the_second_predictor_takes_over_from_one_that_died_waiting(harness, worker, predictor):
    worker.answers = [None]
    await harness.start(Predictor, "second")
    assert await harness.profile_after(SOON_S) is None
    harness.tasks.pop("first").cancel()
    assert await harness.profile_after(SOON_S + 2)
    assert worker.asked_by == ["first", "second"]


@on_virtual_time
async def test_a_lost_answer_is_asked_for_again_and_a_stray_one_is_ignored(harness, worker, predictor):
    worker.answers = [None, ANSWER.model_copy(update={"identity": "stray"})]
    assert await harness.profile_after(SOON_S + REPEAT_S) is None
    assert await harness.profile_after(REPEAT_S)


@on_virtual_time
async def test_a_failure_is_counted_and_tried_again_after_a_pause(harness, worker, predictor):
    worker.answers = [MeasureReply(identity=MODEL.identity, device_name=CPU.name, failure="out of memory")]
    assert await harness.profile_after(FIRST_PAUSE_S) is None
    assert await harness.profile_after(SOON_S)
    counted = {s.labels.get("outcome"): s.value for metric in predictor.metrics() for s in metric.samples}
    assert (counted["failed"], counted["done"]) == (1, 1)


@on_virtual_time
async def test_live_frames_correct_the_stored_profile_in_one_write(harness, worker, predictor):
    await harness.profile_after(SOON_S)
    revision, worker.models = harness.nats.revision, [loaded([CPU], 0.05, frames=1000)]
    profile = await harness.profile_after(150)
    assert (round(profile.service_s, 3), harness.nats.revision) == (0.05, revision + 1)


@on_virtual_time
async def test_a_predictor_that_was_cut_off_carries_on(harness, worker, predictor):
    await predictor.control.close()
    assert await harness.profile_after(SOON_S) is None
    await predictor.control.connect()
    assert await harness.profile_after(SOON_S)
