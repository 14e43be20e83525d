"""Changing the future changes no prediction."""

import math
import random

import numpy as np
import pytest

from dualplane.forecast.graph import Graphs
from dualplane.forecast.model import DurationModel
from dualplane.forecast.protocol import split_history
from dualplane.forecast.simple import simple_estimator
from dualplane.forecast.timeline import Timeline
from dualplane.forecast.training import Recipe, train
from tests.support.samples.job_histories import crowd


def with_another_future(jobs, last, seed):
    """The same up to the submit of `jobs[last]`. What had not finished ends at another time, and other jobs follow."""
    chance, now_s = random.Random(seed), jobs[last].submit_s

    def changed(job):
        age_s = now_s - job.submit_s - job.wait_s
        if age_s < 0:
            return job._replace(wait_s=job.wait_s + chance.uniform(1, 99), duration_s=chance.uniform(0, 1e4))
        if job.submit_s < now_s and job.duration_s <= age_s:
            return job
        return job._replace(duration_s=age_s + chance.lognormvariate(5, 3))

    later = [job._replace(id=f"other-{job.id}", submit_s=now_s + job.submit_s) for job in crowd(len(jobs), seed + 1)]
    return [*map(changed, jobs[: last + 1]), *later[last + 1 :]]


def shown(timeline, asked):
    return [*Graphs(timeline).of(asked), simple_estimator(timeline)(asked)]


@pytest.mark.parametrize("seed", range(20))
def test_the_future_changes_no_feature_and_no_simple_estimate(seed):
    jobs, last = crowd(150, seed), 7 * seed
    timelines = Timeline(jobs), Timeline(with_another_future(jobs, last, seed))
    for one, other in zip(*(shown(each, each.questions(np.arange(last + 1))) for each in timelines), strict=True):
        assert np.isfinite(one).all()
        np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize("last", [0, 1, 40, 99])
def test_a_live_history_shows_a_new_job_just_as_a_trace_does(last):
    jobs = crowd(150)
    now_s = jobs[last].submit_s

    def so_far(job):
        if job.submit_s + job.wait_s > now_s:
            return job._replace(duration_s=None, wait_s=math.inf)
        ended = job.submit_s < now_s and job.submit_s + job.wait_s + job.duration_s <= now_s
        return job if ended else job._replace(duration_s=None)

    trace, live = Timeline(jobs, now_s), Timeline([*map(so_far, jobs[:last])], now_s)
    expected = shown(trace, trace.questions(np.array([last])))
    got = shown(live, live.question(jobs[last]._replace(duration_s=None), [jobs[last].device]))
    for one, other in zip(expected, got, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-6)


def test_the_future_changes_neither_the_trained_network_nor_its_predictions():
    jobs = crowd(300)
    split = split_history(jobs)
    last = split.test[10]

    def predictions(history):
        timeline = Timeline(history, split.known_at_s)
        model = DurationModel(train(timeline, split, Recipe(members=1, epochs=1)))
        return timeline.answers(model.on(timeline), split.test)

    one, other = predictions(jobs), predictions(with_another_future(jobs, last, 0))
    np.testing.assert_array_equal(one[:11], other[:11])
    assert (one[11:] != other[11:]).any()
