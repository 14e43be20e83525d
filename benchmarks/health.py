"""How soon `dualplane status --problems` names each fault, and how soon it is clean after the cure.

python -m benchmarks.health --json
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from dualplane.cli.local.cluster import LocalCluster
from dualplane.cli.terminal import say
from dualplane.client import Result, Status, Unavailable
from dualplane.schemas.api import causes
from tests.support.clusters.drills import DRILLS, LOSSLESS, Drill, DrillSite, drilled_site, is_well
from tests.support.disks.small_disk import SmallDisk, small_disk

PATIENCE_S = 90.0
LASTS_S = 15.0
SETTLE_S = 2.0
POLL_S = 0.2
DISK_FULL = "disk_full"
FAULTS = [*DRILLS, DISK_FULL]


async def seconds_until(site: DrillSite, holds: Callable[[Status], bool]) -> float | None:
    started_s = time.monotonic()
    while time.monotonic() - started_s < PATIENCE_S:
        with contextlib.suppress(Unavailable):
            if holds(await site.cluster.status()):
                return round(time.monotonic() - started_s, 1)
        await asyncio.sleep(POLL_S)
    status = await site.cluster.status()
    say(f"gave up at {[(each.cause, str(each)) for each in status.problems]} {[each.state for each in status.streams]}")
    return None


async def exit_status(site: DrillSite) -> int:
    environment = os.environ | {"DUALPLANE_URL": site.local.url, "DUALPLANE_TOKEN": site.local.token}
    command = [sys.executable, "-m", "dualplane.cli", "status", "--problems"]
    done = await asyncio.to_thread(subprocess.run, command, env=environment, stdout=sys.stderr, check=False, timeout=60)
    return done.returncode


async def run_drill(site: DrillSite, drill: Drill) -> dict[str, object]:
    fault = drill.fault(site)
    naming = asyncio.create_task(seconds_until(site, drill.is_named))  # The time to bring the fault about counts.
    await asyncio.to_thread(fault.__enter__)
    try:
        ends_s = time.monotonic() + LASTS_S
        named_s = await naming
        await asyncio.sleep(ends_s - time.monotonic())  # For symptoms that come late.
        problems, exit_during = len((await site.cluster.status()).problems), await exit_status(site)
    finally:
        cured_at = time.time()
        curing = asyncio.create_task(asyncio.to_thread(fault.__exit__, None, None, None))
    clean_s = await seconds_until(site, is_well)  # From the start of the cure, so a broker's start-up counts.
    await curing
    figures = {"named_s": named_s, "problems": problems, "exit_during": exit_during, "clean_s": clean_s}
    return figures | {"exit_after": await exit_status(site), "cured_at": cured_at}


async def fill_the_disk(local: LocalCluster, folder: Path, disk: SmallDisk) -> dict[str, object]:
    """Under the supervisor of `up`, with a reader that counts one lossless stream's results."""
    drill, arrivals = Drill(lambda _: disk.full(), causes.DISK_FULL, "disk of"), list[tuple[Result, float]]()

    async def read(results: AsyncIterator[Result]) -> None:
        async for result in results:
            arrivals.append((result, time.time()))

    async with drilled_site(local, folder) as site, site.cluster.subscribe(LOSSLESS, durable="all") as results:
        reading = asyncio.create_task(read(results))
        await seconds_until(site, is_well)
        await asyncio.sleep(SETTLE_S)
        figures = await run_drill(site, drill)
        await asyncio.sleep(SETTLE_S)
        reading.cancel()
    cured_at, pairs = figures.pop("cured_at"), itertools.pairwise(result for result, _ in arrivals)
    fresh = [seen_at for result, seen_at in arrivals if (result.captured_at or 0) > cured_at]
    missing = sum(after.seq - before.seq - 1 for before, after in pairs if before.run == after.run)
    return figures | {
        "flowing_s": round(fresh[0] - cured_at, 1) if fresh else None,
        "frames": len(arrivals),
        "lost": missing + sum(result.status != "ok" for result, _ in arrivals),
    }


async def run_drills(local: LocalCluster, folder: Path, names: list[str]) -> dict[str, dict[str, object]]:
    faults = {}
    async with drilled_site(local, folder) as site:
        for name in names:
            await seconds_until(site, is_well)
            await asyncio.sleep(SETTLE_S)
            faults[name] = await run_drill(site, DRILLS[name])
            del faults[name]["cured_at"]
            say(f"{name}: {faults[name]}")
    return faults


def measure(folder: Path, names: list[str]) -> dict[str, object]:
    faults = {}
    if drills := [name for name in names if name in DRILLS]:
        with LocalCluster(folder / "state", workers=2, disposable=True).running(restart=False) as local:
            faults = asyncio.run(run_drills(local, folder, drills))
    if DISK_FULL in names:
        with small_disk(folder / "disk") as disk, LocalCluster(disk.path / "state", disposable=True).running() as local:
            faults[DISK_FULL] = asyncio.run(fill_the_disk(local, folder, disk))

    def worst(key: str) -> float | None:
        values = [figures[key] for figures in faults.values()]
        return None if None in values else max(values)

    return {"named_s": worst("named_s"), "clean_s": worst("clean_s"), "problems": worst("problems"), "faults": faults}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--fault", action="append", choices=FAULTS, help="By default, all. A full disk needs root.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        figures = measure(Path(temporary), arguments.fault or FAULTS)
    print(json.dumps(figures, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
