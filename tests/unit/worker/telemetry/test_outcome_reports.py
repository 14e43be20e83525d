"""The reports of what became of frames, on virtual time. It starts at a whole minute."""

import asyncio

import pytest

from dualplane.runtime.data.plane import Missing
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.codec import decode
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.wire.history import REPORTS_KEY, OutcomeReport
from dualplane.schemas.wire.results import SHED_BY_BROKER, Gap, Result
from dualplane.simulator.cluster.loop import VirtualLoop
from dualplane.worker.telemetry import outcome_reporter
from dualplane.worker.telemetry.outcome_reporter import OutcomeReporter
from dualplane.worker.telemetry.outcome_spans import MOST_SPANS, TenantOutcomes
from tests.support.services.reorder_buffers import buffer_of


def stream_of(name="t/cam", **spec):
    return buffer_of(name, **spec).stream


def result(seq, status="ok", at=None, run="r", reason=None):
    at = seq / 5 if at is None else at
    return Result(stream="t/cam", run=run, seq=seq, status=status, captured_at=at, reason=reason)


def summary(*outcomes, **spec):
    tenant, stream = TenantOutcomes(0), stream_of(**spec)
    tenant.start(stream, 0)
    tenant.add(stream, outcomes)
    return tenant.tick(5).streams["t/cam"]


def test_frames_that_follow_each_other_with_one_outcome_are_one_span():
    spans = summary(
        *map(result, range(3)),
        *(result(seq, "late", reason=f"{seq} ms over") for seq in (3, 4)),
        Gap(stream="t/cam", run="r", first=5, before=8, reason=SHED_BY_BROKER),
        result(8, "late"),
        result(9, "offline", reason="no frame for 5 s"),
        result(10),
        Gap(stream="t/cam", run="r", before=20, reason=SHED_BY_BROKER),
    ).spans
    assert [(each.first, each.before, each.status, each.reason, each.captured) for each in spans] == [
        (0, 3, "ok", None, (0, 0.4)),
        (3, 5, "late", "past deadline", (0.6, 0.8)),
        (5, 8, "dropped", "queue full", None),
        (8, 9, "late", "past deadline", (1.6, 1.6)),
        (9, 10, "offline", "camera down", (1.8, 1.8)),
        (10, 11, "ok", None, (2, 2)),
        (None, 20, "dropped", "queue full", None),
    ]


def test_a_frozen_cameras_frames_have_spans_of_their_own():
    spans = summary(*(result(seq).model_copy(update={"frozen": 2 <= seq < 5}) for seq in range(6))).spans
    assert [(each.first, each.frozen) for each in spans] == [(0, False), (2, True), (5, False)]


@pytest.mark.parametrize("second", [result(1, at=5), result(1, at=-1), result(2), result(0), result(1, run="new")])
def test_a_pause_a_step_back_a_hole_a_repeat_or_a_new_run_ends_a_span(second):
    assert [(each.first, each.before) for each in summary(result(0), second).spans] == [
        (0, 1),
        (second.seq, second.seq + 1),
    ]


@pytest.mark.parametrize(
    ("times", "spec", "frame_s"),
    [([0, 10, 20, 500, 510], {}, 10), ([0, 0, 0], {"fps": 4}, 0.25), ([0, 1, 2], {"fps": 4}, 1), ([0], {}, None)],
)
def test_the_usual_time_between_frames_ignores_outages(times, spec, frame_s):
    assert summary(*(result(seq, at=at) for seq, at in enumerate(times)), **spec).frame_s == frame_s


def test_a_worker_that_was_frozen_does_not_claim_that_time():
    tenant = TenantOutcomes(0)
    tenant.start(stream_of(), 0)
    assert tenant.tick(600).since == 570


class Broker:
    def __init__(self, failure=None):
        self.reports, self.failure = [], failure

    async def publish(self, tenant, keys, body, *, persistent):
        await asyncio.sleep(0.001)
        if self.failure:
            raise self.failure
        assert (tenant, keys, persistent) == ("t", [REPORTS_KEY], True)
        self.reports.append(decode(body, OutcomeReport))


