import asyncio
import sys

import psutil
import pytest

from dualplane.inference.devices import choose_device
from dualplane.inference.profiles import process
from dualplane.runtime.service.timing import wait_until
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.site.models import ModelOptions
from dualplane.vision.errors import ModelError
from tests.support.samples.models import write_classifier

CPU = choose_device("cpu")


async def test_a_fixed_model_is_timed_at_its_own_size_and_batch_in_another_process(tmp_path):
    [sample] = await process.measure(write_classifier(tmp_path / "colours.onnx", batch=1), ModelOptions(), CPU)
    assert (sample.count, sample.workload.input_bytes) == (1, 3 * 32**2)
    assert min(sample.transfer_s, sample.compute_s) > 0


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
