"""How soon `dualplane status --problems` names each fault, and how soon it is clean after the cure.

python -m benchmarks.health --json
"""

import argparse
import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.drills import DRILLS, Drill, Site, drilled_site, is_well
from dualplane.cli.local.cluster import LocalCluster
from dualplane.cli.output import say
from dualplane.client import Status, Unavailable

PATIENCE_S = 90.0
LASTS_S = 15.0
SETTLE_S = 2.0
POLL_S = 0.2


async def seconds_until(site: Site, holds: Callable[[Status], bool]) -> float | None:
    started_s = time.monotonic()
    while (taken_s := time.monotonic() - started_s) < PATIENCE_S:
        with contextlib.suppress(Unavailable):
            if holds(await site.cluster.status()):
                return round(taken_s, 1)
        await asyncio.sleep(POLL_S)
    status = await site.cluster.status()
    say(f"gave up at {[(each.cause, str(each)) for each in status.problems]} {[each.state for each in status.streams]}")
    return None


async def exit_status(site: Site) -> int:
    environment = os.environ | {"DUALPLANE_URL": site.local.url, "DUALPLANE_TOKEN": site.local.token}
    command = [sys.executable, "-m", "dualplane.cli", "status", "--problems"]
    done = await asyncio.to_thread(subprocess.run, command, env=environment, stdout=sys.stderr, check=False, timeout=60)
    return done.returncode


async def run_drill(site: Site, drill: Drill) -> dict[str, object]:
    fault = drill.fault(site)
    await asyncio.to_thread(fault.__enter__)
    try:
        ends_s = time.monotonic() + LASTS_S
        named_s = await seconds_until(site, drill.is_named)
        await asyncio.sleep(ends_s - time.monotonic())  # For symptoms that come late.
        problems, exit_during = len((await site.cluster.status()).problems), await exit_status(site)
    finally:
        curing = asyncio.create_task(asyncio.to_thread(fault.__exit__, None, None, None))
    clean_s = await seconds_until(site, is_well)  # From the start of the cure, so a broker's start-up counts.
    await curing
    figures = {"named_s": named_s, "problems": problems, "exit_during": exit_during, "clean_s": clean_s}
    return figures | {"exit_after": await exit_status(site)}


async def measure(local: LocalCluster, folder: Path, names: list[str]) -> dict[str, object]:
    faults = {}
    async with drilled_site(local, folder) as site:
        for name in names:
            await seconds_until(site, is_well)
            await asyncio.sleep(SETTLE_S)
            faults[name] = await run_drill(site, DRILLS[name])
            say(f"{name}: {faults[name]}")

    def worst(key: str) -> float | None:
        values = [figures[key] for figures in faults.values()]
        return None if None in values else max(values)

    return {"named_s": worst("named_s"), "clean_s": worst("clean_s"), "problems": worst("problems"), "faults": faults}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--fault", action="append", choices=DRILLS, help="By default, all.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with LocalCluster(folder / "state", workers=2, disposable=True).running(restart=False) as local:
            figures = asyncio.run(measure(local, folder, arguments.fault or list(DRILLS)))
    print(json.dumps(figures, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
