"""No edit, burst, cap or restart loses an output's events without a count."""

import asyncio
import logging
from unittest.mock import Mock

import pytest

from dualplane.runtime.control.store import Store
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.records.cluster import OutputRecord
from dualplane.schemas.site.outputs import OutputSpec, Selection
from dualplane.schemas.wire import queues
from dualplane.schemas.wire.queues import selection_queue
from tests.support.services.outputs import hook, is_gone
from tests.support.waiting import eventually

QUEUE = selection_queue("shop/hook", Selection(pattern="shop/*", number=0))


@pytest.fixture
def _small_queue(monkeypatch):
    monkeypatch.setattr(queues, "_BACKLOG_MESSAGES", 100)


def arrivals(receiver, since=0):
    return [(body["stream"], body["seq"], body["type"]) for body in receiver.bodies[since:]]


async def recover(receiver):
    """Returns how many requests failed."""
    await eventually(lambda: receiver.requests)
    receiver.usual = "200 OK"
    return len(receiver.requests)


async def test_what_waits_through_edits_is_sent_in_order_as_it_was_selected(real_site, receiver):
    site, receiver.usual, expected = real_site, "503 Busy", []
    edits = [
        ("", [("door", "enter"), ("door", "leave"), ("till", "enter")]),
        ("streams: door, events: [leave]", [("door", "leave")]),
        ("send: results", [("door", "result"), ("till", "result")]),
        ("", [("door", "enter"), ("door", "leave"), ("till", "enter")]),
    ]
    for seq, (settings, selected) in enumerate(edits):
        await site.apply(hook(receiver, settings, path=f"/{seq}"))
        await site.emit(seq, "enter", "leave")
        await site.emit(seq, "enter", stream="shop/till")
        expected += [(f"shop/{stream}", seq, kind) for stream, kind in selected]
    assert (await site.apply(hook(receiver, path="/3"))).changes == []
    await site.restart()
    failed = await recover(receiver)
    await site.reaches(sent=9)
    assert arrivals(receiver, failed) == expected
    assert {request.path for request in receiver.requests[failed:]} == {"/3"}
    await eventually(lambda: is_gone(site, QUEUE))


async def test_edits_amid_a_flow_of_events_lose_and_repeat_none(real_site, receiver):
    site, emitted = real_site, 0

    async def edit():
        for settings in ("streams: door", "events: [enter]", "", "streams: door"):
            await site.apply(hook(receiver, settings))

    await site.apply(hook(receiver))
    editing = asyncio.create_task(edit())
    while not editing.done():
        await site.emit(emitted := emitted + 1, "enter")
        await asyncio.sleep(0.005)
    await editing
    await site.reaches(sent=emitted)
    assert receiver.seqs == list(range(1, emitted + 1))


async def test_an_edit_just_after_a_failure_of_the_broker_leaves_no_lease_behind(site, receiver, monkeypatch):
    await site.apply(hook(receiver))
    await eventually(lambda: site.has_state("ok"))
    [sender], is_saving = site.services["outputs"]._running["shop/hook"].senders, asyncio.Event()

    async def save_until_cancelled():
        is_saving.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(sender, "store", Mock(save=save_until_cancelled))
    monkeypatch.setattr(sender.backlogs[0], "measure", Mock(side_effect=Unavailable("RabbitMQ does not answer")))
    await eventually(is_saving.is_set)
    await site.apply(hook(receiver, path="/new"))
    await site.emit(1, "enter")
    await site.reaches(sent=1)


async def test_pruning_counts_what_waits_and_what_was_rejected(real_site, receiver):
    site, receiver.replies, receiver.usual = real_site, ["200 OK", *["400 No"] * 3], "503 Busy"
    await site.apply(hook(receiver))
    for seq in range(50):
        await site.emit(seq, "enter", "dwell")
    await site.reaches(sent=1, rejected=1, kept=1)
    await site.apply(hook(receiver, "streams: door"))
    await site.emit(50, "leave")
    await site.apply("", prune=True)
    await eventually(lambda: is_gone(site, QUEUE))
    await site.restart()
    await site.reaches(sent=1, rejected=1, discarded=100)
    assert "output shop/hook: it was deleted, and has discarded 100 messages" in await site.problems()


async def test_pruning_counts_the_backlog_that_another_service_holds(site, receiver):
    receiver.usual = "503 Busy"
    await site.apply(hook(receiver))
    await site.stop()
    rival = await site.plane.consume(QUEUE, lambda _: None)
    await site.start()
    for seq in range(5):
        await site.emit(seq, "enter")
    await site.apply("", prune=True)
    assert not site.local.broker.find(QUEUE).keys
    await rival.close()
    await site.reaches(discarded=5)


