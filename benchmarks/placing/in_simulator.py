"""Runs a trial in the simulator: the real scheduler, migrator and workers, on virtual time and modelled links."""

import asyncio
import random
from functools import partial

from benchmarks.placing.arms import ARMS, run_control
from benchmarks.placing.engine import run_worker
from benchmarks.placing.search import Trial
from benchmarks.placing.sites import SitePlan, WorkerPlan
from benchmarks.placing.trial import Access, Log, run_trial
from dualplane.runtime.memory.control import MemoryControlPlane
from dualplane.runtime.memory.data import MemoryDataPlane
from dualplane.runtime.net.addresses import DEFAULT_BROKER
from dualplane.simulator.cluster.control_link import ControlLink
from dualplane.simulator.cluster.loop import VirtualLoop
from dualplane.simulator.cluster.network import NetworkLink
from dualplane.simulator.cluster.site import LAN_LATENCY_S, Process, SimulatedHost, SimulatedSite


def try_in_simulator(site: SitePlan, arm: str, streams: int, log: Log | None = None) -> Trial:
    loop = VirtualLoop()
    cluster = SimulatedSite(loop, random.Random(site.seed), latency_s=LAN_LATENCY_S)
    trial = loop.finish(_run(cluster, site, arm, streams, log))
    if loop.errors:
        raise RuntimeError(loop.errors[0])
    return trial


async def _run(cluster: SimulatedSite, site: SitePlan, arm: str, streams: int, log: Log | None) -> Trial:
    links = {each.name: NetworkLink(each.mbps, set_mbps=each.stated_mbps) for each in site.workers}

    async def shape(worker: str, mbps: float) -> None:
        links[worker].shape(mbps)

    async def connect(role: str) -> ControlLink:
        await (control := ControlLink(cluster.nats, cluster.network)).connect()
        return control

    cluster.start("control", lambda _: run_control(ARMS[arm], connect))
    for worker in site.workers:
        cluster.start(worker.name, partial(_work, worker), SimulatedHost([links[worker.name]]))
    await (control := MemoryControlPlane(cluster.nats)).connect()
    await asyncio.sleep(1)
    try:
        planes = {DEFAULT_BROKER: MemoryDataPlane(cluster.broker)}
        return await run_trial(site, streams, Access(control, planes, cluster.broker, shape), log)
    finally:
        await cluster.close()


async def _work(plan: WorkerPlan, process: Process) -> None:
    await process.control.connect()
    await run_worker(plan, process.control, process.planes)
