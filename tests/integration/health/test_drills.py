"""Each fault is one problem with the right cause, on real brokers. `benchmarks.health` times the same faults."""

import asyncio
import contextlib
import json
import time

import pytest
import pytest_asyncio

from dualplane.cli.local.cluster import LocalCluster
from dualplane.client import Cluster, Unavailable
from dualplane.client.gateway import GatewayClient
from dualplane.schemas.api import causes
from dualplane.schemas.api.bodies import CreatedToken, TokenRequest
from tests.support.clusters.drills import CAMERA, DRILLS, LIVE, drilled_site, is_well, killed
from tests.support.commands import one_error, run
from tests.support.waiting import PATIENCE_S

pytestmark = [pytest.mark.brokers, pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

_LIKE_ANOTHER = ("memory_alarm", "nats_frozen", "worker_killed", "worker_frozen", "migrator_killed", "camera_garbled")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drills")
    running = LocalCluster(folder / "state", workers=2, disposable=True).running(restart=False)
    async with in_thread(running) as local, drilled_site(local, folder) as ready:
        await status_when(ready.cluster, is_well)
        yield ready


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shop(site):
    async with contextlib.aclosing(site.local.gateway()) as gateway:
        made = await gateway.ask(CreatedToken, "POST", "tokens", TokenRequest(role="subscriber", tenant="shop"))
    async with contextlib.aclosing(Cluster(GatewayClient(site.local.url, made.token))) as cluster:
        yield cluster


@contextlib.asynccontextmanager
async def in_thread(manager):
    value = await asyncio.to_thread(manager.__enter__)
    try:
        yield value
    finally:
        await asyncio.to_thread(manager.__exit__, None, None, None)


async def status_when(cluster, holds):
    give_up_s, status = time.monotonic() + 2 * PATIENCE_S, None
    while time.monotonic() < give_up_s:
        with contextlib.suppress(Unavailable):
            if holds(status := await cluster.status()):
                return status
        await asyncio.sleep(0.25)
    pytest.fail(f"the status stayed at {status and (status.problems, [each.state for each in status.streams])}")


def frames_of_the_camera(status):
    return sum(each.outcomes.get("ok", 0) for each in status.streams if each.name == CAMERA)


async def command(site, *words):
    env = {"DUALPLANE_URL": site.local.url, "DUALPLANE_TOKEN": site.local.token}
    return await asyncio.to_thread(run, *words, env=env)


@pytest.mark.parametrize("name", [name for name in DRILLS if name not in _LIKE_ANOTHER])
async def test_a_fault_is_one_problem_that_goes_with_the_cure(site, shop, name):
    drill = DRILLS[name]
    if drill.cause == causes.CAMERA:  # An ingest service that an earlier drill restarted must first see it work.
        before = frames_of_the_camera(await status_when(site.cluster, is_well))
        await status_when(site.cluster, lambda seen: frames_of_the_camera(seen) > before + 2)
    async with in_thread(drill.fault(site)):
        status = await status_when(site.cluster, drill.is_named)
        [problem] = status.problems
        assert problem.fix
        assert 0 < time.time() - problem.since < 2 * PATIENCE_S
        assert (status.stale_since is not None) == (drill.cause == causes.NATS_DOWN)
        if drill.cause in (causes.NATS_DOWN, causes.BROKER_DOWN, causes.BROKER_ALARM):
            [told] = (await status_when(shop, lambda seen: len(seen.problems) == 1)).problems
            assert (told.subject, told.cause, told.fix) == ("cluster", drill.cause, "tell the cluster's admin")
        if drill.cause == causes.CAMERA:
            assert problem.streams == [CAMERA]
            assert problem.fix.startswith("it worked with these settings"), problem
    await status_when(site.cluster, is_well)


async def test_a_dead_worker_outlasts_the_gateway_until_it_is_forgotten(site):
    async with in_thread(killed("worker-1", site)):
        [before] = (await status_when(site.cluster, DRILLS["worker_killed"].is_named)).problems
        await asyncio.to_thread(site.local.services["gateway"].stop, PATIENCE_S)
        assert "cannot reach the gateway" in one_error(await command(site, "status", "--problems"))
        site.local.services["gateway"].start()
        await status_when(site.cluster, DRILLS["worker_killed"].is_named)
        done = await command(site, "status", "--problems", "--json")
        [after] = json.loads(done.stdout)["problems"]
        assert (done.returncode, after["subject"], after["since"]) == (1, before.subject, before.since)
        assert "is running" in one_error(await command(site, "worker", "forget", "worker-2"))
        assert (await command(site, "worker", "forget", "worker-1")).returncode == 0
        status = await status_when(site.cluster, is_well)
        assert [each.name for each in status.workers] == ["worker-2"]
        assert next(each for each in status.streams if each.name == LIVE).worker == "worker-2"
