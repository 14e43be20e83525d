"""The real predictor beside stored jobs. It is here so that one process of the tests imports PyTorch."""

import asyncio
import contextlib
import functools
import math
import subprocess
import sys

import pytest

from dualplane.forecast import training
from dualplane.predictor.retraining import PAUSE_S, is_due, retrain, winner
from dualplane.predictor.service import Predictor
from dualplane.runtime.control.store import Store
from dualplane.runtime.memory.control import MemoryControlPlane, MemoryNats
from dualplane.runtime.service.base import Service
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.api.jobs import ContainerWork, VideoWork
from dualplane.schemas.control.heartbeat import DeviceReport
from dualplane.schemas.records.jobs import Attempt, JobForecast, JobRecord, PastJob
from dualplane.simulator.cluster.loop import VirtualLoop
from tests.support.samples.job_histories import workload


class Runner(Service):
    role = "runner"
    gpus = ("fast",)

    def heartbeat(self):
        gpus = [DeviceReport(id=f"cuda:{index}", name=name, slots=1) for index, name in enumerate(self.gpus)]
        devices = [DeviceReport(id="cpu", name="Xeon", slots=4), *gpus]
        return super().heartbeat().model_copy(update={"devices": devices})


class Site:
    async def submit(self, name, gpus=0):
        await self.store.put(job(name, wall_s(), gpus))

    async def remember(self, name, duration_s, device="cpu", state="succeeded", at_s=None, user="user-0"):
        at_s = wall_s() - 10_000 if at_s is None else at_s
        record, attempt = job(name, at_s, int(device != "cpu"), user), Attempt(number=1, started_at=at_s, device=device)
        await self.store.put(PastJob(name=name, job=record, state=state, attempt=attempt, ended_at=at_s + duration_s))

    async def forecast(self, name, device="cpu"):
        await self.until(lambda: name in self.forecasts and device in self.forecasts[name].durations)
        return self.forecasts[name]

    async def until(self, condition):
        async with asyncio.timeout(150):
            while not condition():
                await asyncio.sleep(0.05)
                await self.store.refresh()

    @property
    def forecasts(self):
        return self.store.records.of(JobForecast)

    def metric(self, name):
        samples = [sample for metric in self.predictor.metrics() for sample in metric.samples]
        return sum(sample.value for sample in samples if sample.name == f"dualplane_{name}")


def job(name, at_s, gpus, user="user-0"):
    work = ContainerWork(image="trainer", gpus=gpus)
    return JobRecord(name=name, tenant="lab", user=user, work=work, submitted_at=at_s)


@contextlib.asynccontextmanager
async def running(folder=None):
    nats, site = MemoryNats(), Site()
    planes = [MemoryControlPlane(nats) for _ in range(3)]
    for plane in planes:
        await plane.connect()
    site.store, site.predictor = Store(planes[0]), Predictor("predictor", planes[1], folder)
    site.runner = Runner("runner", planes[2])
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(service.run()) for service in (site.predictor, site.runner)]
        yield site
        for task in tasks:
            task.cancel()


def on_virtual_time(story):
    async def play():
        async with running() as site:
            await story(site)

    return lambda: VirtualLoop().finish(play())


@on_virtual_time
async def test_a_forecast_comes_from_the_jobs_that_succeeded(site):
    await site.remember("good", 120)
    for state in ("failed", "cancelled"):
        await site.remember(state, 300, state=state)
    video = VideoWork(file="0" * 32, model="people")
    await site.store.put(JobRecord(name="video", tenant="lab", user="ann", work=video, submitted_at=wall_s()))
    await site.submit("new")
    forecast = await site.forecast("new")
    assert (forecast.method, forecast.durations["cpu"].median_s) == ("simple", pytest.approx(120))
    assert (site.metric("job_history"), list(site.forecasts)) == (1, ["new"])
    await site.store.delete(JobRecord, "new")
    await site.until(lambda: not site.forecasts)


@on_virtual_time
async def test_a_gpu_job_is_forecast_for_each_kind_of_gpu_and_again_when_a_kind_joins(site):
    for number in range(10):
        await site.remember(f"fast-{number}", 100, "fast")
        await site.remember(f"slow-{number}", 300, "slow")
    await site.submit("new", gpus=1)
    assert list((await site.forecast("new", "fast")).durations) == ["fast"]
    site.runner.gpus = ("fast", "slow")
    medians_s = {device: each.median_s for device, each in (await site.forecast("new", "slow")).durations.items()}
    assert medians_s == pytest.approx({"fast": 100, "slow": 300}, rel=0.15)


async def test_a_bad_file_is_reported_and_then_replaced_by_a_network_from_a_child_process(tmp_path, caplog):
    path = tmp_path / "predictor" / "durations.onnx"
    path.parent.mkdir()
    path.write_bytes(b"half a download")
    async with running(tmp_path) as site:
        await site.submit("before")
        assert (await site.forecast("before")).method == "simple"
        assert (site.metric("job_network"), site.metric("job_network_faults_total")) == (0, 1)
        assert "not a whole ONNX file" in caplog.text
        for each in workload(250):
            await site.remember(each.id, each.duration_s, each.device, at_s=each.submit_s, user=each.user)
        await site.until(lambda: site.metric("job_network"))
        await site.submit("after", gpus=1)
        assert (await site.forecast("after", "fast")).method == "network"
    serve = (
        "import sys, pathlib, dualplane.predictor.service, dualplane.predictor.model_file as file;"
        "file.load(pathlib.Path(sys.argv[1])); sys.exit('torch' in sys.modules)"
    )
    await asyncio.to_thread(subprocess.run, [sys.executable, "-c", serve, path], check=True, timeout=100)


def test_a_network_that_is_worse_replaces_nothing(tmp_path, monkeypatch):
    path, recipe = tmp_path / "durations.onnx", training.Recipe

    def retrained(jobs, **changes):
        monkeypatch.setattr(training, "Recipe", functools.partial(recipe, members=1, **changes))
        return winner(retrain(jobs, 1e9, path))

    jobs = workload(250)
    assert retrained(jobs) == "new"
    good = path.read_bytes()
    assert (retrained(jobs, epochs=1, rate=1e-9), path.read_bytes()) == ("old", good)
    queued = [jobs[-1]._replace(id=f"queued-{number}", duration_s=None, wait_s=math.inf) for number in range(100)]
    assert retrained(jobs + queued, epochs=1, rate=1e-9) == "old"
    all_alike = [each._replace(duration_s=77.0) for each in jobs]
    assert (retrained(all_alike, epochs=1), path.exists()) == ("simple", False)


@pytest.mark.parametrize(
    ("old", "new", "since_s", "due"),
    [
        (0, 199, PAUSE_S, False),
        (0, 200, PAUSE_S, True),
        (200, 49, PAUSE_S, False),
        (200, 50, PAUSE_S, True),
        (200, 50, PAUSE_S - 1, False),
        (900, 99, PAUSE_S, False),
        (900, 101, PAUSE_S, True),
    ],
)
def test_training_waits_for_the_history_to_grow(old, new, since_s, due):
    assert is_due([-1.0] * old + [1.0] * new, 0.0, since_s) == due
