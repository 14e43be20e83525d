"""A worker changes to the runtime that a model's profile names, on virtual time."""

import asyncio
import copy
import random

from dualplane.schemas.records.profiles import Cost
from dualplane.simulator.cluster.engine import SimulatedEngine
from dualplane.simulator.cluster.loop import VirtualLoop
from dualplane.vision.errors import ModelError
from dualplane.worker.models.devices import Devices
from dualplane.worker.models.engine import WarmModel
from dualplane.worker.models.registry import ModelRegistry
from dualplane.worker.models.watchdog import Watchdog
from tests.support.fakes.cluster import MODEL


class TwoRuntimes(SimulatedEngine):
    def __init__(self):
        super().__init__(random.Random(0), None)
        self.device = self.device.model_copy(update={"runtimes": ("onnxruntime", "openvino")})
        self.loads, self.refusal, self.other_batch = [], None, self.max_batch
        self.registry = ModelRegistry(Devices([self]), Watchdog(30), asyncio.ensure_future, lambda: None)

    async def load(self, record, watching):
        self.loads.append(runtime := record.options.required_runtime or "onnxruntime")
        await asyncio.sleep(1)
        model = copy.copy(self)
        if runtime == "openvino":
            if self.refusal:
                raise self.refusal
            model.max_batch = self.other_batch
        return WarmModel(model, 0.01 if runtime == "openvino" else 0.03)

    async def choose(self, runtime, then_s, record=MODEL):
        model = self.registry.get(record)
        if runtime:
            self.registry.expect({record.identity: {"cpu": Cost(each_s=0.01)}}, {record.identity: {"cpu": runtime}})
        await asyncio.sleep(then_s)
        timing = model.report().devices["cpu"]
        return timing.runtime, timing.service_s, timing.runtime_fault


def on_a_cpu(test):
    return lambda: VirtualLoop().finish(test(TwoRuntimes()))


@on_a_cpu
async def test_the_old_runtime_serves_until_the_new_one_is_warm(cpu):
    await cpu.choose(None, 2)
    replica = cpu.registry.get(MODEL).replicas["cpu"]
    old = replica.model
    assert await cpu.choose("openvino", 0.5) == ("onnxruntime", 0.03, None)
    assert await cpu.choose("openvino", 2) == ("openvino", 0.01, None)
    assert (replica.model is old, cpu.loads) == (False, ["onnxruntime", "openvino"])


@on_a_cpu
async def test_a_choice_that_is_known_beforehand_is_loaded_at_once(cpu):
    assert (await cpu.choose("openvino", 5), cpu.loads) == (("openvino", 0.01, None), ["openvino"])


@on_a_cpu
async def test_a_chosen_runtime_that_fails_here_is_tried_once_and_reported(cpu):
    cpu.refusal = ModelError("not installed")
    for _ in range(2):
        assert await cpu.choose("openvino", 5) == ("onnxruntime", 0.03, "openvino is left out: not installed")
    assert cpu.loads == ["openvino", "onnxruntime"]


@on_a_cpu
async def test_a_runtime_that_could_not_take_the_batches_under_way_is_left_out(cpu):
    cpu.other_batch = 1
    await cpu.choose(None, 2)
    runtime, _, fault = await cpu.choose("openvino", 5)
    assert (runtime, "batches" in fault) == ("onnxruntime", True)


@on_a_cpu
async def test_a_runtime_that_the_user_named_is_kept(cpu):
    named = type(MODEL)(name="named", source="", sha256="1", options=MODEL.options.on("onnxruntime"))
    assert (await cpu.choose("openvino", 5, named), cpu.loads) == (("onnxruntime", 0.03, None), ["onnxruntime"])
