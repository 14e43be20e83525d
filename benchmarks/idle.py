"""What `dualplane up` costs when it has nothing to do: processor time, memory, its start, and `dualplane status`.

python -m benchmarks.idle --json
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil

from benchmarks.data import data_folder
from benchmarks.people import DETECTOR
from benchmarks.serving.processes import environment, family, memory
from dualplane.cli.local.processes import ChildProcess
from dualplane.client import Cluster, Status, Stream, connect
from tests.support.testbed.workload import noise_jpeg

COMMAND = (sys.executable, "-m", "dualplane.cli")
MODEL = "detector"
WORKERS = 2
STREAMS = 4
FPS = 2
PATIENCE_S = 120.0
SETTLE_S = 10.0
STATUS_RUNS = 5
FRAME_BYTES = 14_000
BROKERS = {"beam.smp": "rabbitmq", "nats-server": "nats"}


def cpu_s(up: ChildProcess, status: Status) -> Counter[str]:
    """By service or broker, each with its children, living or ended. What is left counts as `up`."""
    names = {each.pid: each.name for each in (*status.workers, *status.services)}
    spent = Counter[str]()
    for process in family([up.pid]):
        with contextlib.suppress(psutil.NoSuchProcess):
            owners = (names.get(each.pid) or BROKERS.get(each.name()) for each in (process, *process.parents()))
            spent[next(filter(None, owners), "up")] += sum(process.cpu_times()[:4])
    return spent


async def cores(up: ChildProcess, cluster: Cluster, seconds: float) -> dict[str, float]:
    await asyncio.sleep(SETTLE_S)
    status = await cluster.status()
    before, started_s = cpu_s(up, status), time.monotonic()
    await asyncio.sleep(seconds)
    after, taken_s = cpu_s(up, status), time.monotonic() - started_s
    if problems := (await cluster.status()).problems:
        sys.exit(f"the cluster is not well: {problems[0]}")
    return {name: round((after[name] - before[name]) / taken_s, 4) for name in sorted(after)}


async def wait_for_models(cluster: Cluster) -> None:
    """Until every worker runs a stream, and so has the model loaded."""
    async with asyncio.timeout(PATIENCE_S):
        while True:
            streams = (await cluster.status()).streams
            if len({each.worker for each in streams if each.state in ("running", "idle")}) == WORKERS:
                return
            await asyncio.sleep(0.5)


async def keep_sending(stream: Stream) -> None:
    image = noise_jpeg(FRAME_BYTES)
    while True:
        await stream.send(image)
        await asyncio.sleep(1 / FPS)


def time_status(variables: dict[str, str]) -> float:
    started_s = time.monotonic()
    subprocess.run([*COMMAND, "status"], env=variables, stdout=subprocess.DEVNULL, check=True, timeout=PATIENCE_S)
    return time.monotonic() - started_s


async def observe(up: ChildProcess, client: dict[str, str], seconds: float) -> dict[str, Any]:
    async with connect(client["DUALPLANE_URL"], client["DUALPLANE_TOKEN"]) as cluster:
        await wait_for_models(cluster)
        async with contextlib.AsyncExitStack() as stack:
            for name in [each.name for each in (await cluster.status()).streams]:
                stream = await stack.enter_async_context(cluster.publish(name))
                stack.callback(asyncio.create_task(keep_sending(stream)).cancel)
            busy = await cores(up, cluster, seconds)
        idle = await cores(up, cluster, seconds)
    memory_mb = memory(family([up.pid])).pss_mb
    status_s = statistics.median(time_status(environment() | client) for _ in range(STATUS_RUNS))
    return {
        "idle_cores": round(sum(idle.values()), 4),
        "memory_mb": round(memory_mb),
        "status_s": round(status_s, 2),
        "cores_by_process": idle,
        "cores_by_process_with_frames": busy,
    }


def measure(folder: Path, seconds: float) -> dict[str, Any]:
    model = DETECTOR.model_dump(exclude_defaults=True) | {"source": str(data_folder() / DETECTOR.source)}
    streams = {f"camera-{number}": {"model": MODEL, "fps": FPS} for number in range(STREAMS)}
    site, client_env = folder / "site.yaml", folder / "state" / "client.env"
    site.write_text(json.dumps({"version": 1, "models": {MODEL: model}, "streams": streams}))
    flags = ["--dir", client_env.parent, "--port", "0", "--workers", str(WORKERS)]
    up = ChildProcess("dualplane up", [*COMMAND, "up", *flags], environment(), folder / "up.log")
    started_s = time.monotonic()
    up.start()
    try:
        while not client_env.exists():
            if not up.running or time.monotonic() - started_s > PATIENCE_S:
                sys.exit(f"dualplane up did not start: {' '.join(up.last_log_lines(3))}")
            time.sleep(0.05)
        start_s = round(time.monotonic() - started_s, 1)
        client = dict(line.split("=", 1) for line in client_env.read_text().split())
        apply = [*COMMAND, "apply", "--file", str(site)]
        subprocess.run(apply, env=environment() | client, stdout=sys.stderr, check=True, timeout=PATIENCE_S)
        return {"start_s": start_s} | asyncio.run(observe(up, client, seconds))
    finally:
        up.stop(PATIENCE_S)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--seconds", type=float, default=60.0, help="that are timed, with frames and without")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="dualplane-idle-") as folder:
        figures = measure(Path(folder), options.seconds)
    print(json.dumps(figures, indent=None if options.json else 2))


if __name__ == "__main__":
    main()
