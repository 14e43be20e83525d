"""Changing the future changes no prediction."""

import math

import numpy as np
import pytest

from dualplane.forecast.graph import JobGraphBuilder
from dualplane.forecast.simple import simple_estimator
from dualplane.forecast.timeline import Timeline
from tests.support.samples.job_histories import crowd, with_another_future


def shown(timeline, asked):
    return [*JobGraphBuilder(timeline).of(asked), simple_estimator(timeline)(asked)]


@pytest.mark.parametrize("seed", range(20))
def test_the_future_changes_no_feature_and_no_simple_estimate(seed):
    jobs, last = crowd(150, seed), 7 * seed
    timelines = Timeline(jobs), Timeline(with_another_future(jobs, last, seed))
    for one, other in zip(*(shown(each, each.queries(np.arange(last + 1))) for each in timelines), strict=True):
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
    expected = shown(trace, trace.queries(np.array([last])))
    got = shown(live, live.query(jobs[last]._replace(duration_s=None), [jobs[last].device]))
    for one, other in zip(expected, got, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-6)
