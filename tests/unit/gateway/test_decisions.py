"""Progress, attendance, onsets and root causes, from records and heartbeats."""

import pytest

from dualplane.gateway.health.progress import Activity, ProgressTracker, Standstill, activities
from dualplane.gateway.health.root_causes import Onsets, for_tenant, root_causes
from dualplane.gateway.health.services import broker_problems
from dualplane.gateway.state.expected_services import missing_services, plan_service_records
from dualplane.gateway.status.cluster import Observations, build_status
from dualplane.policy.cluster.membership import Membership
from dualplane.runtime.data.plane import QueueDepth
from dualplane.schemas.api import causes
from dualplane.schemas.api.status import Problem
from dualplane.schemas.control.heartbeat import DeviceReport
from dualplane.schemas.records.cluster import Assignment
from dualplane.schemas.records.health import Alarm, ServiceRecord
from tests.support.fakes.cluster import World


def standstill(activity_at, until, tracker=None, **options):
    tracker = tracker or ProgressTracker({})
    for now in range(until + 1):
        tracker.look({"t/cam": activity_at(now)}, now, **options)
    return tracker.standstills.get("t/cam")


@pytest.mark.parametrize("place", ["worker", "broker", "ingest"])
def test_frames_that_wait_anywhere_without_an_answer_are_a_stall_since_they_began_to(place):
    def activity(now):
        return Activity(quiet_s=now, waits_at=place if now >= 3 else None)

    assert (standstill(activity, 9), standstill(activity, 10)) == (None, Standstill(3, place))


def test_a_backlog_that_gets_answers_is_no_stall_however_long_it_lasts():
    assert standstill(lambda now: Activity(quiet_s=now % 5, waits_at="worker"), 300) is None


def test_a_stream_is_idle_since_its_last_answer_and_overdue_after_two_minutes():
    def activity(now):
        return Activity(quiet_s=max(now - 20, 0), waits_at=None)

    found = [standstill(activity, until) for until in (29, 30, 140)]
    assert found == [None, Standstill(20), Standstill(20, is_overdue=True)]


def test_a_new_gateway_and_a_new_worker_keep_the_time_since_which_a_stream_is_idle():
    assert standstill(lambda _: Activity(None, None), 0, ProgressTracker({"t/cam": -500})).since == -500
    assert standstill(lambda _: Activity(60, None), 0, ProgressTracker({"t/cam": -500})).since == -60


def test_a_producer_that_the_broker_blocks_is_stalled_and_one_that_had_left_stays_idle():
    assert standstill(lambda now: Activity(now, None), 30, broker_is_out=True) == Standstill(0, "producer")
    assert standstill(lambda now: Activity(now + 50, None), 30, broker_is_out=True) == Standstill(-50)


def running(service_s=0.01, reported=None, **spec):
    world = World()
    world.stream("t/cam", **spec)
    world.put(Assignment(name="t/cam", worker="a", admitted_fps=1))
    world.worker("a", service_s, running=["t/cam"], **reported or {})
    world.member("migrator", "m")
    world.wait(5)
    return world


def status(world, **seen):
    return build_status(world.records, world.membership, Observations(**seen), world.now_s)


def test_a_slow_model_and_a_slow_camera_get_more_time():
    world = running(5.0, fps=0.1)
    activity = activities(world.records, world.membership, {})["t/cam"]
    assert (activity.stalled_after_s, activity.idle_after_s) == (20, 30)


@pytest.mark.parametrize(
    ("still", "state", "found"),
    [
        (Standstill(7), "idle", []),
        (Standstill(7, is_overdue=True), "idle", [(causes.IDLE, "no frames are sent", 7)]),
        (Standstill(7, "worker"), "stalled", [(causes.STALLED, "a holds frames and answers none", 7)]),
    ],
)
def test_a_stream_that_stands_still_does_not_count_as_running(still, state, found):
    now = status(running(), standstills={"t/cam": still})
    assert (now.streams[0].state, now.streams[0].since) == (state, 7)
    assert [(each.cause, each.message, each.since) for each in now.problems] == found


def keep_attendance(world, after_s=5):
    world.wait(after_s)
    plan = plan_service_records(world.records, world.membership, world.now_s)
    for record in plan.write:
        world.put(record)
    for name in plan.delete:
        world.delete(ServiceRecord, name)
    return [each.name for each in missing_services(world.records, world.membership, world.now_s)]


def restart_the_listener(world):
    world.membership = Membership("scheduler", "me")


def test_a_dead_worker_is_one_problem_through_restarts_and_for_hours_until_it_returns():
    world = running()
    assert keep_attendance(world) == []
    heartbeat, died_at = world.beating.pop("a"), world.now_s
    assert keep_attendance(world) == ["worker/a"]
    assert keep_attendance(world, after_s=700) == ["worker/a"]
    restart_the_listener(world)
    assert keep_attendance(world, after_s=0.25) == ["worker/a"]
    [problem] = status(world).problems
    assert (problem.cause, problem.since, problem.streams) == (causes.WORKER_DOWN, died_at, ["t/cam"])
    assert "`dualplane worker forget a`" in problem.fix
    assert [(each.name, each.state) for each in status(world).workers] == [("a", "silent")]
    world.beating["a"] = heartbeat
    assert (keep_attendance(world), status(world).problems) == ([], [])


