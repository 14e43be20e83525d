"""Links and JPEGs in messages, and what a history that is down, slow or behind costs an alarm. On virtual time."""

import asyncio
import base64
import functools
import json

import pytest

from dualplane.outputs.pictures import PictureFetcher, PictureSink, link_start
from dualplane.outputs.sink import SendFailed, messages_in
from dualplane.outputs.stats import OutputStats
from dualplane.outputs.webhook import refusal
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.service.timing import now_s, wall_s
from dualplane.schemas.api.picture_links import picture_link
from dualplane.schemas.codec import encode
from dualplane.schemas.errors import NotFound, Unavailable
from dualplane.schemas.site.outputs import OutputSpec, Selection
from dualplane.schemas.wire.results import ResultBatch
from dualplane.simulator.cluster.loop import VirtualLoop
from tests.support.services.outputs import event, result

KEYS = Keys({"history": "k" * 32})
GATEWAY = "https://cameras.example"


def on_virtual_time(test):
    @functools.wraps(test)
    def run(**arguments):
        VirtualLoop().finish(test(**arguments))

    return run


class FakeHistory:
    state = "up"

    async def picture(self, tenant, picture, *, wait_s=0.0):
        await asyncio.sleep({"slow": 0.8, "frozen": 60, "behind": wait_s}.get(self.state, 0))
        if self.state == "down":
            raise Unavailable("the history service does not answer; start it")
        if self.state == "behind":
            raise NotFound("there is no such picture")
        return f"{tenant} {picture}".encode()


class FakeEndpoint:
    problem = None

    def __init__(self):
        self.bodies = []
        self.answer_to_jpegs = 200

    async def send(self, message):
        if message.jpeg and self.answer_to_jpegs != 200:
            raise refusal(self.answer_to_jpegs, 0)
        self.bodies.append(json.loads(message.body))


class Output:
    def __init__(self, keys=KEYS, public_url=GATEWAY, **spec):
        self.history, self.endpoint, self.stats = FakeHistory(), FakeEndpoint(), OutputStats("shop/hook")
        self.fetcher, self.spec = PictureFetcher(self.history), OutputSpec(url="http://a", **spec)
        self.sink = PictureSink(self.endpoint, self.spec, self.stats, keys, link_start(public_url), self.fetcher)

    async def alarm(self, seq=1):
        seen = event(picture=f"{seq:032x}", box=(1, 2, 3, 4))
        batch = ResultBatch(outcomes=[result(seq, seen, seen, width=640, height=360)])
        await self.sink.send(messages_in(encode(batch), Selection(pattern="shop/*", send=self.spec.send))[0])
        return self.endpoint.bodies[-1]


@on_virtual_time
async def test_a_link_is_signed_and_lasts_from_the_time_of_each_try():
    output = Output(link_expires="1h")
    for _ in range(2):
        body = await output.alarm()
        expires = int(body["picture_url"].split("/")[-3])
        assert body["picture_url"] == picture_link(GATEWAY, KEYS.link_key(), "shop", body["picture"], expires)
        assert expires == pytest.approx(wall_s() + 3600, abs=1)
        await asyncio.sleep(7200)
    assert (body["width"], body["height"], body["box"]) == (640, 360, [1, 2, 3, 4])
    assert "picture_jpeg" not in body
    assert not output.stats.problems()


@on_virtual_time
async def test_a_whole_result_has_a_link_for_each_event_and_the_jpeg_once():
    first, second = (await Output(send="results", picture="inline").alarm())["events"]
    assert first["picture_url"] == second["picture_url"]
    assert base64.b64decode(first["picture_jpeg"]) == f"shop {first['picture']}".encode()
    assert "picture_jpeg" not in second


@pytest.mark.parametrize("public_url", [None, "http://0.0.0.0:8470"])
@on_virtual_time
async def test_without_the_gateways_address_a_link_is_a_path_and_that_is_a_problem(public_url):
    output = Output(public_url=public_url)
    assert (await output.alarm())["picture_url"].startswith("/v1/picture-links/shop/")
    assert "set DUALPLANE_PUBLIC_URL" in output.stats.problems()[0]
    await asyncio.sleep(601)
    assert not output.stats.problems()


@on_virtual_time
async def test_without_the_key_alarms_still_go():
    output = Output(keys=Keys({"history": None}), picture="inline")
    assert not {"picture_url", "picture_jpeg"} & set(await output.alarm())
    assert "DUALPLANE_HISTORY_KEY" in output.stats.problems()[0]


@pytest.mark.parametrize("state", ["down", "frozen", "slow", "behind"])
@on_virtual_time
async def test_a_history_in_trouble_is_waited_for_once_and_used_again_when_it_is_well(state):
    output, waited_s = Output(picture="inline"), 0.0
    probing = asyncio.create_task(output.fetcher.run())
    output.history.state = state
    for seq in range(600):
        began_s = now_s()
        body = await output.alarm(seq)
        waited_s += now_s() - began_s
        await asyncio.sleep(0.1)
    assert waited_s <= 2.01
    assert ("picture_url" in body, "picture_jpeg" in body) == (True, False)
    assert "with the link alone, because the history service" in output.stats.problems()[0]
    assert output.stats.counts["picture_failures"] >= 598

    output.history.state = "up"
    await asyncio.sleep(5)
    assert "picture_jpeg" in await output.alarm()
    assert not output.stats.problems()
    probing.cancel()


@on_virtual_time
async def test_alarms_that_are_far_apart_each_wait_for_their_picture():
    output = Output(picture="inline")
    output.history.state = "slow"
    for seq in range(5):
        assert "picture_jpeg" in await output.alarm(seq)
        await asyncio.sleep(10)


@pytest.mark.parametrize(("status", "failed_tries"), [(413, 0), (400, 0), (500, 1)])
@on_virtual_time
async def test_an_alarm_whose_jpeg_is_refused_goes_without(status, failed_tries):
    output = Output(picture="inline")
    output.endpoint.answer_to_jpegs = status
    for _ in range(failed_tries):
        with pytest.raises(SendFailed):
            await output.alarm()
    body = await output.alarm()
    assert ("picture_url" in body, "picture_jpeg" in body) == (True, False)
    assert f"the endpoint refuses the JPEG: it answers {status}" in output.stats.problems()[0]
