"""The SDK against every service, on the in-memory planes."""

import asyncio
import contextlib

import numpy as np
import pytest

from dualplane.client import InvalidInput, NotFound, Refused, TooLarge, Unauthorized
from dualplane.runtime.control.plane import HEARTBEATS, STORE_CHANGES, inbox
from dualplane.runtime.memory.data import MemoryDataPlane
from dualplane.schemas.codec import decode
from dualplane.schemas.limits import MAX_FRAME_BYTES
from dualplane.schemas.wire.checkpoint import Checkpoint
from dualplane.schemas.wire.queues import durable_queue, frame_queue
from tests.support.samples.models import jpeg
from tests.support.sites import MODELS, apply
from tests.support.waiting import eventually, take

RED, BLUE = jpeg((250, 0, 0)), jpeg((0, 0, 250))


def labels(results):
    return [result.classes[0].label if result.classes else result.status for result in results]


async def test_a_result_says_all_about_its_frame(cluster):
    async with cluster.subscribe("shop/*") as results, cluster.publish("shop/till 3.a#", model="colours") as stream:
        seq = await stream.send(RED, meta={"till": 3}, captured_at=12.5)
        [result] = await take(results, 1)
    assert (result.stream, result.run, result.seq, result.status) == ("shop/till 3.a#", stream.run, seq, "ok")
    assert (result.meta, result.captured_at, result.width, result.height) == ({"till": 3}, 12.5, 64, 48)
    assert (result.model, result.device, labels([result])) == ("colours", "cpu", ["red"])
    assert result.model_hash == (await cluster.status()).models[0].sha256
    assert result.timings.infer_ms > 0


async def test_a_broken_image_fails_alone(cluster):
    async with cluster.subscribe("cam") as results, cluster.publish("cam", model="colours", delivery="lossless") as s:
        for image in (RED, RED[:200], b"", b"text", BLUE):
            await s.send(image)
        assert labels(await take(results, 5)) == ["red", "bad_frame", "bad_frame", "bad_frame", "blue"]


async def test_arrays_are_bgr_unless_told_otherwise(cluster):
    pixels = np.full((40, 60, 3), (250, 0, 0), np.uint8)
    answers = [
        await cluster.infer(pixels, model="colours"),
        await cluster.infer(pixels[:, ::2], model="colours", channels="rgb"),
        await cluster.infer(np.frombuffer(RED, np.uint8), model="colours", tenant="shop"),
    ]
    assert labels(answers) == ["blue", "red", "red"]
    assert (await cluster.infer(pixels[..., 0], model="colours")).status == "ok"


async def test_concurrent_questions_get_their_own_answers_and_stay_out_of_sight(cluster):
    async with cluster.subscribe("*") as results:
        answers = await asyncio.gather(*(cluster.infer(image, model="colours") for image in [RED, BLUE] * 10))
        async with cluster.publish("shop/cam", model="colours") as stream:
            await stream.send(RED)
        assert [result.stream for result in await take(results, 1)] == ["shop/cam"]
    assert labels(answers) == ["red", "blue"] * 10
    assert [stream.name for stream in (await cluster.status()).streams] == ["shop/cam"]


async def test_what_is_refused_takes_no_seq(cluster):
    async with cluster.publish("cam", model="colours") as stream:
        for image, meta, error in [
            (bytes(MAX_FRAME_BYTES + 1), None, TooLarge),
            (RED, {"a": "x" * 5000}, TooLarge),
            ("picture.jpg", None, InvalidInput),
            (np.zeros((3, 8, 8), np.float32), None, InvalidInput),
        ]:
            with pytest.raises(error):
                await stream.send(image, meta)
        assert await stream.send(RED) == 0


@pytest.mark.parametrize(
    ("name", "options", "error", "words"),
    [
        ("cam", {"model": "colors"}, NotFound, "did you mean 'colours'"),
        ("cam", {}, InvalidInput, "name a model"),
        ("shp/cam", {"model": "colours"}, NotFound, "did you mean 'shop'"),
        ("a/b/c", {"model": "colours"}, InvalidInput, "TENANT/NAME"),
        ("cam", {"model": "colours", "delivery": "exact"}, InvalidInput, "'live' or 'lossless'"),
    ],
)
async def test_a_stream_that_cannot_be_opened_says_why(cluster, name, options, error, words):
    with pytest.raises(error, match=words):
        async with cluster.publish(name, **options):
            pass
    assert (await cluster.status()).streams == []


