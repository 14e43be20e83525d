"""One frame's step for all of a stream's zones and lines, and the visits that end without one. Pure."""

from collections.abc import Container, Sequence
from datetime import tzinfo

from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.checkpoint import RegionState
from dualplane.schemas.wire.results import STILL, Result
from dualplane.vision.events.lines import update_line
from dualplane.vision.events.reporting import RawEvent
from dualplane.vision.events.timing import new_alarms, still_cooling, was_off_between, zones_on
from dualplane.vision.events.zones import cut_short, update_zone
from dualplane.vision.tracking.sightings import Sighting

OUTAGE_S = 1.0
"""A shorter gap in the frames hides no visit's end."""

_LONGEST_STEP_S = 3600.0


def detect_events(
    state: RegionState,
    spec: StreamSpec,
    timezone: tzinfo,
    result: Result,
    sightings: Sequence[Sighting],
    *,
    after_outage: bool,
) -> tuple[RegionState, list[RawEvent]]:
    """Time is the sum of the forward steps of `captured_at`, so a clock that is set back undoes nothing."""
    clock_s = state.clock_s
    if result.captured_at is not None and state.captured_at is not None:
        clock_s += min(max(result.captured_at - state.captured_at, 0.0), _LONGEST_STEP_S)
    # Rounded, or the last bits of a Unix time would decide, and a recording would not always give the same.
    now_s, step_s = round(clock_s, 5), round(clock_s - state.clock_s, 5)
    if after_outage:
        state = interrupt(state, max(step_s - OUTAGE_S, 0.0))
    occupants, sides, events = [], [], []
    alarms, is_still = still_cooling(state.alarms, spec.zones, result.captured_at), result.status == STILL
    for name, zone in zones_on(spec.zones, result.captured_at, timezone).items():
        inside = [occupant for occupant in state.occupants if occupant.zone == name]
        cooling = [alarm.type for alarm in alarms if alarm.zone == name]
        inside, new_events = update_zone(
            name, zone, inside, sightings, now_s, step_s, is_still=is_still, cooling=cooling
        )
        alarms += new_alarms(name, zone, new_events, result.captured_at)
        occupants += inside
        events += new_events
    for name, line in spec.lines.items():
        beside = [side for side in state.sides if side.line == name]
        beside, new_events = update_line(name, line, beside, sightings, now_s)
        sides += beside
        events += new_events
    changes = {"clock_s": clock_s, "captured_at": result.captured_at, "occupants": occupants, "sides": sides}
    return state.model_copy(update=changes | {"alarms": alarms}), events


def follow_schedules(
    state: RegionState, spec: StreamSpec, timezone: tzinfo, captured_at: float | None
) -> tuple[RegionState, list[RawEvent]]:
    """Ends the visits in zones that are off, or that have been off since the last frame."""
    now = captured_at if spec.scheduled_zones else None
    if now is None and state.scheduled_at is None:
        return state, []
    on = zones_on(spec.zones, now, timezone)
    kept = [name for name, zone in on.items() if not was_off_between(zone, state.scheduled_at, now, timezone)]
    return end_visits(state.model_copy(update={"scheduled_at": now}), "its zone's schedule ended", but_in=kept)


def interrupt(state: RegionState, unwatched_s: float = 0.0) -> RegionState:
    """Notes an outage, whose time does not count towards an occupant being unseen."""
    occupants = [
        each.model_copy(update={"interrupted": True, "unwatched_s": round(each.unwatched_s + unwatched_s, 5)})
        for each in state.occupants
    ]
    return state.model_copy(update={"occupants": occupants})


def end_visits(state: RegionState, reason: str, but_in: Container[str] = ()) -> tuple[RegionState, list[RawEvent]]:
    """Gives a `leave` to each object that has entered, and that nobody will see leave."""
    ended = [each for each in state.occupants if each.zone not in but_in]
    if not ended:
        return state, []
    staying = [each for each in state.occupants if each.zone in but_in]
    return state.model_copy(update={"occupants": staying}), [cut_short(each, reason) for each in ended]
