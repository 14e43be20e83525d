"""When a stream counts as stalled or idle, and where its frames wait."""

import pytest

from dualplane.gateway.health.progress import Activity, Inactivity, ProgressTracker, activities
from dualplane.runtime.data.plane import QueueDepth
from tests.support.fakes.status import one_running_stream, status_of


def inactivity(activity_at, until, tracker=None, **options):
    tracker = tracker or ProgressTracker({})
    for now in range(until + 1):
        tracker.update({"t/cam": activity_at(now)}, now, **options)
    return tracker.inactive.get("t/cam")


@pytest.mark.parametrize("place", ["worker", "broker", "ingest"])
def test_frames_that_wait_anywhere_without_an_answer_are_a_stall_since_they_began_to(place):
    def activity(now):
        return Activity(quiet_s=now, waits_at=place if now >= 3 else None)

    assert (inactivity(activity, 9), inactivity(activity, 10)) == (None, Inactivity(3, place))


def test_a_backlog_that_gets_answers_is_no_stall_however_long_it_lasts():
    assert inactivity(lambda now: Activity(quiet_s=now % 5, waits_at="worker"), 300) is None


def test_a_stream_is_idle_since_its_last_answer_and_overdue_after_two_minutes():
    def activity(now):
        return Activity(quiet_s=max(now - 20, 0), waits_at=None)

    found = [inactivity(activity, until) for until in (29, 30, 140)]
    assert found == [None, Inactivity(20), Inactivity(20, is_overdue=True)]


def test_a_new_gateway_and_a_new_worker_keep_the_time_since_which_a_stream_is_idle():
    assert inactivity(lambda _: Activity(None, None), 0, ProgressTracker({"t/cam": -500})).since == -500
    assert inactivity(lambda _: Activity(60, None), 0, ProgressTracker({"t/cam": -500})).since == -60


def test_a_producer_that_the_broker_blocks_is_stalled_and_one_that_had_left_stays_idle():
    assert inactivity(lambda now: Activity(now, None), 30, broker_is_out=True) == Inactivity(0, "producer")
    assert inactivity(lambda now: Activity(now + 50, None), 30, broker_is_out=True) == Inactivity(-50)


def test_a_slow_model_and_a_slow_camera_get_more_time():
    cluster = one_running_stream(5.0, fps=0.1)
    activity = activities(cluster.records, cluster.membership, {})["t/cam"]
    assert (activity.stalled_after_s, activity.idle_after_s) == (20, 30)


def test_a_queue_that_shows_no_consumer_though_its_worker_runs_it_is_stuck():
    cluster = one_running_stream()
    queues = [QueueDepth(0, has_consumer=False), QueueDepth(3, has_consumer=True), QueueDepth(0, has_consumer=True)]
    places = [activities(cluster.records, cluster.membership, {"t/cam": each})["t/cam"].waits_at for each in queues]
    assert places == ["queue", "broker", None]


def test_a_worker_that_is_busy_with_other_streams_is_not_said_to_hang():
    cluster = one_running_stream(reported={"held": 5, "quiet_s": 9})
    assert activities(cluster.records, cluster.membership, {})["t/cam"].waits_at == "worker"
    beat = cluster.beating["a"]
    other = beat.streams[0].model_copy(update={"stream": "t/other", "quiet_s": 0.2})
    cluster.beating["a"] = beat.model_copy(update={"streams": [*beat.streams, other]})
    cluster.wait(1)
    place = activities(cluster.records, cluster.membership, {})["t/cam"].waits_at
    [found] = status_of(cluster, inactive={"t/cam": Inactivity(7, place)}).problems
    assert found.fix.startswith("add capacity")
