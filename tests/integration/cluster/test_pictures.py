"""Pictures and reports of outcomes, as the history gets them from the workers."""

import itertools

import pytest

from dualplane.runtime.memory.data import MemoryDataPlane
from dualplane.schemas.names import events_key
from dualplane.schemas.wire.frames import Origin
from dualplane.schemas.wire.history import PICTURES_KEY, REPORTS_KEY, EventPicture, OutcomeReport
from dualplane.schemas.wire.results import ResultBatch
from dualplane.worker.pipeline import Pipeline
from tests.support.samples.models import square_jpeg
from tests.support.services.history_messages import overheard
from tests.support.sites import apply
from tests.support.waiting import eventually, take

SITE = """\
version: 1
tenants: {shop: {pictures: true}}
models: {squares: {source: squares.onnx}}
streams:
  shop/cam:
    model: squares
    delivery: lossless
    zones: {dock: {points: [[0.5, 0], [1, 0], [1, 1], [0.5, 1]]}}
"""
TIMES = itertools.count(1000, 0.25)


@pytest.fixture
async def pictures(local):
    async with overheard(local.broker, MemoryDataPlane(local.broker), "shop", PICTURES_KEY, EventPicture) as messages:
        yield messages


async def visit(cluster, results):
    """It enters in the second frame, and the recording ends with a still one."""
    async with cluster.publish("shop/cam") as stream:
        for x in (64, 65, 66):
            await stream.send(square_jpeg(x, 32), captured_at=next(TIMES))
        await stream._producer.send(b"", captured_at=next(TIMES), origin=Origin(status="still", last=True))
        return [event for result in await take(results, 4) for event in result.events]


async def test_a_tenant_turns_pictures_off_and_on_while_its_stream_runs(local, folder, cluster, pictures, monkeypatch):
    forbidden, forbid = {}, Pipeline.forbid_pictures
    monkeypatch.setattr(Pipeline, "forbid_pictures", lambda *args: forbid(*args) or forbidden.update([args]))
    shown = []
    async with cluster.subscribe("shop/cam") as results:
        for allowed in (False, True, False):
            await apply(local, folder, SITE.replace("true", str(allowed)))
            if shown:  # A stream that starts has been told with its assignment.
                await eventually(lambda due=[] if allowed else ["shop"]: list(forbidden.values()) == [due] * 2)
            events = await visit(cluster, results)
            images = {each.id: each.image for each in pictures}
            shown.append([(event.type, event.picture and images[event.picture]) for event in events])
    without = [("enter", None), ("leave", None)]
    assert shown == [without, [("enter", square_jpeg(65, 32)), ("leave", square_jpeg(66, 32))], without]
    assert [each.stream for each in pictures] == ["shop/cam"] * 2


async def test_a_result_with_only_muted_events_takes_the_route_of_events(local, folder, cluster, pictures):
    await apply(local, folder, SITE.replace("]]}}", "]], cooldown: 1h}}"))
    listening = overheard(local.broker, MemoryDataPlane(local.broker), "shop", events_key("*"), ResultBatch)
    one_visit = [square_jpeg(64, 32)] * 3 + [square_jpeg(0, 0, side=0)] * 12
    async with listening as batches, cluster.subscribe("shop/cam") as results, cluster.publish("shop/cam") as stream:
        for _ in range(2):
            for image in one_visit:
                await stream.send(image, captured_at=next(TIMES))
            await take(results, len(one_visit))
    muted = [event for batch in batches for result in batch.outcomes for event in result.muted]
    assert ([(each.type, each.picture) for each in muted], len(pictures)) == ([("enter", None), ("leave", None)], 2)


async def test_the_reports_have_every_frame_once_through_a_move_and_a_stop(local, folder, cluster):
    await apply(local, folder, SITE)
    listening = overheard(local.broker, MemoryDataPlane(local.broker), "shop", REPORTS_KEY, OutcomeReport)
    async with listening as reports, cluster.subscribe("shop/cam") as results, cluster.publish("shop/cam") as stream:
        for _ in range(2):
            for image in (square_jpeg(0, 0), square_jpeg(0, 0), b"no image"):
                await stream.send(image)
            await local.stop((await take(results, 3))[-1].worker)
    spans = [span for report in reports for span in report.streams["shop/cam"].spans]
    frames = [(seq, span.status) for span in spans for seq in range(span.first, span.before)]
    assert frames == list(enumerate(["ok", "ok", "bad_frame"] * 2))
