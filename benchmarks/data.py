"""Where the benchmarks find outside data."""

import os
import sys
from pathlib import Path

VARIABLE = "DUALPLANE_BENCH_DATA"


def data_folder() -> Path:
    if not (folder := os.environ.get(VARIABLE)):
        sys.exit(f"set {VARIABLE} to the data folder that docs/developers/benchmarks.md describes")
    return Path(folder).absolute()
