"""Gives each file of a video job its time, and joins those that follow one another into recordings."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from itertools import groupby, pairwise
from typing import NamedTuple

from dualplane.policy.videos.file_names import FileName, name_order, read_name
from dualplane.schemas.api.jobs import TimeSource
from dualplane.schemas.control.jobs import Segment, VideoFacts
from dualplane.schemas.local_times import unix_time

_UNSET_CLOCKS_BEFORE = 1_104_537_600.0
"""2005. A clock that was never set starts in 1904, 1970 or 2000."""
_MOST_AHEAD_S = 86_400.0
_ROUNDING_S = 0.999
"""Names and headers count in whole seconds."""
_MOST_JITTER_S = 1.5
_MOST_GAP_S = 5.0
_MOST_OVERLAP_S = 30.0
"""Some recorders start each file with the last seconds of the one before."""


class Upload(NamedTuple):
    """One of a job's files. It has either facts or a failure."""

    file: str | None
    name: str
    facts: VideoFacts | None
    failure: str | None = None


@dataclass(eq=False)
class _File:
    """A file that can be read, while its place is worked out."""

    upload: Upload
    facts: VideoFacts
    name: FileName
    at: float | None = None
    """The Unix time at which it is said to start."""
    source: TimeSource | None = None
    start_s: float = 0.0
    repeats_s: float = 0.0

    @property
    def end_s(self) -> float:
        return self.start_s + self.facts.duration_s

    @property
    def series(self) -> Hashable:
        """Only files of one series can be one recording. A name without a time may be any word."""
        return self.facts.size, self.name.series if self.source == "name" else self.name.folder


def plan_segments(uploads: Sequence[Upload], start: float | None, zone: tzinfo, now: float) -> list[Segment]:
    """In the order in which they run: recordings by their time, those without one as given, and the unreadable."""
    files = [_File(each, each.facts, read_name(each.name)) for each in uploads if each.facts]
    # Names come first. Many cameras write local time into the header as if it were UTC, and a copy writes its own.
    _take_times({file: _named_time(file, zone) for file in files}, "name", now)
    _space_out_parts(files)
    _take_times({file: file.facts.created_at for file in files if file.at is None}, "header", now)
    if start is not None:
        _start_at(start, files, uploads)
    segments = [
        Segment(
            file=file.upload.file,
            name=file.upload.name,
            recording=number,
            starts_at=None if recording[0].at is None else recording[0].at + file.start_s,
            time_from=file.source,
            start_s=file.start_s,
            repeats_s=file.repeats_s,
            duration_s=file.facts.duration_s,
            rate=file.facts.rate,
        )
        for number, recording in enumerate(_recordings(files), 1)
        for file in recording
    ]
    return segments + [
        Segment(file=each.file, name=each.name, failure=each.failure) for each in uploads if each.failure
    ]


def expected_frames(segments: Sequence[Segment], fps: float | None) -> int | None:
    """An estimate, from the headers."""
    return round(sum((each.duration_s - each.repeats_s) * min(each.rate, fps or math.inf) for each in segments)) or None


def _named_time(file: _File, zone: tzinfo) -> float | None:
    """When summer time ends an hour comes twice, and only the header can tell which is meant."""
    if (time := file.name.time) is None:
        return None
    both = [unix_time(time.replace(fold=fold), zone) for fold in (0, 1)]
    return min(both, key=lambda at: abs(at - (file.facts.created_at or 0.0)))


def _take_times(times: Mapping[_File, float | None], source: TimeSource, now: float) -> None:
    """But not those of a series whose files would mostly overlap: they are counters, or tell when it was exported."""
    by_series = defaultdict[Hashable, list[_File]](list)
    for file, at in times.items():
        if at is not None and _UNSET_CLOCKS_BEFORE < at < now + _MOST_AHEAD_S:
            file.at, file.source = at, source
            by_series[file.name.camera if source == "name" else file.name.series].append(file)
    for series in by_series.values():
        pairs = [(a, b) for a, b in pairwise(sorted(series, key=_time)) if source == "header" or a.at != b.at]
        if 2 * sum(-_gap_s(a, b) > max(a.facts.duration_s / 2, _ROUNDING_S) for a, b in pairs) > len(pairs):
            for file in series:
                file.at, file.source = None, None


