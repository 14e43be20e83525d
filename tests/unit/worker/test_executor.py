"""The registry and the executor of a worker with a GPU and a CPU, on virtual time."""

import asyncio
import functools
import itertools
import random

import pytest

from dualplane.inference.decoding_process import DecodeReply
from dualplane.inference.errors import DeviceError, DeviceFull
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.control.heartbeat import DeviceHealth
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.records.profiles import Cost
from dualplane.simulator.cluster.engine import SimulatedDevice, SimulatedEngine
from dualplane.simulator.cluster.loop import VirtualLoop
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import ResizedImage
from dualplane.worker.executor import BatchExecutor
from dualplane.worker.models.devices import Devices
from dualplane.worker.models.engine import WarmModel
from dualplane.worker.models.registry import ModelRegistry
from dualplane.worker.models.watchdog import Watchdog
from dualplane.worker.scheduling.decoding_pool import DecodingPool
from dualplane.worker.stages.plan import plan_stages
from tests.support.fakes.cluster import MODEL
from tests.support.services.reorder_buffers import buffer_of, deliver, publishable

OTHER = ModelRecord(name="other", source="other", sha256="1" * 64, options=MODEL.options)


class Box:
    def __init__(self):
        self.gpu, self.cpu = (
            SimulatedEngine(random.Random(0), None, SimulatedDevice(device)) for device in ("cuda:0", "cpu")
        )
        self.devices, self.watchdog = Devices([self.gpu, self.cpu]), Watchdog(30)
        self.registry = ModelRegistry(self.devices, self.watchdog, asyncio.ensure_future, lambda: None)

    async def warm(self, record=MODEL):
        model = self.registry.get(record)
        await asyncio.wait_for(model.ready.wait(), 5)
        return model

    async def run(self, model, device, classifier=None):
        """Two frames. Returns the status and the device of each."""
        buffer = deliver(buffer_of(classify={"model": "c"} if classifier else None), 0, 1)
        plan = plan_stages(buffer.stream.spec, {"m": model, "c": classifier})
        executor = BatchExecutor("w", self.devices, self.watchdog, DecodingPool(1))
        await executor.run(dict.fromkeys(buffer.stream.waiting, plan), device)
        return [(delivery.outcomes[0].status, delivery.outcomes[0].device) for delivery in publishable(buffer)]

    async def idle(self, seconds):
        for _ in range(seconds):
            await asyncio.sleep(1)
            self.registry.unload_idle(())

    def states(self):
        return {report.identity: report.state for report in self.registry.reports()}


def in_a_box(test):
    return lambda: VirtualLoop().finish(test(Box()))


def raising(error):
    def fail(*_):
        raise error

    return fail


@in_a_box
async def test_the_reported_service_time_stands_for_all_slots_together(box):
    report = (await box.warm()).report()
    assert {device: usage.service_s for device, usage in report.devices.items()} == {"cuda:0": 0.02, "cpu": 0.03}
    assert 3 / report.service_s == pytest.approx(1 / 0.02 + 2 / 0.03)


@in_a_box
async def test_the_split_starts_from_a_profile_that_came_while_the_model_was_loading(box):
    box.registry.get(MODEL)
    box.registry.expect({MODEL.identity: {"cuda:0": Cost(fixed_s=0.01, each_s=0.005), "cpu": Cost(each_s=0.024)}}, {})
    model = await box.warm()
    assert ({device: speed.chunk for device, speed in model.speeds.items()}, model.report().profiled) == (
        {"cuda:0": 8, "cpu": 2},
        True,
    )


@in_a_box
async def test_a_model_that_the_gpu_cannot_load_fails_and_does_not_settle_for_the_cpu(box):
    box.gpu.load = raising(ModelError("no kernel"))
    model = box.registry.get(MODEL)
    await asyncio.sleep(5)
    assert (model.report().state, model.report().reason) == ("failed", "on cuda:0: no kernel")


@in_a_box
async def test_an_idle_model_makes_way_for_one_that_lacks_memory(box):
    await box.warm()
    load = box.gpu.load
    box.gpu.load = lambda *asked: (raising(DeviceFull("full")) if MODEL.identity in box.states() else load)(*asked)
    wanted = box.registry.get(OTHER)
    await asyncio.sleep(3)
    assert box.states() == {MODEL.identity: "ready", OTHER.identity: "loading"}
    box.registry.unload_idle({wanted})
    await asyncio.sleep(3)
    assert box.states() == {OTHER.identity: "ready"}


