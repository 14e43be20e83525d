"""One frame's step for all of a stream's zones and lines. Pure."""

from collections.abc import Container

from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.checkpoint import RegionState
from dualplane.schemas.wire.results import STILL, Event, Result
from dualplane.vision.events.geometry import TrackedBox
from dualplane.vision.events.lines import update_line
from dualplane.vision.events.zones import OUTAGE_S, cut_short, pass_time, update_zone

_LONGEST_STEP_S = 3600.0


def detect_events(
    state: RegionState, spec: StreamSpec, result: Result, *, after_outage: bool
) -> tuple[RegionState, list[Event]]:
    """Time is the sum of the forward steps of `captured_at`, so a clock that is set back undoes nothing."""
    clock_s = state.clock_s
    if result.captured_at is not None and state.captured_at is not None:
        clock_s += min(max(result.captured_at - state.captured_at, 0.0), _LONGEST_STEP_S)
    # Rounded, or the last bits of a Unix time would decide, and a recording would not always give the same.
    now_s, step_s = round(clock_s, 5), round(clock_s - state.clock_s, 5)
    if after_outage:
        state = interrupt(state, max(step_s - OUTAGE_S, 0.0))
    width, height = result.width or 1, result.height or 1
    sightings = [
        TrackedBox(
            each.track_id,
            each.label,
            (each.box[0] / width, each.box[1] / height, each.box[2] / width, each.box[3] / height),
        )
        for each in result.detections
        if each.track_id is not None
    ]
    occupants, sides, events = [], [], []
    for name, zone in spec.zones.items():
        inside = [occupant for occupant in state.occupants if occupant.zone == name]
        if result.status == STILL:
            inside, news = pass_time(zone, inside, now_s)
        else:
            inside, news = update_zone(name, zone, inside, sightings, now_s, step_s)
        occupants += inside
        events += news
    for name, line in spec.lines.items():
        beside, news = update_line(name, line, [side for side in state.sides if side.line == name], sightings, now_s)
        sides += beside
        events += news
    return RegionState(clock_s=clock_s, captured_at=result.captured_at, occupants=occupants, sides=sides), events


def interrupt(state: RegionState, unwatched_s: float = 0.0) -> RegionState:
    """Time in which nobody looked is no absence."""
    occupants = [
        each.model_copy(update={"interrupted": True, "unwatched_s": round(each.unwatched_s + unwatched_s, 5)})
        for each in state.occupants
    ]
    return state.model_copy(update={"occupants": occupants})


def end_visits(state: RegionState, reason: str, but_in: Container[str] = ()) -> tuple[RegionState, list[Event]]:
    """Gives a `leave` to each object that has entered, and that nobody will see leave."""
    ended = [each for each in state.occupants if each.zone not in but_in]
    if not ended:
        return state, []
    staying = [each for each in state.occupants if each.zone in but_in]
    return state.model_copy(update={"occupants": staying}), [cut_short(each, reason) for each in ended if each.entered]