def play(story, *brokers):
    """Returns what the last broker got: each report's times from the start, and its streams' spans."""

    async def main():
        reporter, start = OutcomeReporter(brokers), wall_s()
        running = asyncio.create_task(reporter.run())
        await story(reporter)
        await asyncio.sleep(0.1)
        assert not running.done()
        return [
            (
                round(each.since - start, 3),
                round(each.until - start, 3),
                {name: [(span.first, span.before) for span in of.spans] for name, of in each.streams.items()},
            )
            for each in brokers[-1].reports
        ]

    return VirtualLoop().finish(main())


def test_reports_come_each_period_while_there_are_frames_and_seldom_when_there_are_none():
    async def story(reporter):
        busy = stream_of()
        for each in (busy, stream_of("t/~job:1"), stream_of("t/~infer:m")):
            reporter.start(each)
        await asyncio.sleep(0.5)
        for seq in range(7):
            reporter.note_published(busy, [result(seq)])
            await asyncio.sleep(1)
        await asyncio.sleep(53)

    spans = {(0, 5): [(0, 5)], (5, 10): [(5, 7)], (10, 30): [], (30, 60): []}
    assert play(story, Broker()) == [(*times, {"t/cam": each, "t/~job:1": []}) for times, each in spans.items()]


def test_a_stream_is_reported_only_for_its_time_here_and_at_once_when_it_goes():
    async def story(reporter):
        guest = stream_of()
        reporter.start(stream_of("t/idle"))
        await asyncio.sleep(21)
        reporter.start(guest)
        reporter.note_published(guest, [result(0)])
        await asyncio.sleep(2)
        reporter.end(guest)
        reporter.note_published(guest, [result(1)])  # Its confirm was on the way.
        await asyncio.sleep(7)

    assert play(story, Broker()) == [
        (0, 21, {"t/idle": []}),
        (21, 23, {"t/cam": [(0, 1)]}),
        (21, 25, {"t/idle": [], "t/cam": [(1, 2)]}),
        (25, 30, {"t/idle": []}),
    ]


def test_a_stream_on_two_brokers_is_reported_as_one_through_whichever_works():
    async def story(reporter):
        for seq in (0, 7):
            reporter.start(stream := stream_of())
            reporter.note_published(stream, [result(seq)])
        await asyncio.sleep(5)

    assert play(story, Broker(Unavailable("down")), Broker()) == [(0, 5, {"t/cam": [(0, 1), (7, 8)]})]


@pytest.mark.parametrize(("most_bytes", "firsts"), [(10_000, [0, 1, 2, 3]), (400, [2, 3])])
def test_reports_wait_for_the_broker_and_the_oldest_go_when_they_are_too_many(monkeypatch, most_bytes, firsts):
    async def story(reporter):
        reporter.start(stream := stream_of())
        await asyncio.sleep(1)
        for seq in range(4):
            reporter.note_published(stream, [result(seq)])
            await asyncio.sleep(5)
        broker.failure = None
        await asyncio.sleep(6)
        assert reporter.has_sent_all

    monkeypatch.setattr(outcome_reporter, "MOST_WAITING_BYTES", most_bytes)
    broker = Broker(Unavailable("down"))
    assert [streams["t/cam"][0][0] for _, _, streams in play(story, broker)] == firsts


def test_the_reports_of_a_tenant_that_is_gone_do_not_wait():
    async def story(reporter):
        reporter.start(stream := stream_of())
        reporter.end(stream)
        await asyncio.sleep(1)
        assert reporter.has_sent_all

    assert play(story, Broker(Missing("no such tenant"))) == []


def test_a_report_with_very_many_spans_is_cut_early():
    async def story(reporter):
        reporter.start(stream := stream_of())
        for seq in range(MOST_SPANS + 1):
            reporter.note_published(stream, [result(2 * seq)])
        await asyncio.sleep(5)

    assert [len(streams["t/cam"]) for _, _, streams in play(story, Broker())] == [MOST_SPANS, 1]
