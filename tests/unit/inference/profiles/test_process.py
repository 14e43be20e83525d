import asyncio
import pickle
import sys

import psutil
import pytest

from dualplane.inference.devices import choose_device
from dualplane.inference.profiles import process
from dualplane.runtime.service.timing import wait_until
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.records.profiles import RuntimeTrial
from dualplane.schemas.site.models import ModelOptions
from dualplane.vision.errors import ModelError
from tests.support.fakes.cluster import samples
from tests.support.samples.models import write_classifier

CPU = choose_device("cpu")


async def test_a_fixed_model_is_timed_at_its_own_size_and_batch_in_another_process(tmp_path):
    path = write_classifier(tmp_path / "colours.onnx", batch=1)
    [sample] = (await process.measure(path, ModelOptions(runtime="onnxruntime"), CPU)).samples
    assert (sample.count, sample.workload.input_bytes) == (1, 3 * 32**2)
    assert min(sample.transfer_s, sample.compute_s) > 0


async def test_a_runtime_that_was_asked_for_is_used_and_still_compared(tmp_path):
    path = write_classifier(tmp_path / "colours.onnx")
    [trial] = (await process.measure(path, ModelOptions(runtime="openvino"), CPU, budget_s=0)).trials
    assert (trial.runtime, trial.precision, trial.left_out) == ("openvino", "float32", None)
    assert trial.difference < 1e-4


WON = RuntimeTrial(runtime="openvino", frame_s=0.01, reference_s=0.02, difference=0)


@pytest.mark.parametrize(
    ("answers", "kept", "reason"),
    [
        ([samples(0.02), WON, samples(0.01)], 2, "None"),
        ([samples(0.001)], 0, "little to gain"),
        ([samples(0.02), WON.model_copy(update={"difference": 1})], 0, "answers differ"),
        ([samples(0.02), ModelError("no such operator")], 0, "no such operator"),
        ([samples(0.02), None], 0, "crashed (status -11)"),
        ([samples(0.02), WON, None], 0, "crashed (status -11)"),
    ],
)
async def test_the_samples_are_those_of_the_runtime_that_is_chosen(tmp_path, monkeypatch, answers, kept, reason):
    async def child(_):
        answer = next(coming)
        return (0, pickle.dumps(answer), b"") if answer else (-11, b"", b"")

    coming = iter(answers)
    monkeypatch.setattr(process, "_run_child", child)
    found = await process.measure(tmp_path / "m.onnx", ModelOptions(), CPU)
    assert (found.samples, list(coming)) == (answers[kept], [])
    assert reason in str(found.trials[0].left_out)


async def test_the_error_of_a_bad_model_comes_back_as_it_is(tmp_path):
    (tmp_path / "bad.onnx").write_bytes(b"not a model")
    with pytest.raises(ModelError, match=r"bad\.onnx is not an ONNX model"):
        await process.measure(tmp_path / "bad.onnx", ModelOptions(), CPU)


async def test_timing_that_passes_its_deadline_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "MEASURE_DEADLINE_S", 0.001)
    with pytest.raises(ModelError, match="took over"):
        await process.measure(write_classifier(tmp_path / "colours.onnx"), ModelOptions(), CPU, budget_s=0)


async def test_timing_that_is_cancelled_leaves_no_process(tmp_path):
    def children():
        return set(psutil.Process().children())

    before = children()
    timing = asyncio.create_task(process.measure(write_classifier(tmp_path / "colours.onnx"), ModelOptions(), CPU))
    assert await wait_until(lambda: children() - before, 30)
    timing.cancel()
    await asyncio.wait([timing])
    assert children() <= before


async def test_a_process_that_cannot_start_is_an_error_of_ours(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "gone"))
    with pytest.raises(Unavailable, match="could not start"):
        await process.measure(tmp_path / "colours.onnx", ModelOptions(), CPU)
