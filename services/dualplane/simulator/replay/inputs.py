"""The files that describe a cluster to the replay."""

import json
import math
from pathlib import Path

from dualplane.forecast.traces.files import errors_in, lines_of, number, required
from dualplane.forecast.traces.tables import Cells, named_cells
from dualplane.schemas.csv_tables import stream_table
from dualplane.schemas.errors import InvalidInput, LineError
from dualplane.simulator.replay.cluster import Throughputs

MOST_GPUS = 1_000_000

_COUNTS = (("gpus",), ("nodes", "gpus_per_node"))
_HEADINGS = {"tenant", "gpus", "nodes", "gpus_per_node"}


def read_quotas(path: Path) -> dict[str, int]:
    """GPUs by tenant."""
    with errors_in(path):
        table = stream_table(lines_of(path), lambda cell: cell.strip().lower() in _HEADINGS)
        names = [cell.strip().lower() for cell in table[0].cells] if table else []
        columns = next((each for each in _COUNTS if {"tenant", *each} <= set(names)), None)
        if not table or not columns:
            raise LineError(1, "this lists no tenants; start it with the header tenant,gpus")
        quotas: dict[str, int] = {}
        for line, cells in named_cells(table[1], names):
            if cells["tenant"] in quotas:
                raise LineError(line, f"{cells['tenant']!r} is listed twice; remove one of the rows")
            quotas[cells["tenant"]] = _gpus(cells, columns, line)
        return quotas


def _gpus(cells: Cells, columns: tuple[str, ...], line: int) -> int:
    gpus = math.prod(required(number(cells[column], column, line), column, line) for column in columns)
    if not 1 <= gpus <= MOST_GPUS or gpus % 1:
        raise LineError(line, f"this makes {gpus:g} GPUs; give a whole number from 1 to {MOST_GPUS}")
    return int(gpus)


def read_throughputs(path: Path) -> Throughputs:
    """Gavel's layout. Of it, the programs that were timed on one GPU of every kind, alone."""
    wrong = InvalidInput(f"{path} is no table of throughputs; write {{KIND: {{PROGRAM: STEPS_PER_SECOND}}}} in JSON")
    try:
        with errors_in(path):
            table = json.loads("\n".join(lines_of(path)))
        kinds = [kind for kind in table if not kind.endswith("_unconsolidated")]
        rates = {
            program: {kind: _alone(table[kind].get(program, 0)) for kind in kinds}
            for program in table[kinds[0]]
            if not program.startswith("(") or program.endswith(", 1)")
        }
    except (ValueError, TypeError, AttributeError, LookupError, OverflowError, RecursionError):
        raise wrong from None
    if not (timed := {name: each for name, each in rates.items() if all(1e-9 < r < 1e9 for r in each.values())}):
        raise InvalidInput(f"{path} has no program with a throughput above 0 on every kind; add one")
    return timed


def _alone(entry: float | dict[str, float]) -> float:
    return float(entry["null"] if isinstance(entry, dict) else entry)
