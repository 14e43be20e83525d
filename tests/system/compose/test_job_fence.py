"""A runner on a real engine that is restarted or loses its power. The lease is short, and NATS is in memory."""

import asyncio
import contextlib
import itertools
import os
import signal

import docker
import pytest

from dualplane.policy.jobs import planner
from dualplane.runner import guard, lease, service, supervisor
from dualplane.runner.docker_engine import DockerEngine, DockerError, call
from dualplane.runner.service import OfferedResources
from dualplane.schemas.control.heartbeat import DeviceReport
from dualplane.schemas.limits import MIB
from tests.support.compose.engine import running_engine
from tests.support.services.runner_cluster import RunnerCluster
from tests.support.waiting import eventually

pytestmark = pytest.mark.docker

slow = pytest.mark.skipif(not os.environ.get("DUALPLANE_SLOW_TESTS"), reason="set DUALPLANE_SLOW_TESTS=1 to run it")

LEASE_S = 4
ONE_CORE = OfferedResources([DeviceReport(id="cpu", name="Xeon", slots=1)], 1024 * MIB, {})
# In a child, since all the job's processes must stop. Each line has the attempt and the box's uptime.
TICKING = """
trap 'exit 0' USR1
(while read -r now rest </proc/uptime; do echo $DUALPLANE_ATTEMPT $now; sleep 0.1; done) &
wait
"""


@pytest.fixture(scope="module")
def image():
    """The guard's has a shell, which is all that these jobs need."""
    return guard.make_guard_image()


@pytest.fixture(scope="module")
def box(image):
    with running_engine() as running:
        running.api = docker.APIClient(running.env["DOCKER_HOST"], version="auto")
        running.api.import_image_from_data(image.archive, "shell", "latest")
        yield running
        running.api.close()


class RealSite(RunnerCluster):
    """Its runners share one engine, and so one clock."""

    def __init__(self, folder, box, image):
        super().__init__(folder, "shell")
        self._api, self._guard_image = box.api, image

    async def add(self, name):
        return await self.add_box(name, DockerEngine(self._api, name, {}, self._guard_image, networked=False), ONE_CORE)

    async def run(self, script, name="j", tenant="default"):
        await self.submit(name, tenant, cpus=1, memory="32MiB", command=["/bin/sh", "-c", script])

    async def ticks(self, attempt, runner="a"):
        """From Docker, since a silent runner sends no log."""
        with contextlib.suppress(DockerError):  # It is not there yet, or no longer.
            log = await call(lambda: self._api.logs(f"dualplane-job-j-{attempt}-{runner}"))
            return [float(each) for each in log.split()[1::2]]
        return []

    async def has_exited(self):
        return (await call(lambda: self._api.inspect_container("dualplane-job-j-1-a")))["State"]["Status"] == "exited"

    async def finish(self, attempt, runner="a"):
        await call(lambda: self._api.kill(f"dualplane-job-j-{attempt}-{runner}", "SIGUSR1"))

    async def is_clean(self, runners="dualplane.runner"):
        ours = {"label": runners}
        return not await call(
            lambda: self._api.containers(all=True, filters=ours) or self._api.volumes(ours)["Volumes"]
        )


@pytest.fixture
async def site(box, image, tmp_path):
    await (site := RealSite(tmp_path, box, image)).start()
    await site.add("a")
    yield site
    await eventually(site.is_clean)
    for process in (site.scheduler, *site.runners.values()):
        await process.kill()
        await asyncio.wait([process.task])


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(lease, "LEASE_S", LEASE_S)
    monkeypatch.setattr(planner, "PATIENCE_S", LEASE_S + 2)
    monkeypatch.setattr(supervisor, "_RENEW_S", 0.5)


@slow
async def test_the_job_of_a_dead_runner_is_killed_and_then_queued_again(short_lease, site, monkeypatch):
    for module in (lease, service):
        monkeypatch.setattr(module, "KILL_AFTER_S", 5 * LEASE_S)
    await site.runners["a"].kill()
    await site.runners["a"].start()  # With the shorter time.
    await site.run(TICKING)
    await eventually(lambda: site.ticks(1))
    await site.runners["a"].kill()
    await eventually(site.has_exited)
    await site.runners["a"].start()
    await eventually(lambda: site.ticks(2))
    await site.finish(2)
    assert await eventually(site.ending) == ("succeeded", 0, "a", 2)