@in_a_box
async def test_idle_models_leave_early_only_when_a_gpu_is_nearly_full(box):
    used, _ = await box.warm(), await box.warm(OTHER)
    watching = asyncio.create_task(box.devices.watch_health())
    for used_bytes, kept in ((50, 2), (95, 1)):
        box.gpu.read_health = functools.partial(
            asyncio.sleep, 0, DeviceHealth(memory_bytes=100, memory_used_bytes=used_bytes)
        )
        await asyncio.sleep(5)
        box.registry.unload_idle({used})
        assert (box.devices.reports()[0].health.memory_used_bytes, len(box.states())) == (used_bytes, kept)
    watching.cancel()


@in_a_box
async def test_the_frames_on_a_device_that_fails_are_run_on_another(box):
    model = await box.warm()
    box.gpu.is_broken = True
    assert await box.run(model, "cuda:0") == [("ok", "cpu")] * 2
    assert [report.fault for report in box.devices.reports()] == ["cuda:0 has failed (it fell off the bus)", None]


@in_a_box
async def test_frames_that_find_no_memory_run_elsewhere_and_fail_only_if_no_device_has_any(box):
    model = await box.warm()
    box.gpu.infer = raising(DeviceFull("full"))
    assert await box.run(model, "cuda:0") == [("ok", "cpu")] * 2
    assert (box.devices.is_short_of_memory, box.devices.faults) == (True, {})
    box.cpu.infer = raising(DeviceFull("full"))
    assert await box.run(model, "cuda:0") == [("failed", "cpu")] * 2


@in_a_box
async def test_a_slow_load_on_a_crowded_gpu_is_seen_through(box):
    box.gpu.load = lambda *_: asyncio.sleep(8, WarmModel(box.gpu, 0.02))
    box.devices.note_lack_of_memory()
    box.registry.get(MODEL)
    await box.idle(9)
    assert box.states() == {MODEL.identity: "ready"}


@in_a_box
async def test_a_model_that_does_not_fit_is_shown_as_failed_and_then_forgotten(box):
    box.gpu.load = raising(DeviceFull("full"))
    box.registry.get(MODEL)
    await box.idle(30)
    assert box.states() == {MODEL.identity: "failed"}
    await box.idle(60)
    assert box.states() == {}


@in_a_box
async def test_a_fault_while_loading_is_the_devices_fault(box):
    box.gpu.load = raising(DeviceError("an illegal address"))
    box.registry.get(MODEL)
    await asyncio.sleep(1)
    assert box.devices.working == ["cpu"]


@in_a_box
async def test_the_later_stages_count_towards_a_devices_speed(box):
    model, classifier = await box.warm(), await box.warm(OTHER)
    classify = box.cpu.predict_decoded
    box.cpu.predict_decoded = lambda crops: itertools.islice(classify(crops * 33), len(crops))  # 0.99 s each.
    for _ in range(20):
        await box.run(model, "cpu", classifier)
    assert model.speeds["cpu"].estimate(0, now_s()).each_s == pytest.approx(1.02, rel=0.1)


@in_a_box
async def test_a_slow_frame_starts_again_for_another_model_and_brings_its_own_preview(box):
    buffer, pool, replies = deliver(buffer_of(), 0, image=b"GIF89a"), DecodingPool(1), [None]
    buffer.stream.watched, (frame,), asked = True, buffer.stream.waiting, []
    replies.append(DecodeReply([ResizedImage(None, None)], 0.5, preview=b"small"))
    pool.take_turn = lambda _, request: asyncio.sleep(0, asked.append(request.preview_px) or replies.pop(0))
    executor, model, other = (
        BatchExecutor("w", box.devices, box.watchdog, pool),
        await box.warm(),
        await box.warm(OTHER),
    )
    for each, is_deferred in ((model, True), (other, True), (other, False)):
        frame.is_deferred = False
        await executor.run({frame: plan_stages(buffer.stream.spec, {"m": each})}, "cpu")
        assert frame.is_deferred == is_deferred
    (result,) = publishable(buffer)[0].outcomes
    assert (result.model_hash, result.timings.decode_ms, asked) == (OTHER.sha256, 500, [960, 960])
    assert buffer.stream.snapshot.image == b"small"


@in_a_box
async def test_frames_that_wait_for_a_busy_slot_are_given_the_time_that_their_model_needs(box):
    model, run = await box.warm(), box.cpu.run
    model.replicas["cpu"].service_s, box.gpu.is_broken = 40.0, True

    async def run_after_another_batch(work):
        await asyncio.sleep(40)
        await run(work)

    box.cpu.run, watchdog = run_after_another_batch, asyncio.create_task(box.watchdog.run())
    assert (await box.run(model, "cuda:0"), watchdog.done()) == ([("ok", "cpu")] * 2, False)
    watchdog.cancel()