@pytest.mark.usefixtures("_small_queue")
async def test_a_dead_endpoint_sheds_its_oldest_and_says_so_without_its_url(site, receiver, caplog):
    caplog.set_level(logging.DEBUG)
    receiver.usual = "503 Busy"
    await site.apply(hook(receiver, "secret: hunter2", "/hunter2?key=hunter2"))
    for seq in range(80):
        await site.emit(seq, "enter")
    for seq in range(80, 200):
        await site.emit(seq)
    await site.reaches(shed=30)
    await site.restart()
    await eventually(lambda: site.has_problem("output shop/hook: it answers 503"))
    assert "has shed 30 messages" in await site.problems()
    for tenant in ("shop", "yard"):
        assert ("shop/hook" in await site.problems(await site.token("subscriber", tenant))) == (tenant == "shop")
    shown = [(await site.ask("GET", path)).text for path in ("status", "outputs")]
    assert "hunter2" not in f"{shown}{list(site.services['outputs'].metrics())}{caplog.text}"

    failed = await recover(receiver)
    await site.reaches(shed=30, sent=50)
    assert receiver.seqs[failed:] == list(range(30, 80))
    assert "503" not in await site.problems()


async def test_a_tenants_cap_sheds_with_a_count_though_no_service_ran(real_site, receiver):
    site, receiver.usual = real_site, "503 Busy"
    await site.apply(hook(receiver), shop="{max_queued: 1MiB}")
    await site.stop()
    for seq in range(150):
        await site.emit(seq, "enter", meta={"note": "x" * 20_000})
    await site.start()
    await eventually(lambda: site.counts().get("shed", 0) >= 100)
    failed = await recover(receiver)
    await eventually(lambda: sum(site.counts().values()) == 150)
    counts = site.counts()
    assert counts.keys() == {"sent", "shed"}
    assert receiver.seqs[failed:][-int(counts["sent"]) + 1 :] == list(range(int(counts["shed"]) + 1, 150))


@pytest.mark.usefixtures("_small_queue")
async def test_a_queue_that_overflowed_while_no_service_ran_is_a_gap(real_site, receiver):
    site = real_site
    await site.apply(hook(receiver))
    await site.stop()
    for seq in range(120):
        await site.emit(seq, "enter")
    await site.start()
    await eventually(lambda: sum(site.counts().values()) == 101)
    counts = site.counts()
    assert (counts["gaps"], counts["sent"], counts["shed"]) == (1, len(receiver.seqs), 100 - len(receiver.seqs))
    assert receiver.seqs[-40:] == list(range(80, 120))
    assert "RabbitMQ shed the oldest" in await site.problems()


async def test_a_queue_that_the_broker_lost_is_a_gap(real_site, receiver):
    site = real_site
    await site.apply(hook(receiver))
    await site.stop()
    await site.emit(1, "enter")
    await site.topology.delete(QUEUE)
    await site.start()
    await site.emit(2, "leave")
    await site.reaches(gaps=1, sent=1)
    assert "RabbitMQ lacked its queue" in await site.problems()


async def test_a_batch_that_cannot_be_read_is_a_gap(site, receiver):
    await site.apply(hook(receiver))
    await site.plane.publish("shop", ["events.door"], b"noise", persistent=True)
    await site.emit(1, "enter")
    await site.reaches(gaps=1, sent=1)


async def test_results_without_events_outlive_a_restart_of_the_broker(site, receiver):
    receiver.usual = "503 Busy"
    await site.apply(hook(receiver, "send: results"))
    for seq in range(3):
        await site.emit(seq)
    await eventually(lambda: receiver.requests)
    site.local.broker.restart()
    failed = await recover(receiver)
    await site.reaches(sent=3)
    assert receiver.seqs[failed:] == [0, 1, 2]


async def test_the_backlog_of_an_output_that_version_1_stored_is_sent(real_site, receiver):
    site, control = real_site, real_site.local.control()
    await control.connect()
    store = Store(control)
    await site.apply("")
    await site.stop()
    queue = selection_queue("shop/hook", Selection(pattern="shop/*"))
    await site.topology.declare(queue)
    await store.refresh()
    await store.put(OutputRecord(name="shop/hook", pattern="shop/*", spec=OutputSpec(url=receiver.url), from_site=True))
    await site.emit(1, "enter")
    await site.start()
    await eventually(lambda: is_gone(site, queue))
    await site.emit(2, "leave")
    await site.reaches(sent=2)
    assert receiver.seqs == [1, 2]
