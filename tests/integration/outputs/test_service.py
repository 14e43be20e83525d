"""The gateway with no outputs service, with several, and with one whose replies are large."""

import contextlib
import json
import sqlite3
import time

import pytest
from pydantic import SecretStr

from dualplane.gateway import outputs as client
from dualplane.outputs import rejected
from dualplane.outputs.service import OutputsService
from dualplane.policy.cluster.membership import SILENCE_LIMIT_S
from dualplane.runtime.control.plane import output_replies
from dualplane.runtime.data.plane import Missing
from dualplane.schemas.limits import MIB
from dualplane.schemas.site.outputs import Selection
from dualplane.schemas.wire.queues import selection_queue
from tests.support.services.outputs import hook, is_gone, write_sample_database
from tests.support.sites import apply
from tests.support.waiting import eventually

QUEUE = selection_queue("shop/hook", Selection(pattern="shop/*", number=0))
REJECTED = "outputs/shop/hook/rejected"


async def test_outputs_with_no_service_are_one_problem_and_none_is_ok(site, receiver):
    await site.stop("outputs")
    assert await site.problems() == ""
    await site.apply(hook(receiver) + f"  shop/other: {{url: '{receiver.url}'}}")
    await site.emit(1, "enter")
    [problem] = (await eventually(site.problems)).splitlines()
    assert "no event is sent to a webhook or to MQTT; run `dualplane serve outputs`" in problem
    assert [each["state"] for each in (await site.listed()).values()] == ["unknown"] * 2
    reply = await site.ask("GET", REJECTED)
    assert (reply.status_code, "run `dualplane serve outputs`" in reply.text) == (503, True)

    shop, yard = await site.token("admin", "shop"), await site.token("admin", "yard")
    assert (
        await site.problems(shop)
        == "outputs: the cluster sends no events at the moment, and they wait; tell the cluster's admin"
    )
    assert await site.problems(yard) == ""
    assert "dualplane serve" not in f"{await site.listed(shop)}{(await site.ask('GET', REJECTED, shop)).text}"

    await site.start("outputs")
    await site.reaches(sent=2)
    assert await site.has_state("ok")
    assert await site.problems() == ""


async def test_a_service_that_stops_answering_leaves_no_stale_ok(site, receiver, monkeypatch):
    async def ignore(*_):
        pass

    await site.apply(hook(receiver))
    await eventually(lambda: site.has_state("ok"))
    monkeypatch.setattr(OutputsService, "_reply", ignore)
    monkeypatch.setitem(client._TIMEOUTS_S, "list", 0.1)
    assert await site.has_state("unknown")
    assert "output shop/hook: the outputs service that sends it does not answer" in await site.problems()


async def test_a_gateway_that_is_paused_during_a_request_still_answers_it(site, receiver, monkeypatch):
    def after_a_pause(work):
        def pause_and_work(*args):
            time.sleep(SILENCE_LIMIT_S + 0.1)  # The fault: the whole process stands still, as on a busy box.
            return work(*args)

        return pause_and_work

    await site.apply(hook(receiver))
    await site.emit(1, "enter")
    await site.reaches(sent=1)
    with monkeypatch.context() as patch:
        patch.setattr(client.OutputsClient, "poll", after_a_pause(client.OutputsClient.poll))
        listed = (await site.listed())["shop/hook"]
    assert (listed["state"], listed["sent"], listed["problems"]) == ("ok", 1, [])
    monkeypatch.setattr(rejected, "page", after_a_pause(rejected.page))
    assert (await site.ask("GET", REJECTED)).json() == {"messages": [], "next": None}


async def test_a_gateway_without_nats_says_so_and_shows_no_stale_ok(site, receiver):
    async def says_so():
        return "NATS is out of reach" in (await site.ask("GET", REJECTED)).text

    await site.apply(hook(receiver))
    await eventually(lambda: site.has_state("ok"))
    await (control := site.services["gateway"].control).close()
    await eventually(says_so)
    listed = (await site.listed())["shop/hook"]
    assert (listed["state"], listed["problems"]) == ("unknown", ["NATS is out of reach; see `dualplane status`"])
    await control.connect()
    await eventually(lambda: site.has_state("ok"))


