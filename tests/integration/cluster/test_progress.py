"""Streams that get no answers, through the gateway on the in-memory planes."""

import asyncio

import pytest

from dualplane.gateway.health import progress
from dualplane.runtime.data.plane import Full
from dualplane.schemas.api import causes
from tests.support.samples.models import jpeg
from tests.support.sites import stream_status
from tests.support.waiting import eventually, take


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    for limit in ("STALLED_AFTER_S", "IDLE_AFTER_S", "IDLE_PROBLEM_AFTER_S"):
        monkeypatch.setattr(progress, limit, 1.5)


async def problem_of(cluster, cause, since=0):
    async def found():
        problems = (await cluster.status()).problems
        return next((each for each in problems if each.cause == cause and each.since >= since), None)

    return await eventually(found)


async def test_a_stream_whose_producer_left_is_idle_since_then_also_for_the_next_gateway(local, cluster):
    async with cluster.subscribe("gate") as results, cluster.publish("gate", model="colours") as stream:
        await stream.send(jpeg())
        [result] = await take(results, 1)
    # Not the problem that a slow machine has between the stream's start and its frame.
    problem = await problem_of(cluster, causes.IDLE, since=result.captured_at - 0.6)
    assert "`dualplane stream delete default/gate`" in problem.fix
    for role, name in (("gateway", "gateway"), ("worker", (await stream_status(cluster, "default/gate")).worker)):
        await local.stop(name)
        await local.start(role, name)
    assert (await problem_of(cluster, causes.IDLE)).since == pytest.approx(problem.since, abs=0.6)
    await cluster.delete_stream("gate")
    assert [each for each in (await cluster.status()).problems if each.streams] == []


async def test_a_producer_whose_frames_the_broker_refuses_is_stalled_and_not_idle(cluster, monkeypatch):
    async def refuse(*_, **__):
        raise Full("the queue is full")

    async with cluster.publish("gate", model="colours", delivery="lossless") as stream:
        with monkeypatch.context() as patch:
            patch.setattr(type(await stream._producer._failover.sender()), "send", refuse)
            sending = asyncio.create_task(stream.send(jpeg()))
            problem = await problem_of(cluster, causes.STALLED)
            assert problem.message == "the broker does not take its producer's frames"
            assert (await stream_status(cluster, "default/gate")).state == "stalled"
        await sending


async def test_a_producer_that_has_given_up_on_a_frame_is_blocked_no_more(cluster, monkeypatch):
    async def refuse(*_, **__):
        raise Full("the queue is full")

    monkeypatch.setattr("dualplane.runtime.delivery.producer.BLOCKED_AFTER_S", 0.05)
    async with cluster.publish("gate", model="colours", delivery="lossless") as stream:
        monkeypatch.setattr(type(await stream._producer._failover.sender()), "send", refuse)
        sending = asyncio.create_task(stream.send(jpeg()))
        await eventually(lambda: stream._producer.is_blocked)
        sending.cancel()
        await eventually(lambda: not stream._producer.is_blocked)
