"""What the user is told about the files of a video job."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise

from dualplane.schemas.control.jobs import Segment
from dualplane.schemas.local_times import local_time, time_zone

_NAMED = 3


def plan_notes(segments: Sequence[Segment], zone: str, *, has_start: bool, left_out: Mapping[str, int]) -> list[str]:
    readable = [each for each in segments if not each.failure]
    notes = [*_times(readable, zone, has_start=has_start), *_recordings(readable)]
    if unreadable := [each.name for each in segments if each.failure]:
        notes.append(f"{_files(len(unreadable))} cannot be read: {some_of(unreadable)}")
    if left_out:
        kinds = [f"{count} {kind}" for kind, count in Counter(left_out).most_common()]
        notes.append(f"left out, since they are not named as videos: {some_of(kinds, 10)}")
    return notes


def some_of(names: Sequence[str], most: int = _NAMED) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _times(segments: list[Segment], zone: str, *, has_start: bool) -> Iterator[str]:
    moved = ", moved so that the first begins at --start" if has_start else ""
    wording = {
        "name": f"the name{moved or f', which is read as {zone} time unless it has a time zone'}",
        "header": f"the creation time in the header{moved}",
        "start": "--start" + (", one after another" if len(segments) > 1 else ""),
        "estimate": "--start, with the usual length assumed for each unreadable file before",
    }
    for source, words in wording.items():
        if times := [each.starts_at or 0.0 for each in segments if each.time_from == source]:
            first = local_time(min(times), time_zone(zone)).isoformat(" ", "seconds")
            yield f"the time of {_files(len(times))} comes from {words}; the first frame is at {first}"
    if unknown := [each.name for each in segments if each.starts_at is None]:
        fix = "submit those apart, with --start" if len(unknown) < len(segments) else "give it with --start"
        yield f"the time of {_files(len(unknown))} is not known ({some_of(unknown)}), so there is no captured_at; {fix}"


def _recordings(segments: list[Segment]) -> Iterator[str]:
    recordings = [list(files) for _, files in groupby(segments, lambda each: each.recording)]
    if len(segments) > 1:
        several = f"{len(recordings)} recordings, each with tracks of its own"
        yield f"the {len(segments)} files are {'one recording' if len(recordings) == 1 else several}"
    if repeating := sum(each.repeats_s > 0 for each in segments):
        yield f"in {_files(repeating)}, the first seconds repeat the file before, and are run only once"
    for earlier, later in pairwise(recordings):
        last, first = earlier[-1], later[0]
        if last.starts_at and first.starts_at and first.starts_at < last.starts_at + last.duration_s - 1:
            yield (
                f"some recordings cover the same time, such as those that start with {earlier[0].name} and "
                f"{first.name}, and all are counted; give each camera a job of its own"
            )
            return


def _files(count: int) -> str:
    return f"{count} file{'' if count == 1 else 's'}"
