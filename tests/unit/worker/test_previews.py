"""The worker's and the gateway's parts of previews, each alone."""

import asyncio
from types import SimpleNamespace

from dualplane.gateway.auth.access import Caller
from dualplane.gateway.dashboard.previews import LastPreviews, ReceivedPreview, Viewer
from dualplane.policy.cluster.records import Records
from dualplane.policy.streams.previews import Watches
from dualplane.schemas.wire.previews import FORMATS, WATCH_LEASE_S, Preview, WatchPreviews
from dualplane.schemas.wire.queues import preview_queue
from dualplane.worker.previews import Previewer
from dualplane.worker.streams.active_stream import Snapshot
from tests.support.samples.models import jpeg
from tests.support.services.reorder_buffers import buffer_of, deliver, publishable
from tests.support.waiting import eventually

ONE, OTHER = (preview_queue("t", letter * 32).binding for letter in "ab")


def watch(streams, key=ONE):
    return WatchPreviews(key=key, tenant="t", streams=streams)


def answer(buffer, status="ok"):
    frame = buffer.stream.waiting.popleft()
    frame.finish(frame.stream.result_for(frame.message, status))
    return publishable(buffer)[-1]


def test_a_watch_ends_by_itself_unless_it_is_renewed_and_at_once_when_it_is_replaced():
    watches = Watches()
    watches.renew(watch({"t/a": "small", "t/b": "small"}), 0)
    watches.renew(watch({"t/a": "large"}, OTHER), 1)
    assert watches.requests(2) == {"t/a": ([ONE, OTHER], FORMATS["large"]), "t/b": ([ONE], FORMATS["small"])}
    assert watches.requests(WATCH_LEASE_S) == {"t/a": ([OTHER], FORMATS["large"])}
    watches.renew(watch({}, OTHER), WATCH_LEASE_S)
    assert watches.requests(WATCH_LEASE_S) == {}


def test_a_watch_for_one_tenant_names_no_stream_of_another():
    watches = Watches()
    watches.renew(watch({"other/a": "small"}), 0)
    assert watches.requests(0) == {}


def test_a_stream_keeps_only_its_newest_picture_that_ran_even_unwatched():
    buffer = deliver(buffer_of(), 0, 1, 2, 3)
    assert [answer(buffer, status).image for status in ("ok", "ok", "ok", "late")] == [None] * 4
    assert buffer.stream.snapshot.result.seq == 2


async def test_the_worker_lets_go_of_a_stream_when_the_gateway_falls_silent(monkeypatch):
    async def publish(tenant, keys, body, *, persistent):
        published.append((tenant, keys, persistent))

    monkeypatch.setattr("dualplane.policy.streams.previews.WATCH_LEASE_S", 0.3)
    buffer, published = deliver(buffer_of(), 0), []
    buffer.stream.snapshot = Snapshot(jpeg(), answer(buffer).outcomes[-1], 0.0)
    previewer = Previewer(
        {buffer.stream: SimpleNamespace(publisher=SimpleNamespace(plane=SimpleNamespace(publish=publish)))}
    )
    running = asyncio.create_task(previewer.run())
    await eventually(lambda: previewer.renew(watch({"t/cam": "small"})) or published)
    await eventually(lambda: not buffer.stream.watched)
    running.cancel()
    assert published == [("t", [ONE], False)]


async def test_a_slow_page_is_owed_only_the_newest_picture_of_each_stream():
    viewer = Viewer(Caller("", "subscriber", "t", ""), LastPreviews(Records()), lambda: None)
    for stream in ("t/a", "t/b"):
        viewer.watch(stream, "small")
    for seq in range(100):
        for stream in ("t/a", "t/unwatched", "t/b"):
            viewer.offer(ReceivedPreview(Preview.model_construct(stream=stream, seq=seq), 0.0))
    owed = [(await viewer.next_preview()).preview for _ in range(2)]
    assert [(each.stream, each.seq) for each in owed] == [("t/a", 99), ("t/b", 99)]
