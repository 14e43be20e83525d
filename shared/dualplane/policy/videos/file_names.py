"""What the name of a recorder's file says: when it starts, and which camera it is from."""

import re
from datetime import UTC, datetime
from typing import NamedTuple

from dualplane.schemas.local_times import time_zone

# Only with the year first, since nothing tells 05-04-2026 from 04-05-2026.
_DATE = r"(?<!\d)(?P<year>20\d\d)[-_./]?(?P<month>[01]\d)[-_./]?(?P<day>[0-3]\d)"
_JOIN = r"(?:[-_. T]|[-_ ]{2,3}| at |, )?"
_CLOCK = r"(?P<hour>[0-2]?\d(?!\d)|[0-2]\d)[-_.:h]?(?P<minute>[0-5]\d)[-_.:m]?(?P<second>[0-5]\d)s?"
_FRACTION = r"(?:\.?(?P<fraction>\d{3}(?:\d{3})?))?(?!\d)"
# Except in ISO 8601, a minus sign with four digits is a counter, or the time at which the file ends.
_OFFSET = r"\+\d\d:?\d\d|-\d\d:\d\d|(?:(?<=T\d{6})|(?<=T\d\d\D\d\d\D\d\d))-[01]\d[03]0"
_ZONE = rf"(?:\s?(?P<half>[AP]M)(?![a-z]))?(?:(?P<zone>Z|[-_ ]?UTC|{_OFFSET})(?![a-z\d+]))?"
_IN_THE_NAME = r"[^/]*$"
_FORMS = [
    re.compile(f"{form}(?={_IN_THE_NAME})", re.IGNORECASE)
    for form in (
        rf"{_DATE}{_JOIN}{_CLOCK}{_FRACTION}{_ZONE}",
        r"(?<![\da-z])(?P<unix>1[4-9]\d{8})(?P<fraction>\d{3})?(?![\da-z])",
        # The date is in a folder's name, and the hour may be too.
        rf"{_DATE}/(?P<between>(?:[^/]+/){{0,3}}(?:[^/]*?[-_ ])??)(?=\d\d(?:\D\d\d\D|\d{{4}}(?:\D|$))){_CLOCK}(?!\d)",
        rf"{_DATE}/(?P<hour>[0-2]\d)/(?P<between>[^/]+/)(?P<minute>[0-5]\d)\.(?P<second>[0-5]\d)(?P<frigate>$)",
        rf"{_DATE}/?(?P<hour>[0-2]\d)/(?P<minute>[0-5]\d)(?:[-_.m](?P<second>[0-5]\d)s?)?$",
        rf"{_DATE}{_JOIN}(?P<hour>[0-2]\d)[-.:h](?P<minute>[0-5]\d)(?!\d){_ZONE}",
    )
]
_DATED_FOLDER = re.compile(rf"{_DATE}(\d\d)?(?!\d)")
_HOUR_FOLDER = re.compile(r"(?<![^/])([01]\d|2[0-3])/")
_CHANGING = re.compile(
    r"\[[^]/]*]|(?<![a-z\d])(?<!cam.)(?<!camera.)(?<!ch.)(\d\d[.:-]\d\d[.:-]\d\d|(?=[a-f]*\d)[a-f\d]{3,})(?![a-z\d])"
)
"""What differs from one file of a camera to the next: tags, the time of its end, counters and checksums."""
_CAMERA_NUMBER = re.compile(r"(?<![a-z])(?:cam|camera|ch|chn|channel)[-_ ]?(\d+)")


class FileName(NamedTuple):
    """A file's name, with the folders that lead to it, taken apart."""

    time: datetime | None
    """With a time zone only if the name gives one."""
    has_seconds: bool
    camera: str
    """What is left without the time. It is the same for all the files of one camera."""

    @property
    def folder(self) -> tuple[str, ...]:
        """With the camera's number, if the name plainly has one."""
        return (self.camera.rpartition("/")[0], *_CAMERA_NUMBER.findall(self.camera))

    @property
    def series(self) -> tuple[str, ...]:
        """The same for names that differ only in a counter."""
        return (*self.folder, re.sub(r"\d+", "", self.camera))


def read_name(name: str) -> FileName:
    stem = re.sub(r"\.(?=\d*[A-Za-z])\w{1,5}$", "", name)
    for form in _FORMS:
        if (match := form.search(stem)) and (time := _time_of(parts := match.groupdict())):
            between = parts.get("between") or ""
            between = between if "frigate" in parts else _HOUR_FOLDER.sub("", between)
            before = re.sub(r"\d\dM\d\dS", "", _without_dates(stem[: match.start()]))
            camera = before + between + _CHANGING.sub("", stem[match.end() :].lower())
            return FileName(time, bool(parts.get("second") or parts.get("unix")), camera.lower())
    return FileName(None, False, _without_dates(stem).lower())


def above_the_date(folder: str) -> str:
    """The path up to a folder that is named by a date, which the names of the files below may then leave out."""
    return re.sub(rf"/{_DATED_FOLDER.pattern}(/[^/]+){{0,3}}$", "", folder) or "/"


def name_order(name: str) -> list[list[str | int]]:
    """Puts part-2 before part-10. Splitting leaves the numbers at the odd positions."""
    folders, slash, file = name.casefold().rpartition("/")
    parts = [*(folders.split("/") if slash else ()), *file.rsplit(".", 1)]
    return [[int(each) if at % 2 else each for at, each in enumerate(re.split(r"([0-9]+)", part))] for part in parts]


def _without_dates(path: str) -> str:
    """A camera's files go on in the folder of the next hour or day."""
    if not (date := _DATED_FOLDER.search(path)):
        return path
    return path[: date.start()] + _HOUR_FOLDER.sub("", _DATED_FOLDER.sub("", path[date.start() :]))


def _time_of(parts: dict[str, str | None]) -> datetime | None:
    microseconds = int((parts.get("fraction") or "").ljust(6, "0"))
    if unix := parts.get("unix"):
        return datetime.fromtimestamp(int(unix), UTC).replace(microsecond=microseconds)
    year, month, day, hour, minute, second = (
        int(parts.get(key) or 0) for key in ("year", "month", "day", "hour", "minute", "second")
    )
    if half := parts.get("half"):
        hour = hour % 12 + 12 * (half.upper() == "PM")
    zone = "Z" if "frigate" in parts else (parts.get("zone") or "").upper()
    try:
        own_zone = UTC if zone.endswith(("Z", "UTC")) else time_zone(zone) if zone else None
        return datetime(year, month, day, hour, minute, second, microseconds, own_zone)
    except ValueError:
        return None
