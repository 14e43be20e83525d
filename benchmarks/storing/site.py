"""A site of 500 cameras, each with a zone and a line, and what its workers would send in one day."""

import random
from collections.abc import Iterator
from datetime import UTC, datetime

from dualplane.schemas.site.spec import LineSpec, StreamSpec, ZoneSpec
from dualplane.schemas.units import DAY_S
from dualplane.schemas.wire.history import OutcomeReport, OutcomeSpan, StreamOutcomes
from dualplane.schemas.wire.results import OK, Event, Result

TENANT = "site"
TIMEZONE = "Europe/Berlin"
FIRST_DAY = datetime(2026, 1, 1, tzinfo=UTC).timestamp()
CAMERAS = [f"{TENANT}/camera-{n:03}" for n in range(500)]
SPEC = StreamSpec(
    model="people",
    zones={"hall": ZoneSpec(points=((0, 0), (1, 0), (1, 1)))},
    lines={"gate": LineSpec(points=((0, 1), (1, 0)))},
)
RARE_LABEL = "dog"
DAY_DIGITS = 4
"""The day's number is the run, and the end of each id. Otherwise all days have the same events."""

_BUSY_CAMERAS = 25
"""They have half of the events."""
_FPS = 5
_OUTAGE_S = 600.0
_WEEK_S = 7 * DAY_S


def results_of(day: int, events: int) -> list[Result]:
    """A third each of entries, exits and crossings, in the order of time and each in a frame of its own."""
    rng = random.Random(0)
    happened = []
    for visit in range(-(-events // 3)):
        camera = rng.choice(CAMERAS[:_BUSY_CAMERAS] if visit % 2 else CAMERAS[_BUSY_CAMERAS:])
        label = rng.choice(("person",) * 4 + ("car",)) if visit else RARE_LABEL
        seconds = round(rng.uniform(2, 300), 2)
        start_s, who = rng.randrange(int(DAY_S) - 301), {"label": label, "track_id": visit}
        direction = rng.choice(("left_to_right", "right_to_left"))
        happened += [
            (start_s, camera, Event(type="enter", zone="hall", **who)),
            (start_s + 1, camera, Event(type="cross", line="gate", direction=direction, **who)),
            (start_s + int(seconds), camera, Event(type="leave", zone="hall", seconds=seconds, seen=True, **who)),
        ]
    inside, results, run = dict.fromkeys(CAMERAS, 0), [], f"{day:0{DAY_DIGITS}}"
    for at_s, camera, event in sorted(happened, key=lambda each: each[0])[:events]:
        inside[camera] += {"enter": 1, "leave": -1}.get(event.type, 0)
        fields = {
            "id": rng.randbytes(16).hex()[:-DAY_DIGITS] + run,
            "picture": rng.randbytes(16).hex(),
            "box": tuple(round(rng.uniform(0, 360), 1) for _ in range(4)),
            "occupancy": inside[camera] if event.zone else None,
        }
        frame = {"run": run, "seq": at_s * _FPS, "captured_at": FIRST_DAY + day * DAY_S + at_s}
        events_of_frame = [event.model_copy(update=fields)]
        results.append(Result(stream=camera, status=OK, width=640, height=360, events=events_of_frame, **frame))
    return results


def reports_between(since: float, until: float) -> Iterator[OutcomeReport]:
    """Each camera is down for ten minutes a week, at a time of its own."""
    for n, camera in enumerate(CAMERAS):
        start, end = since, since + _WEEK_S * (n + 1) / len(CAMERAS)
        while start < until:
            end = min(end, until)
            frames = int((end - start) * _FPS)
            span = OutcomeSpan(run=f"{start:.0f}", first=0, before=frames, status=OK, captured=(start, end))
            yield OutcomeReport(
                since=start, until=end, streams={camera: StreamOutcomes(spans=[span], frame_s=1 / _FPS)}
            )
            start, end = end + _OUTAGE_S, end + _WEEK_S
