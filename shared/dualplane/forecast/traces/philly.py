"""Microsoft's Philly trace: a JSON list of jobs, each with its attempts."""

import json
import re
from collections.abc import Iterator
from sys import intern
from typing import Any

from dualplane.forecast.traces.files import MAX_JOBS, required, timestamp
from dualplane.policy.jobs.facts import JobFacts
from dualplane.schemas.errors import LineError

_BETWEEN_JOBS = re.compile(r"[\s,]+")
_END = re.compile(r"[\s,]*\]\s*")
_NOT_A_JOB = "this is not a job; give each a jobid, a submitted_time and a list of attempts, as in Philly's log"


def is_log(lines: list[str]) -> bool:
    first = next((line for line in lines if line.strip()), "")
    return re.match(r"\s*\[\s*([{\]]|$)", first) is not None


def read_log(lines: list[str]) -> list[JobFacts]:
    jobs = []
    for line, entry in _entries("\n".join(lines)):
        try:
            jobs.append(_job(entry, line))
        except (KeyError, TypeError, AttributeError):
            raise LineError(line, _NOT_A_JOB) from None
        if len(jobs) > MAX_JOBS:
            raise LineError(line, f"a trace may have {MAX_JOBS:,} jobs; cut it to a shorter period")
    return jobs


def _entries(text: str) -> Iterator[tuple[int, Any]]:
    """Each with the line on which it starts, which `json.loads` does not tell."""
    decoder = json.JSONDecoder()
    at, line, counted = text.index("[") + 1, 1, 0
    try:
        while not _END.fullmatch(text, at):
            at = gap.end() if (gap := _BETWEEN_JOBS.match(text, at)) else at
            line, counted = line + text.count("\n", counted, at), at
            entry, at = decoder.raw_decode(text, at)
            yield line, entry
    except json.JSONDecodeError as error:
        raise LineError(error.lineno, f"bad JSON ({error.msg}); mend it or download the file again") from None
    except (RecursionError, ValueError):
        raise LineError(line, _NOT_A_JOB) from None


def _job(entry: Any, line: int) -> JobFacts:
    attempts = entry["attempts"] or []
    spans_s = [_span_s(attempt, line) for attempt in attempts]
    # Without an end to its last attempt, the job still ran when the trace was taken.
    has_ended = bool(spans_s) and spans_s[-1] is not None
    sizes = [sum(len(machine.get("gpus") or []) for machine in attempt.get("detail") or []) for attempt in attempts]
    return JobFacts(
        id=str(entry["jobid"]),
        submit_s=required(_time(entry, "submitted_time", line), "submitted_time", line) if has_ended else 0.0,
        duration_s=sum(span_s or 0.0 for span_s in spans_s) if has_ended else None,
        user=intern(str(entry.get("user") or "")),
        tenant=intern(str(entry.get("vc") or "")),
        gpus=float(next((size for size in sizes if size), 0)),
    )


def _span_s(attempt: Any, line: int) -> float | None:
    start_s, end_s = _time(attempt, "start_time", line), _time(attempt, "end_time", line)
    return None if start_s is None or end_s is None or end_s < start_s else end_s - start_s


def _time(entry: Any, key: str, line: int) -> float | None:
    return timestamp(str(entry.get(key)), key, line)
