import pytest

from dualplane.policy.migration.handover import DEADLINES_S, Handover, HandoverObservation, advance
from dualplane.schemas.control.messages import AbortMove, ProposeMove, Release
from dualplane.schemas.records.cluster import Move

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
    ("step", "stuck"), [("warming", {}), ("releasing", WARM), ("committing", {"target_state": "running"})]
)
def test_every_step_has_a_deadline_and_a_way_back(step, stuck):
    limit_s = DEADLINES_S[step]
    steps = steps_after((0, stuck), (limit_s, stuck), (limit_s + 1, stuck), (limit_s + 2, {"reserved": None}))
    assert [each for each, _ in steps] == [step, step, "undoing", "undone"]
    assert steps[2][1] is AbortMove


def test_a_handover_ends_when_it_is_ignored_called_off_or_the_model_fails():
    assert steps_after((3, UNRESERVED)) == steps_after((0, {"reserved": None})) == [("undone", None)]
    assert steps_after((0, {"target_state": "failed"})) == [("undoing", AbortMove)]
