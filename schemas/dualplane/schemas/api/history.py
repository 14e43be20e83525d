"""What is asked of the history, and its answers. Times are Unix times unless they are dates."""

from datetime import UTC, datetime
from typing import Annotated, Final, Literal

from pydantic import AwareDatetime, Field

from dualplane.schemas.codec import Value
from dualplane.schemas.wire.results import Event

END_OF_TIME: Final = datetime(2200, 1, 1, tzinfo=UTC).timestamp()
MAX_EVENTS_A_PAGE: Final = 1000
MAX_ROWS: Final = 50_000
"""A question for counts, uptime or outcomes that would have more is refused."""

DownCause = Literal["camera", "no_frames", "overloaded", "failed", "dualplane"]
"""The camera gave no picture; a producer sent none; frames were late or dropped; they were bad, or the model failed;
or dualplane itself was not running the stream."""


class HistoryQuery(Value):
    """As the history service is asked. The gateway has read the times, and kept the pattern to the caller's tenant."""

    streams: str
    """A pattern, with its tenant or `*` for any."""
    since: float
    until: float
    """Not included."""
    timezone: str = "UTC"


class EventQuery(HistoryQuery):
    """An empty filter lets everything through."""

    types: tuple[str, ...] = ()
    zones: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()
    """With both zones and lines, an event may be of either."""
    labels: tuple[str, ...] = ()
    id: str | None = None
    muted: bool = False
    """Also those that a zone's cool-down held back."""
    order: Literal["newest", "oldest"] = "newest"
    limit: Annotated[int, Field(ge=1, le=MAX_EVENTS_A_PAGE)] = 100
    cursor: str | None = None


class CountQuery(HistoryQuery):
    """It covers every hour or day that the period touches, whole."""

    by: Literal["hour", "day"] = "hour"
    zones: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    total: bool = False
    """Add up the zones and lines of one name over all the streams."""
    offset: int = 0
    limit: int | None = None
    """Both count zones and lines, and not their rows."""


class OutcomeQuery(HistoryQuery):
    """It covers every minute that the period touches, whole. A pattern for all of a tenant's streams takes its jobs."""

    by: Literal["total", "stream", "minute"] = "stream"


class HistoryAnswer(Value):
    """What all answers have."""

    timezone: str
    """That of its dates."""
    behind: bool = False
    """The history is catching up, so the latest things may be missing."""


class StoredEvent(Event):
    """An event, with the frame in which it happened."""

    id: str
    stream: str
    run: str
    seq: int
    captured_at: float
    time: AwareDatetime
    """`captured_at` in the site's time zone."""
    width: int | None = None
    height: int | None = None
    """Of the frame, which `box` refers to. The picture may be smaller."""
    muted: bool = False


class EventPage(HistoryAnswer):
    """Some events, in the order that was asked for."""

    events: list[StoredEvent]
    next: str | None = None
    """The `cursor` for the next page, if there is one."""


class CountRow(Value):
    """One zone or line, in one hour or day. Its figures are absent, and not zero, if nothing was watched then."""

    start: AwareDatetime
    stream: str | None
    """None in a total."""
    zone: str | None = None
    line: str | None = None
    entered: int | None = None
    left: int | None = None
    left_to_right: int | None = None
    right_to_left: int | None = None
    mean_occupancy: float | None = None
    """How many objects were in the zone, on average over the time that was watched."""
    peak_occupancy: int | None = None
    mean_dwell_s: float | None = None
    longest_dwell_s: float | None = None
    """Both of the visits that ended then."""
    watched_s: float
    down_s: float
    """For how long the stream was down. In a total, these times are added up over the streams."""
    off_s: float = 0.0
    """For how long the zone or line did not exist, or was outside its schedule."""


class ZoneOccupancy(Value):
    """How many objects are in a zone now."""

    stream: str
    zone: str
    objects: int


class Counts(HistoryAnswer):
    """Oldest first, and with a row for each hour or day that has begun."""

    by: Literal["hour", "day"]
    rows: list[CountRow]
    occupancy: list[ZoneOccupancy] = []
    regions: int = 0
    """How many zones and lines have counts in the period, with those that `offset` and `limit` leave out."""


class DownSpell(Value):
    """A time in which a stream's frames were not looked at."""

    start: AwareDatetime
    end: AwareDatetime
    seconds: float
    cause: DownCause
    reason: str
    ongoing: bool = False


class StreamUptime(Value):
    """One stream, in the part of the period in which it existed."""

    stream: str
    start: AwareDatetime
    end: AwareDatetime
    up_s: float
    down_s: float
    share: float
    """Of the time, how much it was up."""
    spells: list[DownSpell]


class Uptime(HistoryAnswer):
    """By the streams' names."""

    streams: list[StreamUptime]


class OutcomeRow(Value):
    """So many frames had this outcome."""

    stream: str | None = None
    job: str | None = None
    """Instead of a stream. A total has neither."""
    start: AwareDatetime | None = None
    """Of the minute in which they were answered."""
    status: str
    """A result's, or `unknown` if their worker died before it had reported them."""
    reason: str | None = None
    frames: int


class Outcomes(HistoryAnswer):
    """What became of the frames."""

    rows: list[OutcomeRow]
