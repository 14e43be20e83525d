"""MQTT outputs, against a private mosquitto."""

import asyncio
import contextlib
import json
import ssl
import time

import pytest

from dualplane.outputs.mqtt import MqttSink
from dualplane.schemas.site.outputs import OutputSpec
from tests.support.brokers.mosquitto import PASSWORD, running_mosquitto
from tests.support.waiting import eventually, take

pytestmark = pytest.mark.brokers


@pytest.fixture
def mosquitto(tmp_path):
    with running_mosquitto(tmp_path) as broker:
        yield broker


def output(url, password=PASSWORD):
    return f"outputs:\n  shop/bus: {{url: '{url}', username: me, password: '{password}', topic: site/a/}}"


async def test_events_arrive_under_their_streams_name_through_a_restart(mosquitto, site):
    await site.apply(output(f"mqtt://127.0.0.1:{mosquitto.port}"))
    async with mosquitto.reader() as messages:
        await site.emit(1, "enter", stream="shop/bay #2+3.é 5%")
        [message] = await take(messages, 1)
    assert (message.topic.value, message.qos) == ("site/a/shop/bay %232%2B3.é 5%25/enter", 1)
    assert json.loads(message.payload)["stream"] == "shop/bay #2+3.é 5%"

    await asyncio.to_thread(mosquitto.stop)
    for seq in (2, 3, 4):
        await site.emit(seq, "leave")
    await eventually(lambda: site.has_problem("output shop/bus: it refuses connections"))
    await asyncio.to_thread(mosquitto.start)
    seqs = []
    async with mosquitto.reader() as messages:
        while 4 not in seqs:
            seqs += [json.loads(message.payload)["seq"] for message in await take(messages, 1)]
    assert list(dict.fromkeys(seq for seq in seqs if seq > 1)) == [2, 3, 4]

    async def is_well():
        return not await site.problems()

    await eventually(is_well)


async def test_a_connection_ends_at_whatever_step_it_is_cancelled(mosquitto):
    for password in ("wrong", PASSWORD):
        spec = OutputSpec(url=f"mqtt://127.0.0.1:{mosquitto.port}", username="me", password=password)
        for steps in range(40):
            running = asyncio.create_task(MqttSink(spec, None).run())
            for _ in range(steps):
                await asyncio.sleep(0)
                time.sleep(0.0005)  # noqa: ASYNC251 - The broker answers between two steps of the loop.
            running.cancel()
            await asyncio.wait([running], timeout=10)
            assert running.cancelled(), f"{steps=}"


async def test_a_wrong_password_or_certificate_is_a_problem_and_loses_nothing(mosquitto, site, monkeypatch):
    url = f"mqtts://127.0.0.1:{mosquitto.tls_port}"
    await site.apply(output(url))
    await eventually(lambda: site.has_problem("its certificate is not trusted"))

    await site.stop()
    monkeypatch.setattr(ssl.SSLContext, "load_default_certs", lambda tls, *_: mosquitto.authority.configure_trust(tls))
    await site.start()
    await site.apply(output(url, "wrong"))
    await eventually(lambda: site.has_problem("it refuses the login"))
    async with mosquitto.reader() as messages:
        await site.emit(5, "enter")
        await site.apply(output(url))
        assert [json.loads(message.payload)["seq"] for message in await take(messages, 1)] == [5]


async def test_what_the_broker_forbids_is_kept_and_not_counted_as_sent(mosquitto, site):
    await asyncio.to_thread(mosquitto.stop)
    mosquitto.access_list.write_text("user me\ntopic read #\ntopic write site/a/shop/door/#\n")
    await asyncio.to_thread(mosquitto.start)
    await site.apply(output(f"mqtt://127.0.0.1:{mosquitto.port}"))
    await site.emit(1, "enter", stream="shop/vault")
    await site.emit(2, "enter")  # Nobody subscribes yet, which has a reason code too.
    await site.reaches(sent=1, rejected=1, kept=1)
    assert "its access list forbids the topic" in await site.problems()
    [kept] = (await site.ask("GET", "outputs/shop/bus/rejected")).json()["messages"]

    await asyncio.to_thread(mosquitto.stop)
    mosquitto.access_list.write_text("user me\ntopic readwrite #\n")
    await asyncio.to_thread(mosquitto.start)
    async with mosquitto.reader() as messages:
        assert (await site.ask("POST", "outputs/shop/bus/rejected/resend")).json()["sent"] == 1
        [message] = await take(messages, 1)
    assert (message.topic.value, json.loads(message.payload)["id"]) == ("site/a/shop/vault/enter", kept["id"])
    await site.reaches(sent=2, rejected=1)


@pytest.mark.parametrize("length", [2000, 700], ids=["max_packet_size", "message_size_limit"])
async def test_a_message_that_is_too_large_holds_up_no_other(mosquitto, site, length):
    await site.apply(output(f"mqtt://127.0.0.1:{mosquitto.port}").replace("topic:", "send: results, topic:"))
    await site.emit(1, embedding=[0.5] * length)
    await site.emit(2)
    await site.reaches(sent=1, rejected=1, kept=1)
    assert "too large" in await site.problems()


@pytest.mark.parametrize("answer", [b"\x20\x02\x00\x01", b""], ids=["says so", "hangs up"])
async def test_a_broker_without_mqtt_5_gets_3_1_1(mosquitto, site, answer):
    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(4096):
                writer.write(data)

    async def refuse_5(reader, writer):
        with contextlib.closing(writer):
            hello = await reader.read(4096)
            if b"MQTT\x04" not in hello:
                writer.write(answer)
                return
            from_broker, to_broker = await asyncio.open_connection("127.0.0.1", mosquitto.port)
            to_broker.write(hello)
            await asyncio.gather(copy(reader, to_broker), copy(from_broker, writer))

    with contextlib.closing(await asyncio.start_server(refuse_5, "127.0.0.1", 0)) as server:
        await site.apply(output(f"mqtt://127.0.0.1:{server.sockets[0].getsockname()[1]}"))
        async with mosquitto.reader() as messages:
            await site.emit(1, "enter")
            assert [json.loads(message.payload)["seq"] for message in await take(messages, 1)] == [1]
        await site.reaches(sent=1)
        await site.apply("", prune=True)
