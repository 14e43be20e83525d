"""Traces that are one table with a header: the plain layout, and that of Helios."""

import re
from collections.abc import Callable, Iterator, Mapping
from sys import intern

from dualplane.forecast.traces.files import MAX_JOBS, number, required, timestamp
from dualplane.policy.jobs.facts import JobFacts
from dualplane.schemas.csv_tables import Row, stream_table, wrong_width
from dualplane.schemas.errors import LineError

_PLAIN = ("job_id", "submit_s", "duration_s")
_HELIOS = ("job_id", "submit_time", "duration", "gpu_num")
_OPTIONAL = ("user", "tenant", "gpus", "cpus", "image", "device", "vc", "cpu_num")
_HEADINGS = frozenset((*_PLAIN, *_HELIOS, *_OPTIONAL))
_SUMS = frozenset({"total", "totals", "total:", "grand total", "subtotal", "sum"})
_NO_HEADER = "start the file with the header job_id,submit_s,duration_s, or give an Alibaba, Philly or Helios trace"

Cells = Mapping[str, str]


def read_jobs(lines: list[str]) -> list[JobFacts]:
    table = stream_table(lines, lambda cell: _heading(cell) in _HEADINGS)
    if table is None:
        raise LineError(1, f"this is no trace; {_NO_HEADER}")
    header, rows = table
    names = [_heading(cell) for cell in header.cells]
    read = _layout_of(names, header.line)
    named = named_cells(rows, names)
    if ";" in lines[header.line - 1]:
        named = _without_thousands_points(named)
    return [read(cells, line) for line, cells in named]


def named_cells(rows: Iterator[Row], names: list[str]) -> Iterator[tuple[int, Cells]]:
    width = max(index for index, name in enumerate(names, start=1) if name)
    for count, (line, cells) in enumerate(rows, start=1):
        if count > MAX_JOBS:
            raise LineError(line, f"a trace may have {MAX_JOBS:,} rows; cut it to a shorter period")
        if len(cells) < width or any(map(str.strip, cells[len(names) :])):
            raise wrong_width(Row(line, cells), len(names))
        yield line, dict(zip(names, map(str.strip, cells), strict=False))


def _without_thousands_points(named: Iterator[tuple[int, Cells]]) -> Iterator[tuple[int, Cells]]:
    """Where spreadsheets separate with semicolons, they write a thousand as 1.000."""
    for line, cells in named:
        for name in ("submit_s", "duration_s", "duration"):
            if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cells.get(name, "")):
                fix = "save it without thousands separators, or with commas between the cells"
                raise LineError(line, f"{name} is {cells[name]!r}, which may be a fraction or thousands; {fix}")
        yield line, cells


def _heading(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _layout_of(names: list[str], line: int) -> Callable[[Cells, int], JobFacts]:
    is_helios = "submit_time" in names and "submit_s" not in names and ("gpu_num" in names or "vc" in names)
    if missing := [name for name in (_HELIOS if is_helios else _PLAIN) if name not in names]:
        raise LineError(line, f"the header lacks {', '.join(missing)}; add or rename a column")
    if twice := sorted(name for name in _HEADINGS if names.count(name) > 1):
        raise LineError(line, f"the header has {twice[0]} twice; remove one of the columns")
    return _helios_job if is_helios else _plain_job


def _plain_job(cells: Cells, line: int) -> JobFacts:
    return JobFacts(
        id=_job_id(cells, line),
        submit_s=required(number(cells["submit_s"], "submit_s", line), "submit_s", line),
        duration_s=required(number(cells["duration_s"], "duration_s", line), "duration_s", line),
        user=intern(cells.get("user", "")),
        tenant=intern(cells.get("tenant", "")),
        image=intern(cells.get("image", "")),
        gpus=number(cells.get("gpus", "0"), "gpus", line) or 0.0,
        cpus=number(cells.get("cpus", "0"), "cpus", line) or 0.0,
        device=intern(cells.get("device", "")),
    )


def _helios_job(cells: Cells, line: int) -> JobFacts:
    return JobFacts(
        id=_job_id(cells, line),
        submit_s=required(timestamp(cells["submit_time"], "submit_time", line), "submit_time", line),
        duration_s=number(cells["duration"], "duration", line),
        user=intern(cells.get("user", "")),
        tenant=intern(cells.get("vc", "")),
        gpus=number(cells["gpu_num"], "gpu_num", line) or 0.0,
        cpus=number(cells.get("cpu_num", "0"), "cpu_num", line) or 0.0,
    )


def _job_id(cells: Cells, line: int) -> str:
    if not cells["job_id"]:
        raise LineError(line, "job_id is empty; fill it in or remove this job")
    if cells["job_id"].lower() in _SUMS:
        raise LineError(line, "this row is a total and no job; remove it")
    return cells["job_id"]
