"""One frame's step for all of a stream's zones and lines. Pure."""

from dualplane.schemas.results import STILL, Event, Result
from dualplane.schemas.site import StreamSpec
from dualplane.schemas.zones import WatchState
from dualplane.vision.events.lines import watch_line
from dualplane.vision.events.plane import Sighting
from dualplane.vision.events.zones import pass_time, watch_zone

_LONGEST_STEP_S = 3600.0


def watch(state: WatchState, spec: StreamSpec, result: Result) -> tuple[WatchState, list[Event]]:
    """Time is the sum of the forward steps of `captured_at`, so a clock that is set back undoes nothing."""
    step_s = 0.0
    if result.captured_at is not None and state.captured_at is not None:
        step_s = min(max(result.captured_at - state.captured_at, 0.0), _LONGEST_STEP_S)
    now_s, (width, height) = state.clock_s + step_s, (result.width or 1, result.height or 1)
    sightings = [
        Sighting(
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
            inside, news = watch_zone(name, zone, inside, sightings, now_s, step_s)
        occupants += inside
        events += news
    for name, line in spec.lines.items():
        beside, news = watch_line(name, line, [side for side in state.sides if side.line == name], sightings, now_s)
        sides += beside
        events += news
    return WatchState(clock_s=now_s, captured_at=result.captured_at, occupants=occupants, sides=sides), events
