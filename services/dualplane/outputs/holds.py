"""Which messages an output's schedule or cool-down holds back. Pure, and by the time of the event, never of sending."""

from collections.abc import Mapping
from datetime import tzinfo
from typing import Literal, NamedTuple

from dualplane.outputs.sink import OutputMessage, Subject, Trigger
from dualplane.schemas.site.outputs import Selection
from dualplane.schemas.site.schedules import is_on

Hold = Literal["off_schedule", "in_cooldown"]

_ONLINE = "online"


class LastSent(NamedTuple):
    """The last event about a subject that the endpoint took."""

    at: float
    camera_state: str | None


def hold_of(
    message: OutputMessage, selection: Selection, zone: tzinfo, last_sent: Mapping[Subject, LastSent]
) -> Hold | None:
    """None if it is to be sent. One event that is not held back is enough for a whole result."""
    holds = [_hold_of(each, selection, zone, last_sent.get(each.subject)) for each in message.triggers]
    return holds[0] if holds and all(holds) else None


def to_remember(
    message: OutputMessage, selection: Selection, zone: tzinfo, last_sent: Mapping[Subject, LastSent]
) -> dict[Subject, LastSent]:
    """Once it has been sent. An event that was held back and only came along in a result prolongs no cool-down."""
    return {
        each.subject: LastSent(each.at, each.camera_state)
        for each in message.triggers
        if each.at is not None
        and (each.camera_state or selection.cooldown)
        and not _hold_of(each, selection, zone, last_sent.get(each.subject))
    }


def _hold_of(trigger: Trigger, selection: Selection, zone: tzinfo, last: LastSent | None) -> Hold | None:
    if trigger.at is None:
        return None
    if trigger.camera_state and last and last.camera_state != _ONLINE:
        return None  # Whoever was told that a camera is down is told what becomes of it.
    if selection.schedule and not is_on(selection.schedule, trigger.at, zone):
        return "off_schedule"
    if trigger.camera_state:
        return None  # A change that was left out would leave the endpoint with the wrong state.
    # In both directions, so that one frame with a time far ahead does not silence all that follow.
    is_soon = last and selection.cooldown and abs(trigger.at - last.at) < selection.cooldown
    return "in_cooldown" if is_soon else None
