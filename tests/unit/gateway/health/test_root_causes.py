"""Since when a problem has lasted, and which problems another explains."""

from dualplane.gateway.health.root_causes import ProblemStartTimes, for_tenant, root_causes
from dualplane.gateway.health.services import broker_problems
from dualplane.schemas.api import causes
from dualplane.schemas.api.status import Problem
from dualplane.schemas.control.heartbeat import Alarm


def problem(cause, since=None, *streams, own=None):
    tenant = own or (streams[0].partition("/")[0] if streams else None)
    return Problem(subject=f"{cause} {streams}", message="m", cause=cause, since=since, tenant=tenant, streams=streams)


def test_a_problem_keeps_its_time_as_streams_join_and_through_a_lull_and_a_restart():
    times = ProblemStartTimes({}, 0)
    times.stamp([problem(causes.CAMERA, None, "t/1")], 10)
    times.stamp([], 12)
    assert times.stamp([problem(causes.CAMERA, None, "t/2", "t/1")], 14)[0].since == 10
    times = ProblemStartTimes(times.since, 100)
    times.stamp([], 110)
    assert times.stamp([problem(causes.CAMERA, None, "t/2")], 111)[0].since == 14
    times.stamp([], 200)
    assert times.stamp([problem(causes.CAMERA, None, "t/2")], 201)[0].since == 201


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


def test_a_stream_that_joins_an_older_problem_keeps_its_own_time():
    times, began = ProblemStartTimes({}, 0), {"t/1": 10, "t/2": 500}
    assert times.stamp([problem(causes.IDLE, 10, "t/1", "t/2")], 700, began)[0].since == 10
    assert times.stamp([problem(causes.IDLE, 500, "t/2")], 701, began)[0].since == 500


def test_streams_that_lost_their_place_with_a_worker_are_that_workers_problem():
    [found] = root_causes([problem(causes.WORKER_DOWN, 100), problem(causes.UNPLACED, 102, "t/1")])
    assert (found.cause, found.streams) == (causes.WORKER_DOWN, ["t/1"])


def test_a_disk_alarm_has_its_own_time_and_gives_way_to_the_problem_of_its_disk():
    times, alarms = (
        ProblemStartTimes({}, 0),
        [Alarm(kind=kind, broker="a", line=f"{kind}; fix") for kind in ("memory", "disk")],
    )
    times.stamp(broker_problems(alarms[:1], 1), 10)
    [alarm] = times.stamp(broker_problems(alarms[1:], 1), 12)
    assert alarm.since == 12
    assert [each.cause for each in root_causes([alarm, problem(causes.DISK_FULL, 100)])] == [causes.DISK_FULL]