def test_a_worker_that_was_forgotten_or_said_goodbye_is_not_missed():
    world = running()
    world.worker("b")
    keep_attendance(world)
    world.membership.hear(world.beating.pop("b").model_copy(update={"gone": True}), world.now_s)
    del world.beating["a"]
    assert keep_attendance(world) == ["worker/a"]
    world.delete(ServiceRecord, "worker/a")
    assert (keep_attendance(world), status(world).workers) == ([], [])


def test_a_newcomer_replaces_any_service_but_a_worker_that_was_seen_to_die():
    world = running()
    world.worker("b")
    keep_attendance(world)
    del world.beating["a"], world.beating["m"]
    keep_attendance(world)
    del world.beating["b"]
    restart_the_listener(world)
    assert keep_attendance(world) == ["migrator/m", "worker/a", "worker/b"]
    world.member("migrator", "n")
    for name in "cd":
        world.worker(name)
    assert keep_attendance(world) == ["worker/a"]


def test_the_services_of_a_dead_box_are_one_problem():
    world = running()
    for role, name in (("worker", "w2"), ("ingest", "i2")):
        world.member(role, name)
        world.beating[name] = world.beating[name].model_copy(update={"host": "box-2"})
    keep_attendance(world)
    del world.beating["w2"], world.beating["i2"]
    world.wait(2)
    [problem] = status(world).problems
    assert (problem.subject, problem.message) == ("host box-2", "ingest i2, worker w2 have gone silent")


def test_streams_that_run_on_after_the_store_was_lost_are_a_problem():
    world = running()
    world.records.forget_before(1000)
    assert [(each.cause, each.streams) for each in status(world).problems] == [(causes.STORE_LOST, ["t/cam"])]


def problem(cause, since=None, *streams, own=None):
    tenant = own or (streams[0].partition("/")[0] if streams else None)
    return Problem(subject=f"{cause} {streams}", message="m", cause=cause, since=since, tenant=tenant, streams=streams)


def test_a_problem_keeps_its_time_as_streams_join_and_through_a_lull_and_a_restart():
    onsets = Onsets({}, 0)
    onsets.stamp([problem(causes.CAMERA, None, "t/1")], 10)
    onsets.stamp([], 12)
    assert onsets.stamp([problem(causes.CAMERA, None, "t/2", "t/1")], 14)[0].since == 10
    onsets = Onsets(onsets.since, 100)
    onsets.stamp([], 110)
    assert onsets.stamp([problem(causes.CAMERA, None, "t/2")], 111)[0].since == 14
    onsets.stamp([], 200)
    assert onsets.stamp([problem(causes.CAMERA, None, "t/2")], 201)[0].since == 201


def test_a_cause_stands_for_its_symptoms_but_not_for_what_is_older_or_of_another_kind():
    broker = problem(causes.BROKER_DOWN, 100)
    symptoms = [problem(causes.BROKER_LINK, 99), problem(causes.NOT_RUNNING, 99, "t/1"), problem(causes.UPKEEP, 900)]
    others = [problem(causes.STALLED, 10, "t/2"), problem(causes.CAMERA, 101, "t/3")]
    assert root_causes([*symptoms, broker, *others]) == [broker.model_copy(update={"streams": ["t/1"]}), *others]


def test_a_worker_that_died_long_ago_explains_no_new_stall():
    found = root_causes([problem(causes.WORKER_DOWN, 100), problem(causes.STALLED, 5000, "t/1")])
    assert [each.cause for each in found] == [causes.WORKER_DOWN, causes.STALLED]


def test_a_tenant_is_told_in_plain_words_of_what_hits_it_and_of_nothing_else():
    found = [problem(causes.BROKER_DOWN, 1), problem(causes.WORKER_DOWN, 1), problem(causes.DISK_FULL, 1)]
    found += [problem(causes.STALLED, 2, "t/1"), problem(causes.STALLED, 2, "u/1")]
    [told] = for_tenant(found, "t")
    assert (told.subject, told.message, told.streams) == (
        "cluster",
        "the cluster takes no frames at the moment",
        ["t/1"],
    )


def test_one_broker_of_two_does_not_stop_the_cluster():
    alarms = [Alarm(kind="disk", broker=name, line="full; free some") for name in "ab"]
    assert [each.cause for each in broker_problems(alarms[:1], 2)] == [causes.BROKER_DEGRADED]
    assert [each.cause for each in broker_problems(alarms, 2)] == [causes.BROKER_ALARM] * 2