async def test_a_rate_that_no_worker_can_hold_is_refused_and_leaves_nothing(local, folder, cluster):
    await apply(local, folder, MODELS)
    with pytest.raises(Refused, match=r"worker-1 has room for .* of the 1000 frames/s"):
        async with cluster.publish("cam", model="slow", fps=1000):
            pass
    assert (await cluster.status()).streams == []
    async with cluster.publish("cam", model="slow", fps=0.1) as stream:
        assert await stream.send(RED) == 0
    with pytest.raises(Refused, match="has room for"):
        async with cluster.publish("cam", fps=1000):
            pass
    async with cluster.publish("cam") as stream:
        assert await stream.send(RED) == 0


async def test_options_that_contradict_the_site_file_are_refused(local, folder, cluster):
    await apply(local, folder, "version: 1\nstreams: {cam: {model: colours, deadline: 250ms}}")
    with pytest.raises(Refused, match="the site file gives default/cam the delivery live, not lossless"):
        async with cluster.publish("cam", delivery="lossless"):
            pass
    async with cluster.publish("cam", model="colours", deadline="250ms") as stream:
        assert stream.delivery == "live"


async def test_a_second_producer_is_refused_and_changes_nothing(cluster):
    async with cluster.publish("cam", model="colours"):
        for options in ({}, {"delivery": "lossless"}):
            with pytest.raises(Refused, match="another producer"):
                async with cluster.publish("cam", **options):
                    pass
    assert [stream.delivery for stream in (await cluster.status()).streams] == ["live"]


async def test_a_durable_subscription_resumes_exactly_where_its_reader_stopped(cluster):
    async with cluster.subscribe("shop/*", durable="counter"):
        pass
    async with cluster.publish("shop/cam", model="colours", delivery="lossless") as stream:
        for _ in range(60):
            await stream.send(RED)
    seqs = []
    for count in (7, 1, 52):
        async with cluster.subscribe("shop/*", durable="counter") as results:
            seqs += [result.seq for result in await take(results, count)]
    assert seqs == list(range(60))
    with pytest.raises(Refused, match=r"follows shop/\*"):
        async with cluster.subscribe("shop/cam", durable="counter"):
            pass


async def test_a_reader_that_crashes_on_a_result_gets_it_again(cluster):
    with contextlib.suppress(ZeroDivisionError):
        async with cluster.subscribe("cam", durable="d") as results, cluster.publish("cam", model="colours") as stream:
            await stream.send(RED)
            await take(results, 1)
            raise ZeroDivisionError
    async with cluster.subscribe("cam", durable="d") as results:
        assert [result.seq for result in await take(results, 1)] == [0]


async def test_waiting_lossless_frames_are_deleted_only_by_force(local, cluster):
    for worker in ("worker-1", "worker-2"):
        await local.stop(worker)
    async with cluster.publish("cam", model="colours", delivery="lossless") as stream:
        await stream.send(RED)
        with pytest.raises(Refused, match="frames waiting"):
            await cluster.delete_stream("cam")
        await cluster.delete_stream("cam", force=True)
        with pytest.raises(NotFound, match="no stream"):
            await stream.send(RED)


async def test_a_stream_deleted_right_after_its_last_frame_loses_none(local, folder, cluster):
    await apply(local, folder, MODELS)
    async with cluster.subscribe("cam") as results:
        async with cluster.publish("cam", model="slow", delivery="lossless") as stream:
            for _ in range(30):
                await stream.send(RED)
        with contextlib.suppress(Refused):
            await cluster.delete_stream("cam")
        assert labels(await take(results, 30)) == ["red"] * 30


async def test_deleting_a_subscription_ends_its_reader(cluster):
    async with cluster.subscribe("shop/*", durable="d") as results:
        with pytest.raises(Refused, match="or a reader"):
            await cluster.delete_subscription("shop/d")
        await cluster.delete_subscription("shop/d", force=True)
        with pytest.raises(NotFound, match="no subscription"):
            await take(results, 1)


