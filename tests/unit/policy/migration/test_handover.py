import pytest

from dualplane.policy.migration.handover import DEADLINES_S, Handover, HandoverObservation, advance, observe
from dualplane.schemas.control.messages import AbortMove, ProposeMove, Release
from dualplane.schemas.records.cluster import Move
from tests.support.fakes.cluster import FakeCluster

MOVE = Move(source="a", target="b", reason="why", at=0)


def steps_after(*observations):
    """Each observation is the time, and what differs from a reserved move whose target has not been heard from."""
    handover, steps = Handover("t/s", MOVE, epoch=1, step="reserving", since_s=0), []
    for now_s, fields in observations:
        handover, command = advance(handover, HandoverObservation(2, "a", MOVE, None)._replace(**fields), now_s)
        steps.append((handover.step, command and type(command)))
    return steps


UNRESERVED, WARM = {"epoch": 1, "reserved": None}, {"target_state": "standby"}


def test_a_handover_repeats_each_command_until_it_sees_the_effect():
    observations = [
        UNRESERVED,
        UNRESERVED,
        {},
        WARM,
        WARM,
        {"target_state": "running"},
        {"owner": "b", "reserved": None},
    ]
    assert steps_after(*enumerate(observations)) == [
        *[("reserving", ProposeMove)] * 2,
        ("warming", None),
        *[("releasing", Release)] * 2,
        ("committing", Release),
        ("done", None),
    ]


@pytest.mark.parametrize(
    ("step", "stuck"),
    [
        ("warming", {}),
        ("making room", WARM | {"lacks_room": True}),
        ("releasing", WARM),
        ("committing", {"target_state": "running"}),
    ],
)
def test_every_step_has_a_deadline_and_a_way_back(step, stuck):
    limit_s = DEADLINES_S[step]
    steps = steps_after((0, stuck), (limit_s, stuck), (limit_s + 1, stuck), (limit_s + 2, {"reserved": None}))
    assert [each for each, _ in steps] == [step, step, "undoing", "undone"]
    assert steps[2][1] is AbortMove


def test_a_handover_ends_when_it_is_ignored_called_off_or_the_model_fails():
    assert steps_after((3, UNRESERVED)) == steps_after((0, {"reserved": None})) == [("undone", None)]
    assert steps_after((0, {"target_state": "failed"})) == [("undoing", AbortMove)]


def lacks_room(cluster, after_s=1):
    cluster.wait(after_s)
    handover = Handover("t/s", MOVE, epoch=1, step="warming", since_s=0)
    assert not observe(handover, cluster.records, cluster.membership, []).lacks_room
    return observe(handover, cluster.records, cluster.membership, ["t/s"]).lacks_room


def test_large_frames_wait_until_a_gateway_has_made_room():
    cluster = FakeCluster()
    assert lacks_room(cluster)
    cluster.member("gateway", "g", room_made_for=["t/other"])
    assert lacks_room(cluster)
    cluster.member("gateway", "h", room_made_for=["t/s"])
    assert not lacks_room(cluster)
    assert steps_after((0, WARM | {"lacks_room": True}), (1, WARM)) == [("making room", None), ("releasing", Release)]


def test_a_stopping_worker_waits_for_a_gateway_that_pauses_but_not_for_one_that_is_gone():
    cluster = FakeCluster()
    cluster.member("worker", "a", leaving=True)
    cluster.member("gateway", "g")
    assert lacks_room(cluster)
    del cluster.beating["g"]
    assert lacks_room(cluster, after_s=5)
    assert not lacks_room(cluster, after_s=6)
