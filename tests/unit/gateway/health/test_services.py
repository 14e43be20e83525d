"""Problems of the brokers and the store."""

from dualplane.gateway.health.services import broker_problems
from dualplane.schemas.api import causes
from dualplane.schemas.control.heartbeat import Alarm, LaneReport
from tests.support.fakes.status import one_running_stream, status_of


def test_streams_that_run_on_after_the_store_was_lost_are_a_problem():
    cluster = one_running_stream()
    cluster.records.forget_before(1000)
    assert [(each.cause, each.streams) for each in status_of(cluster).problems] == [(causes.STORE_LOST, ["t/cam"])]


def test_a_lane_far_below_its_stated_speed_is_a_problem_with_a_fix():
    cluster = one_running_stream()
    speeds = {"capacity_bytes_per_s": 11e6, "capacity_from": "learned", "stated_bytes_per_s": 125e6}
    lanes = [LaneReport(broker="b", address="amqp://b", **speeds)]
    cluster.beating["a"] = cluster.beating["a"].model_copy(update={"lanes": lanes})
    cluster.wait(1)
    [problem] = status_of(cluster).problems
    assert (problem.subject, problem.cause) == ("worker a", causes.SLOW_LINK)
    assert problem.fix.startswith("check the link")


def test_one_broker_of_two_does_not_stop_the_cluster():
    alarms = [Alarm(kind="disk", broker=name, line="full; free some") for name in "ab"]
    assert [each.cause for each in broker_problems(alarms[:1], 2)] == [causes.BROKER_DEGRADED]
    assert [each.cause for each in broker_problems(alarms, 2)] == [causes.BROKER_ALARM] * 2
