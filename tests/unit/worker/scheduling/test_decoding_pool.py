"""A neighbour whose images take seconds to decode, beside the real worker on virtual time."""

import asyncio

import pytest

from dualplane.inference.decoding_process import DecodeReply
from dualplane.media.errors import BadFrame, SlowImage
from dualplane.runtime.service.timing import now_s
from dualplane.vision.preprocessing import ResizedImage
from dualplane.worker.scheduling import decoding_pool
from dualplane.worker.scheduling.batching import WaitingLimits
from dualplane.worker.scheduling.decoding_pool import DecodingPool
from dualplane.worker.service import Worker
from dualplane.worker.streams.active_stream import SlowDecoding
from dualplane.worker.streams.reorder_buffer import ReorderBuffer
from tests.support.clusters.virtual import WORKER_FPS, Camera, play
from tests.support.services.reorder_buffers import buffer_of, deliver

SLOW, HUGE, BROKEN, MILD = (b"GIF89a " + words for words in (b"2 slow", b"2 huge", b"2 broken", b"0.06 slow"))
SLOTS = 2
TENANTS = {"victim": {"guaranteed": 0.6}, "noisy": {"ceiling": 0.2}}


class Process:
    """Takes the seconds that are written in the image."""

    is_ready = is_alive = True
    is_busy = False
    done_s = 0.0

    async def work(self, request, seconds):
        _, needs_s, kind = request.image.split()
        if kind == b"huge" and not request.may_be_huge:
            return DecodeReply([], 0, SlowImage(""))
        await asyncio.sleep(taken_s := min(seconds, float(needs_s) - self.done_s))
        self.done_s += taken_s
        self.is_busy = self.done_s < float(needs_s) - 1e-9
        if self.is_busy:
            return None
        self.done_s = 0.0
        error = BadFrame("cut off") if kind == b"broken" else None
        return DecodeReply([] if error else [ResizedImage(None, None)], float(needs_s), error)

    def forget(self):
        pass

    def close(self):
        self.is_alive = False


@pytest.fixture(autouse=True)
def heartbeats(monkeypatch):
    heard, heartbeat = [], Worker.heartbeat

    def noted(worker):
        heard.append((now_s(), heartbeat(worker)))
        return heard[-1][1]

    monkeypatch.setattr(decoding_pool, "DecodingProcess", Process)
    monkeypatch.setattr(Worker, "heartbeat", noted)
    return heard


def victims(share):
    fps = share * WORKER_FPS / 4
    return [Camera(f"victim/{n}", fps, {"fps": fps, "deadline": 0.3}) for n in range(4)]


def longest_wait_s(played, prefix):
    return max(each.seen_s - each.sent_s for each in played.outcomes if each.stream.startswith(prefix))


@pytest.mark.parametrize(("image", "status"), [(HUGE, "ok"), (BROKEN, "bad_frame")])
def test_slow_images_delay_nobody_else_and_are_charged_up_to_the_ceiling(image, status, heartbeats):
    noisy = [Camera(f"noisy/{n}", 2, {"fps": 2}, obeys=False, image=image) for n in range(2)]
    played = play([*victims(0.5), *noisy], TENANTS, end_s=24)
    assert (played.statuses("victim/"), longest_wait_s(played, "victim/") < 0.3) == ({"ok"}, True)
    assert status in played.statuses("noisy/")

    (since_s, first), *_, (until_s, last) = steady = [each for each in heartbeats if 8 <= each[0] <= 24]
    charged_s = last.used["noisy"].device_s["cpu"] - first.used["noisy"].device_s["cpu"]
    assert charged_s / (until_s - since_s) / SLOTS == pytest.approx(0.2, abs=0.02)
    assert last.used["noisy"].frames <= 5
    for _, beat in steady:
        assert beat.models[0].service_s == pytest.approx(0.03, rel=0.2)
        placed_s = {each.stream: 2 * each.extra_s for each in beat.streams}
        assert placed_s["victim/0"] == 0
        assert (placed_s["noisy/0"] + placed_s["noisy/1"]) / SLOTS < 0.3


def test_a_tight_deadline_and_unspent_credit_do_not_put_slow_images_first():
    noisy = [Camera(f"noisy/{n}", 5, {"deadline": 0.1}, added_s=6, obeys=False, image=SLOW) for n in range(2)]
    played = play([*victims(0.4), *noisy], {name: {"guaranteed": 0.5} for name in TENANTS}, end_s=12)
    assert (played.statuses("victim/"), longest_wait_s(played, "victim/") < 0.3) == ({"ok"}, True)


def test_an_honest_camera_of_large_pictures_runs_beside_the_worst():
    noisy = [Camera(f"noisy/{n}", 2, obeys=False, image=image) for n, image in enumerate([SLOW, SLOW, HUGE])]
    played = play([Camera("victim/large", 5, {"fps": 5}, image=MILD), *noisy], TENANTS, end_s=12)
    assert (played.statuses("victim/"), longest_wait_s(played, "victim/") < 0.3) == ({"ok"}, True)


@pytest.mark.parametrize("returns", [0, 2], ids=["new", "suspected of killing workers"])
def test_a_lossless_stream_of_huge_images_is_answered_whole_and_in_order(returns, monkeypatch):
    accept = ReorderBuffer._accept_frame
    monkeypatch.setattr(ReorderBuffer, "_accept_frame", lambda *given: accept(*given[:-1], returns))
    played = play([Camera("noisy/all", 5, {"delivery": "lossless"}, stops_s=4, image=HUGE)], end_s=5, drain_s=15)
    sent_s = [each.sent_s for each in played.outcomes]
    assert (played.statuses("noisy/"), played.unanswered, sent_s) == ({"ok"}, {}, sorted(sent_s))
    assert len(sent_s) >= 4


@pytest.mark.parametrize(("is_huge", "given"), [(False, "aabc"), (True, "ab")])
def test_the_processes_are_bounded_and_one_tenant_cannot_take_them_all(is_huge, given):
    pool, holders = DecodingPool(SLOTS), ""
    for tenant in "aaabbcc":
        (frame,) = deliver(buffer_of(f"{tenant}/cam"), 0).stream.waiting
        frame.slow = SlowDecoding(is_huge)
        if pool.has_room(frame):
            pool.reserve(frame)
            holders += tenant
    assert holders == given


def test_a_move_does_not_wait_for_an_image_that_is_half_decoded():
    buffer = deliver(buffer_of(), 0, 1, image=SLOW)
    frame = buffer.stream.waiting.popleft()
    buffer.pause()
    assert not buffer.is_drained
    buffer.put_back(frame)
    assert (buffer.is_drained, list(buffer.stream.waiting)) == (True, [])
    buffer.resume()
    assert [each.message.seq for each in buffer.stream.waiting] == [0, 1]


def test_a_frame_that_holds_a_process_is_not_shed_for_room_since_the_process_would_never_come_free():
    buffer, limits = deliver(buffer_of("t/cam"), 0, 1, 2, image=SLOW), WaitingLimits()
    limits.max_bytes = {"t": len(SLOW)}
    DecodingPool(SLOTS).reserve(buffer.stream.waiting[0])
    assert [frame.message.seq for frame in limits.shed(buffer.stream, [buffer.stream])] == [1]
    assert [frame.message.seq for frame in buffer.stream.waiting] == [0, 2]