def test_a_queue_that_shows_no_consumer_though_its_worker_runs_it_is_stuck():
    world = running()
    queues = [QueueDepth(0, has_consumer=False), QueueDepth(3, has_consumer=True), QueueDepth(0, has_consumer=True)]
    places = [activities(world.records, world.membership, {"t/cam": each})["t/cam"].waits_at for each in queues]
    assert places == ["queue", "broker", None]


def test_a_worker_that_leaves_because_its_gpu_failed_is_missed():
    world = running()
    keep_attendance(world)
    failed = [DeviceReport(id="cuda:0", name="gpu", slots=1, fault="it fell off the bus")]
    world.membership.hear(world.beating.pop("a").model_copy(update={"gone": True, "devices": failed}), world.now_s)
    assert keep_attendance(world) == ["worker/a"]


def test_a_service_that_comes_back_after_a_goodbye_replaces_nobody():
    world = running()
    world.worker("b")
    keep_attendance(world)
    del world.beating["a"]
    restart_the_listener(world)
    heartbeat = world.beating.pop("b")
    world.membership.hear(heartbeat.model_copy(update={"gone": True}), world.now_s)
    assert keep_attendance(world) == ["worker/a"]
    world.beating["b"] = heartbeat
    assert keep_attendance(world) == ["worker/a"]


def test_a_worker_that_dies_just_after_the_cluster_was_restarted_is_missed():
    world = running()
    keep_attendance(world)
    world.delete(ServiceRecord, "worker/a")
    restart_the_listener(world)
    keep_attendance(world, after_s=1)
    del world.beating["a"]
    assert keep_attendance(world) == ["worker/a"]


def test_a_recording_is_not_finished_while_its_frames_are_stuck_on_the_broker():
    world = running(source="/clip.mp4", delivery="lossless")
    world.put(Assignment(name="t/cam", worker="a", finished_source="/clip.mp4"))
    assert status(world, standstills={"t/cam": Standstill(7, is_overdue=True)}).streams[0].state == "finished"
    now = status(world, standstills={"t/cam": Standstill(7, "broker")})
    assert (now.streams[0].state, [each.cause for each in now.problems]) == ("stalled", [causes.STALLED])


def test_a_dead_camera_stays_a_problem_while_its_stream_has_another():
    world = running(source="rtsp://cam/1")
    world.put(Assignment(name="t/cam", worker="a", ingest="i", admitted_fps=1))
    world.member("ingest", "i", {"t/cam": "running"}, {"camera": "unreachable", "reason": "it is off; plug it in"})
    world.wait(1)
    [camera] = status(world).problems
    world.member("worker", "a", {"t/cam": "starting"}, {"reason": "cannot reach RabbitMQ; start it"})
    world.wait(1)
    assert camera in status(world).problems
    del world.beating["a"]
    world.wait(2)
    assert camera in status(world).problems


def test_a_stream_that_joins_an_older_problem_keeps_its_own_time():
    onsets, began = Onsets({}, 0), {"t/1": 10, "t/2": 500}
    assert onsets.stamp([problem(causes.IDLE, 10, "t/1", "t/2")], 700, began)[0].since == 10
    assert onsets.stamp([problem(causes.IDLE, 500, "t/2")], 701, began)[0].since == 500


def test_streams_that_lost_their_place_with_a_worker_are_that_workers_problem():
    [found] = root_causes([problem(causes.WORKER_DOWN, 100), problem(causes.UNPLACED, 102, "t/1")])
    assert (found.cause, found.streams) == (causes.WORKER_DOWN, ["t/1"])


def test_a_worker_that_is_busy_with_other_streams_is_not_said_to_hang():
    world = running(reported={"held": 5, "quiet_s": 9})
    assert activities(world.records, world.membership, {})["t/cam"].waits_at == "worker"
    beat = world.beating["a"]
    other = beat.streams[0].model_copy(update={"stream": "t/other", "quiet_s": 0.2})
    world.beating["a"] = beat.model_copy(update={"streams": [*beat.streams, other]})
    world.wait(1)
    place = activities(world.records, world.membership, {})["t/cam"].waits_at
    [found] = status(world, standstills={"t/cam": Standstill(7, place)}).problems
    assert found.fix.startswith("add capacity")


def test_a_tenant_is_not_told_to_restart_what_it_cannot():
    seen = Observations(standstills={"t/cam": Standstill(7, "queue")})
    world = running()
    [found] = build_status(world.records, world.membership, seen, world.now_s, for_tenants=True).problems
    assert found.fix == "tell the cluster's admin"


def test_a_disk_alarm_has_its_own_time_and_gives_way_to_the_problem_of_its_disk():
    onsets, alarms = Onsets({}, 0), [Alarm(kind=kind, broker="a", line=f"{kind}; fix") for kind in ("memory", "disk")]
    onsets.stamp(broker_problems(alarms[:1], 1), 10)
    [alarm] = onsets.stamp(broker_problems(alarms[1:], 1), 12)
    assert alarm.since == 12
    assert [each.cause for each in root_causes([alarm, problem(causes.DISK_FULL, 100)])] == [causes.DISK_FULL]
