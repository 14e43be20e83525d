"""The real predictor beside stored jobs."""

import pytest

from dualplane.predictor.retraining import PAUSE_S, is_due
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.api.jobs import VideoWork
from dualplane.schemas.records.jobs import JobRecord
from dualplane.simulator.cluster.loop import VirtualLoop
from tests.support.samples.job_histories import TRAINED_NETWORK
from tests.support.services.predictor import running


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


async def test_a_bad_file_is_reported_and_a_trained_one_that_is_copied_over_it_is_used(tmp_path, caplog):
    path = tmp_path / "predictor" / "durations.onnx"
    path.parent.mkdir()
    path.write_bytes(b"half a download")
    async with running(tmp_path) as site:
        await site.submit("before")
        assert (await site.forecast("before")).method == "simple"
        assert (site.metric("job_network"), site.metric("job_network_faults_total")) == (0, 1)
        assert "not a whole ONNX file" in caplog.text
        path.write_bytes(TRAINED_NETWORK.read_bytes())
        await site.until(lambda: site.metric("job_network"))
        await site.submit("after", gpus=1)
        assert (await site.forecast("after", "fast")).method == "network"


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
