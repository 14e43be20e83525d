"""What an endpoint rejects is kept, and can be sent again."""

import asyncio
import json

from typer.testing import CliRunner

from dualplane.cli.commands.output import app
from dualplane.outputs import rejected
from tests.support import commands
from tests.support.services.outputs import hook
from tests.support.waiting import eventually

REJECTED = "outputs/shop/hook/rejected"


async def reject(site, receiver, count):
    receiver.usual = "422 No"
    await site.apply(hook(receiver))
    for seq in range(count):
        await site.emit(seq, "enter")
    await site.reaches(rejected=count, kept=count)


async def command(site, *words):
    env = {"DUALPLANE_URL": site.local.url, "DUALPLANE_TOKEN": site.local.token}
    return await asyncio.to_thread(commands.run, "output", *words, env=env)


async def printed(site, *words):
    """In this process, which is quicker."""
    env = {"DUALPLANE_URL": site.local.url, "DUALPLANE_TOKEN": site.local.token}
    return (await asyncio.to_thread(CliRunner().invoke, app, words, env=env, catch_exceptions=False)).stdout


async def test_a_command_sends_them_again_after_a_restart_and_an_edit(site, receiver, monkeypatch):
    monkeypatch.setattr(rejected, "_PAGE", 2)
    await reject(site, receiver, 3)
    first = {request.headers["webhook-id"]: request.body for request in receiver.requests}
    await site.restart()
    await site.apply(hook(receiver, "streams: till, secret: new", path="/new"))
    await site.reaches(rejected=3, kept=3)
    assert "it keeps 3 rejected messages, the last because it answers 422" in await site.problems()
    assert "`dualplane output resend shop/hook`" in await site.problems()

    async def once_it_is_sent_again():  # Its state is unknown for a moment after each step of an edit.
        return None if "unknown" in (listed := await printed(site, "list")) else listed

    listed, kept = await eventually(once_it_is_sent_again), await printed(site, "rejected", "shop/hook", "--json")
    assert listed.splitlines()[1].split() == ["shop/hook", "ok", "0", "0", "3", "0", "0", "0", "0", "0"]
    assert [each["body"] for each in json.loads(kept)["messages"]] == list(map(json.loads, first.values()))

    receiver.requests, receiver.replies, receiver.usual = [], ["200 OK", "413 Large"], "200 OK"
    done = await command(site, "resend", "shop/hook")
    assert (done.returncode, done.stdout) == (1, "sent 2\n")
    assert "1 rejected again and still kept, the last because it answers 413" in done.stderr
    assert [(request.headers["webhook-id"], request.body) for request in receiver.requests] == list(first.items())
    assert all(request.path == "/new" and "webhook-signature" in request.headers for request in receiver.requests)
    await site.reaches(sent=2, rejected=3, kept=1)

    assert await printed(site, "discard", "shop/hook", "--id", list(first)[1]) == "discarded 1\n"
    await site.reaches(sent=2, rejected=3, discarded=1)
    assert not await site.problems()


async def test_they_stay_while_the_endpoint_is_down_and_one_can_be_picked(site, receiver):
    await reject(site, receiver, 2)
    receiver.usual = "404 No"
    reply = await site.ask("POST", f"{REJECTED}/resend")
    assert (reply.status_code, "it answers 404" in reply.json()["error"]) == (503, True)
    receiver.usual = "200 OK"
    assert (await site.ask("POST", f"{REJECTED}/resend?id=nope")).status_code == 404
    assert (await site.ask("POST", f"{REJECTED}/resend?id={receiver.bodies[3]['id']}")).json()["sent"] == 1
    assert [each["body"]["seq"] for each in (await site.ask("GET", REJECTED)).json()["messages"]] == [0]


async def test_only_its_tenant_sees_them_and_only_an_admin_acts(site, receiver):
    await reject(site, receiver, 1)
    calls = [("GET", REJECTED), ("POST", f"{REJECTED}/resend"), ("DELETE", REJECTED)]
    for role, tenant, statuses in [
        ("admin", "yard", [403, 403, 403]),
        ("producer", "shop", [403, 403, 403]),
        ("subscriber", "shop", [200, 403, 403]),
        ("admin", "shop", [200, 200, 200]),
    ]:
        token = await site.token(role, tenant)
        assert len((await site.ask("GET", "outputs", token)).json()["outputs"]) == (tenant == "shop")
        assert [(await site.ask(*call, token)).status_code for call in calls] == statuses
    assert "did you mean 'shop/hook'" in (await site.ask("GET", "outputs/shop/hok/rejected")).json()["error"]


async def test_a_damaged_file_stops_no_alarm_and_loses_no_rejected_one(site, receiver):
    file = site.folder / "state" / "outputs" / "outputs.sqlite"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(b"damaged" * 1000)
    receiver.replies, receiver.usual = ["200 OK"], "400 No"
    await site.apply(hook(receiver))
    await site.emit(1, "enter", "dwell")
    await eventually(lambda: site.has_problem("it holds a rejected message, because the outputs service cannot use"))
    file.unlink()
    await site.reaches(sent=1, rejected=1, kept=1)
