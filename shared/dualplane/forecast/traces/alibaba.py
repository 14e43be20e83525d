"""Alibaba's PAI trace of 2020: tables without headers, joined into one job for each row of the job table."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from sys import intern

from dualplane.forecast.traces.files import errors_in, lines_of, number
from dualplane.forecast.traces.tables import Cells, named_cells
from dualplane.policy.jobs.facts import JobFacts
from dualplane.schemas.csv_tables import stream_rows
from dualplane.schemas.errors import InvalidInput

_JOBS, _TASKS, _TAGS = "pai_job_table", "pai_task_table", "pai_group_tag_table"
_COLUMNS = {
    _JOBS: "job_name inst_id user status start_time end_time",
    _TASKS: "job_name task_name inst_num status start_time end_time plan_cpu plan_mem plan_gpu gpu_type",
    _TAGS: "inst_id user gpu_type_spec group workload",
}
_STATUSES = frozenset({"Terminated", "Failed", "Running", "Waiting", "status"})
_ENDINGS = (".csv", ".csv.gz", ".tar.gz", ".tar")
_FIRST_LINES = 100


@dataclass(slots=True)
class _Tasks:
    """Those of one job."""

    start_s: float | None = None
    end_s: float | None = None
    gpus: float = 0.0
    cpus: float = 0.0
    device: str = ""


def table_in(lines: list[str]) -> str | None:
    """Which table these lines are, if it is that of the jobs or of the tasks."""
    first = next(stream_rows([line for line in lines[:_FIRST_LINES] if line.count('"') % 2 == 0]), None)
    cells = [cell.strip() for cell in first.cells] if first else []
    if len(cells) < 4 or cells[3] not in _STATUSES or (cells[3] == "status" and cells[0] != "job_name"):
        return None
    return next((table for table in (_JOBS, _TASKS) if len(cells) == len(_COLUMNS[table].split())), None)


def is_other_table(path: Path) -> bool:
    """The tables that hold no jobs have nothing in their content to tell them by."""
    return re.match(r"pai_\w+_(table|spec|metric)\.", path.name) is not None


def read_tables(named: Path, table: str | None) -> list[JobFacts]:
    """`named` holds `table`, or another of the trace's tables. The rest lie beside it."""
    paths = {name: named if name == table else _beside(named, name) for name in _COLUMNS}
    jobs_path, tasks_path, tags_path = paths.values()
    if jobs_path is None or tasks_path is None:
        missing = _JOBS if jobs_path is None else _TASKS
        raise InvalidInput(f"{named} is one table of Alibaba's trace; put {missing}.tar.gz or .csv beside it")
    with errors_in(tasks_path):
        tasks = _tasks_by_job(tasks_path)
    groups = {}
    if tags_path:
        with errors_in(tags_path):
            groups = {cells["inst_id"]: intern(cells["group"]) for _, cells in _rows(tags_path, _TAGS)}
    with errors_in(jobs_path):
        return [
            _job(cells, line, tasks.get(cells["job_name"]) or _Tasks(), groups.get(cells["inst_id"], ""))
            for line, cells in _rows(jobs_path, _JOBS)
        ]


def _beside(named: Path, table: str) -> Path | None:
    return next((path for ending in _ENDINGS if (path := named.with_name(table + ending)).is_file()), None)


def _rows(path: Path, table: str) -> Iterator[tuple[int, Cells]]:
    names = _COLUMNS[table].split()
    # Alibaba publishes the headers apart, and people add them.
    return named_cells((row for row in stream_rows(lines_of(path)) if row.cells[0].strip() != names[0]), names)


def _tasks_by_job(path: Path) -> dict[str, _Tasks]:
    by_job: dict[str, _Tasks] = {}
    for line, cells in _rows(path, _TASKS):
        start_s, end_s, count, gpu_percent, cpu_percent = (
            number(cells[name], name, line) for name in ("start_time", "end_time", "inst_num", "plan_gpu", "plan_cpu")
        )
        tasks = by_job.setdefault(cells["job_name"], _Tasks())
        if start_s:  # The trace writes 0 for a time that it lacks.
            tasks.start_s = min(start_s, tasks.start_s or start_s)
        if end_s:
            tasks.end_s = max(end_s, tasks.end_s or end_s)
        tasks.gpus += (count or 1) * (gpu_percent or 0) / 100
        tasks.cpus += (count or 1) * (cpu_percent or 0) / 100
        if gpu_percent and not tasks.device:
            tasks.device = intern(cells["gpu_type"])
    return by_job


def _job(cells: Cells, line: int, tasks: _Tasks, group: str) -> JobFacts:
    submit_s = number(cells["start_time"], "start_time", line)
    end_s = tasks.end_s or number(cells["end_time"], "end_time", line)
    duration_s = None
    if cells["status"] == "Terminated" and submit_s is not None and tasks.start_s and end_s and end_s >= tasks.start_s:
        duration_s = end_s - tasks.start_s
    return JobFacts(
        id=cells["job_name"],
        submit_s=submit_s or 0.0,
        duration_s=duration_s,
        user=intern(cells["user"]),
        image=group,
        gpus=tasks.gpus,
        cpus=tasks.cpus,
        device=tasks.device,
    )