async def test_a_full_durable_subscription_holds_back_only_its_tenants_lossless_streams(local, cluster):
    async with cluster.subscribe("shop/*", durable="full"):
        [name] = [each.queue for each in (await cluster.status()).subscriptions]
    queue = local.broker.find(frame_queue("shop/x", "live").model_copy(update={"name": name}))
    queue.spec = queue.spec.model_copy(update={"max_bytes": 1})
    async with cluster.subscribe("*") as results:
        for name, delivery, count in [("shop/held", "lossless", 50), ("shop/live", "live", 1), ("free", "lossless", 1)]:
            async with cluster.publish(name, model="colours", delivery=delivery) as stream:
                for _ in range(count):
                    await stream.send(RED)
        seen = set()
        while not seen >= {"shop/live", "default/free"}:
            seen |= {result.stream for result in await take(results, 1)}

    async def is_named():
        found = [(each.subject, each.streams) for each in await problems(cluster)]
        return found == [("subscription shop/full", ["shop/held", "shop/live"])]

    await eventually(is_named)
    with pytest.raises(Refused, match="yet to be told which results of shop/live it lost"):
        await cluster.delete_stream("shop/live")

    async with cluster.subscribe("shop/*", durable="full") as results:
        held = []
        while len(held) < 50:
            held += [(r.seq, r.status) for r in await take(results, 1) if r.stream == "shop/held"]
    assert held == [(seq, "ok") for seq in range(50)]


async def test_only_the_readers_of_a_full_subscription_are_told_of_its_losses(local, cluster):
    async with cluster.subscribe("shop/*", durable="full"):
        queue = local.broker.find(durable_queue("shop/full", "shop/*"))
    roomy, queue.spec = queue.spec, queue.spec.model_copy(update={"max_bytes": 1})
    async with cluster.publish("shop/live", model="colours") as stream:
        async with cluster.subscribe("shop/*") as witness:

            async def is_named():
                await stream.send(RED)
                await take(witness, 1)
                saved = local.broker.find(frame_queue("shop/live", "live")).checkpoint
                return saved and any(gap.queues for gap in decode(saved, Checkpoint).refused)

            await eventually(is_named)
        async with cluster.subscribe("shop/*", durable="new") as results:
            last = await stream.send(RED)
            assert [(each.seq, each.status) for each in await take(results, 1)] == [(last, "ok")]
        queue.spec = roomy
        async with cluster.subscribe("shop/*", durable="full") as results:
            assert [(each.seq, each.status) for each in await take(results, last + 1)] == [
                (seq, "dropped") for seq in range(last + 1)
            ]


async def problems(cluster):
    return (await cluster.status()).problems


async def test_malformed_messages_are_counted_and_stop_nothing(local, cluster):
    async with cluster.subscribe("cam") as results, cluster.publish("cam", model="colours") as stream:
        control = local.control()
        await control.connect()
        for subject in (HEARTBEATS, STORE_CHANGES, inbox("worker", "worker-1"), inbox("ingest", "ingest")):
            await control.publish(subject, b"\x81\xa4kind\xa6orders")
        await control.write("stream/default/broken", b"junk", None)
        await (await MemoryDataPlane(local.broker).produce(frame_queue("default/cam", "live"), exclusive=False)).send(
            b"junk"
        )
        await stream.send(RED)
        assert labels(await take(results, 1)) == ["red"]

    async def all_counted():
        status = await cluster.status()
        return sum(w.malformed for w in status.workers) == 2 and all(s.malformed for s in status.services)

    await eventually(all_counted)


async def test_a_restarted_scheduler_moves_nothing_and_places_what_is_new(local, cluster):
    for number in range(4):
        async with cluster.publish(f"cam-{number}", model="colours"):
            pass
    before = {stream.name: stream.worker for stream in (await cluster.status()).streams}
    await local.stop("migrator")
    await local.stop("scheduler")
    await local.start("scheduler", "scheduler")
    async with cluster.publish("new", model="colours"):
        after = {stream.name: stream.worker for stream in (await cluster.status()).streams}
    assert after.pop("default/new") is not None
    assert after == before
    assert sorted(before.values()) == ["worker-1", "worker-1", "worker-2", "worker-2"]


async def test_a_wrong_token_is_refused(local):
    async with contextlib.aclosing(local.client("wrong")) as stranger:
        with pytest.raises(Unauthorized, match="DUALPLANE_TOKEN"):
            await stranger.status()


async def test_a_burst_of_more_frames_than_a_worker_reads_at_once_is_answered_in_order(cluster):
    async with (
        cluster.subscribe("burst") as results,
        cluster.publish("burst", model="colours", delivery="lossless") as stream,
    ):
        await asyncio.gather(*(stream.send(image) for image in [jpeg()] * 300))
        assert [(each.seq, each.status) for each in await take(results, 300)] == [(seq, "ok") for seq in range(300)]