async def test_edits_and_deletions_while_the_service_is_down_count_each_message_once(real_site, receiver):
    site, receiver.replies, receiver.usual = real_site, ["200 OK", *["400 No"] * 3], "503 Busy"
    await site.apply(hook(receiver))
    await site.emit(0, "enter", "dwell", "leave")
    await site.reaches(sent=1, rejected=1, kept=1)
    await site.stop("outputs")
    for seq, settings in enumerate(["streams: door", None, "", None, ""], 1):
        await site.apply("" if settings is None else hook(receiver, settings), prune=True)
        await site.emit(seq, "enter")
    await site.stop("gateway")
    receiver.usual, failed = "200 OK", len(receiver.requests)
    await site.start()
    await eventually(lambda: is_gone(site, QUEUE))
    await site.reaches(sent=2, rejected=1, discarded=4)
    assert receiver.seqs[failed:] == [5]


async def test_a_pruned_tenants_backlog_is_counted_before_its_queues_go(real_site, receiver):
    site = real_site

    async def is_removed():
        with contextlib.suppress(Missing):
            await site.topology.missing_queues("shop", [])
            return False
        return True

    await site.apply(hook(receiver))
    await site.stop("outputs")
    await site.emit(1, "enter", "leave")
    await apply(site.local, site.folder, "version: 1\ntenants: {yard: {}}", prune=True)
    assert await site.problems() == ""
    await site.start("outputs")
    await site.reaches(discarded=2)
    await eventually(is_removed)


async def test_an_output_made_again_while_the_service_is_down_inherits_no_rejected_message(site, receiver):
    receiver.usual = "400 No"
    await site.apply(hook(receiver))
    await site.emit(1, "enter")
    await site.reaches(rejected=1, kept=1)
    await site.stop("outputs")
    await site.apply("", prune=True)
    [deletions] = [each for each in site.services["gateway"]._parts.controllers if each.name == "deleted outputs"]
    await deletions.run_once()
    await site.apply(hook(receiver, path="/new"))
    await site.start("outputs")
    await site.reaches(rejected=1, discarded=1)
    await eventually(lambda: is_gone(site, QUEUE))


@pytest.mark.parametrize("folder_name", ["state", "elsewhere"], ids=["one folder", "a folder each"])
async def test_one_of_two_services_sends_and_the_other_takes_over(site, receiver, folder_name):
    receiver.replies = ["400 No"] * 3
    await site.stop("outputs")
    await site.apply(hook(receiver))
    settings = site.local._settings
    key = SecretStr((settings.dir / "keys" / "outputs").read_text())
    site.local._settings = settings.model_copy(update={"dir": site.folder / folder_name, "outputs_key": key})
    await site.start("outputs-2")
    site.local._settings = settings
    await eventually(lambda: site.has_state("ok"))
    await site.start("outputs")
    for seq in range(3):
        await site.emit(seq, "enter")
    await eventually(lambda: 2 in receiver.seqs)
    assert "it keeps 1 rejected messages" in await site.problems()
    assert (await site.ask("POST", f"{REJECTED}/resend")).json()["sent"] == 1
    await site.stop("outputs-2")
    await site.emit(3, "enter")
    await site.reaches(**{"sent": 4, "rejected": 1} if folder_name == "state" else {"sent": 1})
    assert receiver.seqs == [0, 0, 0, 1, 2, 0, 3]


async def test_a_large_rejected_message_is_listed_in_parts_that_nats_takes(site, receiver):
    await site.stop("outputs")
    await site.apply(hook(receiver))
    path, large = write_sample_database(site.folder / "state"), {"seq": 3, "note": "x" * 2 * MIB}
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        body = json.dumps(large).encode()
        db.execute("INSERT INTO rejected VALUES (NULL, 'shop/hook', 'r3', 's', 't', 1, 'no', ?, ?)", [len(body), body])
    sizes, control = [], site.local.control()
    await control.connect()
    await control.subscribe(output_replies("gateway"), lambda data: sizes.append(len(data)))
    await site.start("outputs")
    listed = (await site.listed())["shop/hook"]
    assert [listed[count] for count in ("sent", "shed", "gaps", "kept")] == [40, 3, 1, 3]
    bodies = [each["body"] for each in (await site.ask("GET", REJECTED)).json()["messages"]]
    assert bodies == [{"seq": 1}, {"seq": 2}, large]
    assert (await site.ask("POST", f"{REJECTED}/resend")).json()["sent"] == 3
    assert receiver.bodies == bodies
    assert MIB / 8 < max(sizes) < MIB / 2