@pytest.mark.parametrize(("fault", "mend"), [("unplug", "reconnect"), pytest.param("kill", "start", marks=slow)])
async def test_the_last_sign_of_life_of_a_lost_run_comes_before_the_next_run(short_lease, site, fault, mend):
    await site.run(TICKING)
    await eventually(lambda: site.ticks(1))
    await site.add("b")
    await getattr(site.runners["a"], fault)()
    second = await eventually(lambda: site.ticks(2, "b"))
    assert (await site.ticks(1))[-1] < second[0]

    await getattr(site.runners["a"], mend)()
    await eventually(lambda: site.is_clean("dualplane.runner=a"))
    assert all(float(line[2:]) < second[0] for line in site.log().splitlines() if line.startswith("1 "))
    await site.finish(2, "b")
    assert await eventually(site.ending) == ("succeeded", 0, "b", 2)


@slow
async def test_a_job_that_an_outage_of_nats_paused_goes_on_where_it_was(short_lease, site):
    await site.run(TICKING)
    await eventually(lambda: site.ticks(1))
    await site.without_nats(asyncio.sleep(2 * LEASE_S + 2))

    async def has_gone_on_after_a_gap():
        return any(later - earlier > LEASE_S for earlier, later in itertools.pairwise(await site.ticks(1)))

    await eventually(has_gone_on_after_a_gap)
    await site.finish(1)
    assert await eventually(site.ending) == ("succeeded", 0, "a", 1)


async def test_a_job_is_queued_again_after_a_power_cut(site, box):
    await site.run(TICKING)
    await eventually(lambda: site.ticks(1))
    await site.runners["a"].kill()
    box.power_off()
    box.power_on()
    await site.runners["a"].start()
    await eventually(lambda: site.ticks(2))
    await site.finish(2)
    assert await eventually(site.ending) == ("succeeded", 0, "a", 2)


@slow
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
async def test_a_job_is_queued_again_after_a_restart_of_its_engine(site, box, how):
    await site.run("trap 'exit 0' TERM" + TICKING)
    await eventually(lambda: site.ticks(1))
    await asyncio.to_thread(box.restart, how)
    await eventually(lambda: site.ticks(2))
    await site.finish(2)
    assert await eventually(site.ending) == ("succeeded", 0, "a", 2)


@slow
async def test_a_job_that_finished_before_a_power_cut_counts_with_its_output_and_files(site, box):
    await site.run("trap 'echo 0.93 >$DUALPLANE_DATA/score; echo done; exit 0' USR1; echo ready; sleep 600 & wait")
    await eventually(site.log)
    await site.runners["a"].kill()
    await site.finish(1)
    await eventually(site.has_exited)
    box.power_off()
    box.power_on()
    await site.runners["a"].start()
    assert (await eventually(site.ending), site.log()) == (("succeeded", 0, "a", 1), "ready\ndone\n")
    await site.run("read score <$DUALPLANE_DATA/score; echo $score; exit 255", "reader")
    assert await eventually(lambda: site.ending("reader")) == ("failed", 255, "a", 1)
    assert site.log("reader") == "0.93\n"


@pytest.mark.parametrize(("on_sigterm", "attempts"), [("", 1), pytest.param("exit 0", 2, marks=slow)])
async def test_exit_0_after_a_preemption_counts_unless_it_answers_the_signal(site, on_sigterm, attempts):
    await site.run(f"trap '{on_sigterm}' TERM; [ $DUALPLANE_ATTEMPT = 1 ] || exit 0" + TICKING)
    await eventually(lambda: site.ticks(1))
    engine, told = site.engines["a"], asyncio.Event()

    async def signal_and_tell(*what, signal=engine.signal):
        await signal(*what)
        told.set()

    engine.signal = signal_and_tell
    await site.run("exit 0", "owner", "lab")
    await eventually(told.is_set)
    if attempts == 1:
        await site.finish(1)
    assert await eventually(site.ending) == ("succeeded", 0, "a", attempts)
    assert await eventually(lambda: site.ending("owner")) == ("succeeded", 0, "a", 1)
