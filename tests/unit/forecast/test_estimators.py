"""What the simple estimator and the network answer."""

import math

import numpy as np
import onnx
import pytest

from dualplane.forecast.evaluation import Evaluation, scores
from dualplane.forecast.model import FORMAT_KEY, BadModel, DurationModel
from dualplane.forecast.simple import simple_estimator
from dualplane.forecast.timeline import Timeline
from dualplane.policy.jobs.facts import JobFacts
from tests.support.samples.job_histories import TRAINED_NETWORK, workload


@pytest.fixture(scope="module")
def trial():
    return Evaluation.of(workload(500))


@pytest.fixture(scope="module")
def file():
    return TRAINED_NETWORK.read_bytes()


def simple_s(history, devices=("cpu",), **facts):
    timeline = Timeline(history, math.inf)
    return np.exp(simple_estimator(timeline)(timeline.query(JobFacts("new", 1e6, None, **facts), devices)))


def runs(*durations_s, **facts):
    return [JobFacts("old", 0, duration_s, **facts) for duration_s in durations_s]


def test_with_no_history_there_is_a_wide_guess():
    assert simple_s([])[0] == pytest.approx([30, 600, 12_000])


def test_the_same_request_counts_before_the_user_and_the_user_before_strangers():
    history = runs(50, 50, user="ann", gpus=1) + runs(*[900] * 9, user="ann", gpus=8) + runs(*[7000] * 9, user="bob")
    assert simple_s(history, user="ann", gpus=1)[0, 1] == pytest.approx(50)
    assert simple_s(history, user="ann", gpus=2)[0, 1] == pytest.approx(900)
    assert simple_s(history, user="eve", gpus=2)[0, 1] == pytest.approx(7000)


def test_a_device_that_a_request_never_ran_on_is_judged_by_other_requests():
    others = runs(*[10] * 20, user="bob", device="fast") + runs(*[30] * 20, user="bob", device="slow")
    fast, slow, unknown = simple_s(others + runs(1000, user="ann", device="fast"), ["fast", "slow", "new"], user="ann")
    assert (fast[1], slow[1]) == pytest.approx((1000, 3000), rel=0.05)
    assert fast[1] < unknown[1] < slow[1]


def test_each_image_has_its_own_gain_from_a_fast_device():
    history = [
        run
        for image, slow_s in {"convolutions": 600, "loader": 100}.items()
        for device, duration_s in {"fast": 100, "slow": slow_s}.items()
        for run in runs(*[duration_s] * 20, image=image, device=device)
    ]
    for image, ratio in {"convolutions": 6, "loader": 1}.items():
        fast, slow = simple_s(history, ["fast", "slow"], image=image, user="newcomer")
        assert slow[1] / fast[1] == pytest.approx(ratio, rel=0.15)


def test_a_device_is_not_slow_for_having_been_given_the_long_jobs():
    history = runs(10, 10, user="bob", device="small") + runs(9000, 9000, user="ann", device="large")
    small, large = simple_s(history, ["small", "large"], user="ann")
    assert small[1] == pytest.approx(large[1])


def test_a_trained_network_knows_a_pattern_that_medians_miss(trial, file):
    got = scores(trial.timeline.predict(DurationModel(file).on(trial.timeline), trial.split.test), trial.truth_ln)
    assert got["mae_ln"] < 0.5 * min(baseline["mae_ln"] for baseline in trial.baselines().values())
    assert got["coverage_80"] > 0.6


def test_the_network_answers_for_each_device(trial, file):
    job = workload(500)[-1]
    fast, slow = np.exp(DurationModel(file).on(trial.timeline)(trial.timeline.query(job, ["fast", "slow"])))
    assert fast[0] < fast[1] < fast[2]
    assert 2 < slow[1] / fast[1] < 4.5


def test_a_damaged_file_or_another_releases_is_refused(file):
    with pytest.raises(BadModel, match="not a whole ONNX file"):
        DurationModel(file[: len(file) // 2])
    other = onnx.load_from_string(file)
    onnx.helper.set_model_props(other, {FORMAT_KEY: "0"})
    with pytest.raises(BadModel, match="its format is 0"):
        DurationModel(other.SerializeToString())