def _space_out_parts(files: list[_File]) -> None:
    """Numbered parts may all be named after the start of the whole. They must end before the camera's next file."""
    named = sorted((file for file in files if file.at), key=lambda file: (file.name.camera, _time(file)))
    for _, of_camera in groupby(named, lambda file: file.name.camera):
        groups = [sorted(same, key=lambda file: name_order(file.upload.name)) for _, same in groupby(of_camera, _time)]
        has_room = all(
            _time(parts[0]) + sum(part.facts.duration_s for part in parts) <= _time(later[0]) + _MOST_JITTER_S
            for parts, later in pairwise(groups)
            if len(parts) > 1
        )
        for parts in groups:
            if has_room and len({part.upload.name.rpartition(".")[0] for part in parts}) == len(parts):
                for earlier, part in pairwise(parts):
                    part.at = _time(earlier) + earlier.facts.duration_s


def _start_at(start: float, files: list[_File], uploads: Sequence[Upload]) -> None:
    """Files with times keep their distances. Others play one after another."""
    times = [file.at for file in files if file.at is not None]
    if times and (len(times) == len(files) or any(file.source == "name" for file in files)):
        shift_s = start - min(times)
        for file in files:
            if file.at is not None:
                file.at += shift_s
        return
    by_name, series = {file.upload.name: file for file in files}, {file.name.series for file in files}
    usual_s = statistics.median(file.facts.duration_s for file in files) if files else 0.0
    source: TimeSource = "start"
    for upload in uploads:
        if found := by_name.get(upload.name):
            found.at, found.source = start, source
            start += found.facts.duration_s
        elif read_name(upload.name).series in series:
            start, source = start + usual_s, "estimate"


def _recordings(files: list[_File]) -> Iterator[list[_File]]:
    timed = sorted((file for file in files if file.at is not None), key=_time)
    of_camera = Counter(file.name.camera for file in files)
    recordings: dict[_File, list[_File]] = {}
    """By their first files."""
    still_open = defaultdict[Hashable, list[list[_File]]](list)
    for file in timed:
        nearby = still_open[file.series]
        nearby[:] = [each for each in nearby if _gap_s(each[-1], file) <= _MOST_GAP_S][-64:]
        if fitting := [each for each in nearby if _follows(each[-1], file, of_camera)]:
            _join(max(fitting, key=lambda each: _likeness(each[-1], file)), file)
        else:
            nearby.append(recordings.setdefault(file, [file]))
    latest: dict[Hashable, list[_File]] = {}
    for file in (file for file in files if file.at is None):
        series = file.facts.size, file.name.series
        if (recording := latest.get(series)) and _timestamps_go_on(recording[-1].facts, file.facts):
            file.start_s = recording[-1].end_s
            recording.append(file)
        else:
            latest[series] = recordings[file] = [file]
    yield from recordings.values()


def _time(file: _File) -> float:
    return file.at or 0.0


def _gap_s(earlier: _File, later: _File) -> float:
    return _time(later) - _time(earlier) - earlier.facts.duration_s


def _follows(earlier: _File, later: _File, of_camera: Counter[str]) -> bool:
    gap_s, shorter_s = _gap_s(earlier, later), min(earlier.facts.duration_s, later.facts.duration_s)
    if later.source == "name" and earlier.name.camera == later.name.camera:
        overlap_s = _MOST_OVERLAP_S if later.name.has_seconds else _MOST_JITTER_S
        return -gap_s <= min(overlap_s, max(shorter_s / 2, _ROUNDING_S))
    if later.source == "name" and max(of_camera[earlier.name.camera], of_camera[later.name.camera]) > 1:
        return False  # A number that comes again is a camera's, and no counter.
    return -min(_MOST_JITTER_S, max(shorter_s / 2, _ROUNDING_S)) <= gap_s <= _MOST_JITTER_S


def _likeness(earlier: _File, later: _File) -> int:
    return sum(a == b for a, b in zip(earlier.upload.name, later.upload.name, strict=False))


def _join(recording: list[_File], file: _File) -> None:
    """The frames' own times go on over the cut, unless the stated time is further off than its rounding explains."""
    earlier, stated_s = recording[-1], _time(file) - _time(recording[0])
    file.start_s = earlier.end_s if abs(stated_s - earlier.end_s) < _ROUNDING_S else stated_s
    if _gap_s(earlier, file) < -_MOST_JITTER_S:
        file.repeats_s = max(earlier.end_s - file.start_s, 0.0)
    recording.append(file)


def _timestamps_go_on(earlier: VideoFacts, later: VideoFacts) -> bool:
    """As in the pieces of one stream."""
    return abs(later.first_timestamp_s - earlier.first_timestamp_s - earlier.duration_s) < min(
        0.5, earlier.duration_s / 2
    )
