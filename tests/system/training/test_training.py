"""Everything that trains a network, and so needs PyTorch.

After a change to the network's format, `python -m tests.system.training.test_training` writes the tests' sample.
"""

import asyncio
import functools
import json
import math
import subprocess
import sys

import numpy as np
import pytest

from dualplane.cli.commands.trace import evaluate
from dualplane.forecast import training
from dualplane.forecast.evaluation import Evaluation, scores, split_history
from dualplane.forecast.model import DurationModel
from dualplane.forecast.timeline import Timeline
from dualplane.forecast.training import TrainingConfig, train
from dualplane.predictor.retraining import retrain, winner
from tests.support.samples.job_histories import TRAINED_NETWORK, crowd, with_another_future, workload, write_trace
from tests.support.services.predictor import running


def test_the_future_changes_neither_the_trained_network_nor_its_predictions():
    jobs = crowd(300)
    split = split_history(jobs)
    last = split.test[10]

    def predictions(history):
        timeline = Timeline(history, split.known_at_s)
        model = DurationModel(train(timeline, split, TrainingConfig(members=1, epochs=1)))
        return timeline.predict(model.on(timeline), split.test)

    one, other = predictions(jobs), predictions(with_another_future(jobs, last, 0))
    np.testing.assert_array_equal(one[:11], other[:11])
    assert (one[11:] != other[11:]).any()


@pytest.mark.parametrize("gap_s", [0, 100], ids=["all at once", "all alike"])
def test_an_odd_trace_gets_finite_scores(tmp_path, capsys, monkeypatch, gap_s):
    monkeypatch.setattr(training, "TrainingConfig", functools.partial(training.TrainingConfig, members=1, epochs=1))
    evaluate(write_trace(tmp_path, ((gap_s * number, 5) for number in range(200))), as_json=True)
    got = json.loads(capsys.readouterr().out)
    assert all(math.isfinite(got[key]) for key in ("mae_ln", "rmse_ln", "within_25", "coverage_80"))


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
        "import sys, pathlib, dualplane.predictor.service, dualplane.predictor.forecaster as file;"
        "file.load(pathlib.Path(sys.argv[1])); sys.exit('torch' in sys.modules)"
    )
    await asyncio.to_thread(subprocess.run, [sys.executable, "-c", serve, path], check=True, timeout=100)


def test_a_network_that_is_worse_replaces_nothing(tmp_path, monkeypatch):
    path, recipe = tmp_path / "durations.onnx", training.TrainingConfig

    def retrained(jobs, **changes):
        monkeypatch.setattr(training, "TrainingConfig", functools.partial(recipe, members=1, **changes))
        return winner(retrain(jobs, 1e9, path))

    jobs = workload(250)
    assert retrained(jobs) == "new"
    good = path.read_bytes()
    assert (retrained(jobs, epochs=1, rate=1e-9), path.read_bytes()) == ("old", good)
    queued = [jobs[-1]._replace(id=f"queued-{number}", duration_s=None, wait_s=math.inf) for number in range(100)]
    assert retrained(jobs + queued, epochs=1, rate=1e-9) == "old"
    all_alike = [each._replace(duration_s=77.0) for each in jobs]
    assert (retrained(all_alike, epochs=1), path.exists()) == ("simple", False)


def trained_on(trial):
    return train(trial.timeline, trial.split, TrainingConfig(members=1))


def test_the_network_learns_a_pattern_that_medians_miss_and_the_speed_of_each_device():
    jobs = workload(500)
    trial = Evaluation.of(jobs)
    estimate = DurationModel(trained_on(trial)).on(trial.timeline)
    got = scores(trial.timeline.predict(estimate, trial.split.test), trial.truth_ln)
    assert got["mae_ln"] < 0.5 * min(baseline["mae_ln"] for baseline in trial.baselines().values())
    assert got["coverage_80"] > 0.6
    fast, slow = np.exp(estimate(trial.timeline.query(jobs[-1], ["fast", "slow"])))
    assert fast[0] < fast[1] < fast[2]
    assert 2 < slow[1] / fast[1] < 4.5


if __name__ == "__main__":
    TRAINED_NETWORK.write_bytes(trained_on(Evaluation.of(workload(500))))
