"""A GPU with eight slots, on which a frame takes 20 ms of the GPU's own time."""

import random
from types import SimpleNamespace

import pytest

from dualplane.inference.gpu.timing import GpuTimer
from dualplane.policy.batching.fair_queue import FairQueue
from dualplane.schemas.control.messages import COMPUTE, TenantQuota
from dualplane.simulator.cluster.engine import SimulatedDevice, SimulatedEngine
from dualplane.worker.backpressure import _frame_cost
from dualplane.worker.executor import BatchExecutor
from dualplane.worker.models.devices import Devices
from dualplane.worker.models.engine import WarmModel
from dualplane.worker.models.registry import LoadedModel, Replica
from dualplane.worker.models.watchdog import Watchdog
from dualplane.worker.scheduling.decoding_pool import DecodingPool
from dualplane.worker.scheduling.meter import Meter
from dualplane.worker.stages.plan import plan_stages
from tests.support.fakes.cluster import MODEL, device
from tests.support.services.reorder_buffers import buffer_of, deliver

GPU = device("cuda:0", "t4", slots=8)


def using_the_gpu(work, seconds):
    def run(*arguments):
        with GpuTimer(iter([0.0, seconds]).__next__).running():
            return work(*arguments)

    return run


@pytest.fixture
async def box():
    engine, model = SimulatedEngine(random.Random(0), None, SimulatedDevice(GPU.id)), LoadedModel(MODEL)
    engine.device, engine.infer = GPU, using_the_gpu(engine.infer, 0.02)
    engine.warm_s = 0.0
    engine.predict_decoded = using_the_gpu(engine.predict_decoded, 0.03)
    model.replicas[GPU.id] = Replica(MODEL, GPU.slots, WarmModel(engine, 0.021, gpu_s=0.02), None)
    executor = BatchExecutor("w", Devices([engine]), Watchdog(30), DecodingPool(1))

    async def run(buffer, seq):
        frames = [deliver(buffer, seq).stream.waiting.popleft()]
        plan = plan_stages(buffer.stream.spec, {"m": model, "c": model})
        buffer.stream.stats.set_added_stages(stage.name for stage in plan.stages)
        await executor.run(dict.fromkeys(frames, plan), GPU.id)
        return frames

    return SimpleNamespace(model=model, run=run)


@pytest.mark.parametrize(("slot_s", "worked_s"), [(0.021, 0.02), (0.16, 0.02), (0.4, 0.05)])
async def test_a_tenant_pays_for_the_gpu_once_however_many_slots_were_idle(box, slot_s, worked_s):
    queue, frames = FairQueue(), await box.run(buffer_of("t/cam"), 0)
    queue.set_quotas({"t": TenantQuota(guaranteed={COMPUTE: 0.5})})
    meter, credit = Meter([GPU], queue), queue.credit_of("t")
    meter.start(frames, 0.0)
    meter.finish(GPU.id, box.model, frames, slot_s)
    assert list(meter.totals["t"].device_s.values()) == pytest.approx([0.02])
    assert (meter.worked_s(1.0), 0.5 - credit.left) == pytest.approx((worked_s, worked_s))


@pytest.mark.parametrize(("spec", "fps"), [({}, 50), ({"classify": {"model": "c"}}, 20)])
async def test_rates_are_allocated_by_the_gpus_time_in_all_stages(box, spec, fps):
    buffer = buffer_of("t/cam", **spec)
    for seq in range(90):
        await box.run(buffer, seq)
    assert 1 / _frame_cost(buffer.stream, box.model) == pytest.approx(fps, rel=0.1)
    assert box.model.replicas[GPU.id].timing(None).gpu_s == pytest.approx(0.02)
