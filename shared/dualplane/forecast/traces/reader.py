"""Reads a trace in any of the layouts, which it tells by the file's content."""

import logging
from pathlib import Path

from dualplane.forecast.traces import alibaba, philly, tables
from dualplane.forecast.traces.files import errors_in, lines_of
from dualplane.policy.jobs.facts import JobFacts
from dualplane.schemas.errors import InvalidInput

log = logging.getLogger(__name__)

_ENTRIES = ("cluster_log.csv*", "cluster_job_log*", "pai_job_table.[ct]*")


def read_trace(path: Path) -> list[JobFacts]:
    """The finished jobs, by submit time and then in the file's order."""
    found = _read(_entry_of(path))
    jobs = [job for job in found if job.duration_s is not None]
    if not jobs:
        raise InvalidInput(f"{path} holds no finished job; give a trace with at least one duration")
    if skipped := len(found) - len(jobs):
        log.warning("%s: skipped %d of %d jobs, which did not finish or have no duration", path, skipped, len(found))
    return sorted(jobs, key=lambda job: job.submit_s)


def _entry_of(path: Path) -> Path:
    if not path.is_dir():
        return path
    for pattern in _ENTRIES:
        if files := sorted(path.glob(pattern)):
            return files[0]
    raise InvalidInput(f"{path} holds no cluster_log.csv, cluster_job_log or pai_job_table; name the trace's file")


def _read(path: Path) -> list[JobFacts]:
    with errors_in(path):
        lines = lines_of(path)
        if philly.is_log(lines):
            return philly.read_log(lines)
        table = alibaba.table_in(lines)
        if table is None and not alibaba.is_other_table(path):
            return tables.read_jobs(lines)
    del lines  # They may take hundreds of megabytes.
    return alibaba.read_tables(path, table)
