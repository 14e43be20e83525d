"""Durable subscriptions that fill up on a real broker, and the commands that show and mend that."""

import asyncio
import contextlib
import re
import shlex

import httpx
import pytest

from dualplane.cli.site import LocalSite
from dualplane.client import Cluster
from dualplane.client.gateway import GatewayClient
from dualplane.schemas.wire.results import SUBSCRIPTION_FULL
from tests.support.commands import json_lines, one_error, run
from tests.support.samples.models import jpeg
from tests.support.waiting import eventually, take

pytestmark = pytest.mark.brokers

META = {"padding": "x" * 4000}
# Five queues of just over 512 KiB, which some 130 results fill.
SITE = """\
version: 1
tenants: {mall: {max_queued: 3MiB}}
streams:
  mall/till-live: {model: colours, deadline: 60s}
  mall/till-kept: {model: colours, delivery: lossless}
  mall/door: {model: colours, delivery: lossless}
subscriptions:
  mall/tills: {streams: till-*}
  mall/nothing: {streams: lift-*}
"""


@pytest.fixture
async def cluster(env, tmp_path):
    gateway = GatewayClient(env["DUALPLANE_URL"], env["DUALPLANE_TOKEN"])
    (tmp_path / "site.yaml").write_text(SITE)
    async with contextlib.aclosing(Cluster(gateway)) as client:
        await LocalSite.read(tmp_path / "site.yaml").apply(gateway)
        yield client


async def answered(cluster, name, count):
    """A few at a time, so that no queue of frames overflows."""
    async with cluster.subscribe(name) as results, cluster.publish(name) as stream:
        for _ in range(count // 10):
            for _ in range(10):
                await stream.send(jpeg(), META)
            assert {result.status for result in await take(results, 10)} == {"ok"}


async def problem_with(cluster, stream):
    async def found():
        return next(
            (each for each in (await cluster.status()).problems if each.subscription and stream in each.streams), None
        )

    return await eventually(found)


async def test_a_full_subscription_is_named_harms_only_its_own_streams_and_reports_what_it_lost(env, cluster):
    async def command(*words):
        return await asyncio.to_thread(run, *words, env=env)

    await answered(cluster, "mall/till-live", 330)
    problem = await problem_with(cluster, "mall/till-live")
    assert (problem.subject, problem.message[:10]) == ("subscription mall/tills", "it is full")
    async with cluster.publish("mall/till-kept") as held_back:
        await held_back.send(jpeg())
    await problem_with(cluster, "mall/till-kept")
    await answered(cluster, "mall/door", 200)

    assert "`dualplane subscription delete mall/tills --force`" in one_error(
        await command("subscription", "delete", "mall/tills")
    )
    assert re.search(r"mall/tills +mall/till-\* +\S+ +\d+ +\S+ +none", (await command("status")).stdout)
    [gateway] = [each for each in (await cluster.status()).services if each.role == "gateway"]
    full = 'dualplane_subscription_fill_ratio{subscription="tills",tenant="mall"} 1.0'
    async with httpx.AsyncClient(trust_env=False) as http:

        async def is_measured():
            return full in (await http.get(gateway.metrics_url)).text

        await eventually(is_measured)
    [listed] = json_lines(await command("subscription", "list", "--json"))
    nothing, tills = (each for each in listed["subscriptions"] if each["name"].startswith("mall/"))
    assert (nothing["backlog"], nothing["fill"], tills["fill"], tills["has_reader"]) == (0, 0, 1, False)

    read, delete = (shlex.split(each)[1:] for each in re.findall("`(.*?)`", problem.fix))
    results = json_lines(await command(*read, "--count", 331, "--json"))
    live = [(each["seq"], each["status"], each["reason"]) for each in results if each["stream"] == "mall/till-live"]
    kept = sum(status == "ok" for _, status, _ in live)
    assert 100 < kept < 200
    assert live == [(seq, "ok", None) if seq < kept else (seq, "dropped", SUBSCRIPTION_FULL) for seq in range(330)]
    assert [(each["seq"], each["status"]) for each in results if each["stream"] == "mall/till-kept"] == [(0, "ok")]

    async def is_mended():
        return not any("mall" in each.subject for each in (await cluster.status()).problems)

    await eventually(is_mended)
    assert (await command(*delete)).stdout == "deleted subscription mall/tills\n"
    assert json_lines(await command("stream", "delete", "mall/till-kept", "--json")) == [{"deleted": "mall/till-kept"}]
    status = await cluster.status()
    assert {"mall/tills", "mall/till-kept"}.isdisjoint(each.name for each in (*status.subscriptions, *status.streams))
