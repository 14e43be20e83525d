"""Runs a trial on a new testbed: real brokers, processes and shaped links. As a program, one of its processes."""

import asyncio
import contextlib
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

import uvloop

from benchmarks.placing.arms import ARMS, run_control
from benchmarks.placing.engine import run_worker
from benchmarks.placing.search import Trial
from benchmarks.placing.sites import SitePlan, generate_site
from benchmarks.placing.trial import Access, Log, run_trial
from dualplane.cli.assembly import RealPlanes
from dualplane.cli.local.processes import ChildProcess
from dualplane.runtime.control.nats.users import ADMIN
from dualplane.runtime.control.plane import HEARTBEATS, ControlPlane
from dualplane.runtime.data.brokers import close_all
from dualplane.runtime.service.logs import TEXT, configure_logging
from dualplane.runtime.service.settings import Settings
from dualplane.runtime.service.timing import wait_until
from dualplane.schemas.codec import decode
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.errors import Unavailable
from tests.support.testbed import Host, Testbed, WorkerHost

_ROOT = Path(__file__).parents[2]
_START_TIMEOUT_S = 60.0


class _SiteTestbed(Testbed):
    """Has the processes that the simulation has: the arm's control services and the site's workers."""

    def __init__(self, folder: Path, site: SitePlan, arm: str) -> None:
        # A lane is told the speed that its link starts with, which `try_on_testbed` then sets to the true one.
        hosts = {each.name: WorkerHost([each.stated_mbps], declare_mbps=True) for each in site.workers}
        super().__init__(folder, hosts, control=["scheduler"])
        self.amqp_admin_url = ""
        self._arguments = {"scheduler": arm, "worker": str(site.seed)}

    def serve(self, host: Host, role: str, name: str, **variables: str) -> ChildProcess | None:
        if role == "gateway":
            self.amqp_admin_url = variables["DUALPLANE_AMQP_ADMIN_URL"]
            return None
        argv = [sys.executable, "-m", __name__, role, self._arguments[role]]
        return self.spawn(host, name, argv, PYTHONPATH=str(_ROOT), **variables)

    async def wait_until_heard(self, *names: str) -> None:
        heard = set[str]()
        async with _connected(Settings(nats_url=self.nats_url)) as control:
            await control.subscribe(HEARTBEATS, lambda data: heard.add(decode(data, Heartbeat).name))
            if not await wait_until(lambda: heard >= self.services.keys(), _START_TIMEOUT_S, poll_s=0.1):
                silent = self.services[min(self.services.keys() - heard)]
                raise Unavailable(f"{silent.name} was not heard: {''.join(silent.last_log_lines(1))}")


def try_on_testbed(site: SitePlan, arm: str, streams: int, log: Log | None = None) -> Trial:
    with (
        tempfile.TemporaryDirectory(prefix="dualplane-capacity-") as folder,
        _SiteTestbed(Path(folder), site, arm).running() as testbed,
        testbed.server.entered(),  # Only there does RabbitMQ take new tenants.
    ):
        return uvloop.run(_run(testbed, site, streams, log))


async def _run(testbed: _SiteTestbed, site: SitePlan, streams: int, log: Log | None) -> Trial:
    async def shape(worker: str, mbps: float) -> None:
        await asyncio.to_thread(testbed.hosts[worker].data[0].shape, mbps)

    for worker in site.workers:
        await shape(worker.name, worker.mbps)
    settings = Settings(nats_url=testbed.nats_url, amqp_url=testbed.amqp_url, amqp_admin_url=testbed.amqp_admin_url)
    async with _connected(settings) as control, contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(close_all, planes := RealPlanes(settings).data())
        stack.push_async_callback((topology := RealPlanes(settings).topology(planes)).close)
        trial = await run_trial(site, streams, Access(control, planes, topology, shape), log)
    if ended := next((child for child in testbed.services.values() if not child.running), None):
        raise Unavailable(f"{ended.name} ended: {''.join(ended.last_log_lines(1))}")
    return trial


@contextlib.asynccontextmanager
async def _connected(settings: Settings, role: str = ADMIN) -> AsyncIterator[ControlPlane]:
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback((control := RealPlanes(settings).control(role)).close)
        await control.connect()
        yield control


async def _serve(role: str, argument: str) -> None:
    settings = Settings()
    async with contextlib.AsyncExitStack() as stack:

        async def connect(role: str) -> ControlPlane:
            return await stack.enter_async_context(_connected(settings, role))

        if role == "scheduler":
            await run_control(ARMS[argument], connect)
        else:
            plan = next(each for each in generate_site(int(argument)).workers if each.name == settings.name)
            await run_worker(plan, await connect(role), RealPlanes(settings).data(measured=True))


if __name__ == "__main__":
    configure_logging("info", TEXT)
    uvloop.run(_serve(*sys.argv[1:]))
