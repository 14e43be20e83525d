import random

from sqlalchemy import select

from dualplane.history.store.uptime.observations import Observed
from dualplane.history.store.uptime.reports import _stored_near
from dualplane.history.store.uptime.tables import streams
from dualplane.schemas.api.history import CountQuery
from dualplane.schemas.site.spec import Retention
from dualplane.schemas.units import DAY_S
from dualplane.schemas.wire.history import OutcomeReport, OutcomeSpan, StreamOutcomes
from tests.support.samples.reports import GATE, MIDNIGHT, PUSHED, reports


def test_a_stream_that_runs_is_up_until_now_although_its_last_report_is_to_come(worker):
    worker.make(-2)
    worker.report(0, 600)
    (gate,) = worker.uptime(now=607)
    assert (gate.stream, gate.up_s, gate.down_s, gate.share, gate.spells) == (GATE, 607, 0, 1, [])


def test_a_new_stream_is_not_down_before_its_first_report_is_due(worker):
    worker.make(0)
    assert worker.spells(now=8) == []
    assert worker.spells(now=60) == [(0, 60, "dualplane")]


def test_a_cameras_outage_runs_from_its_last_frame_and_has_its_reason(worker):
    worker.make(0)
    worker.camera(0, "online")
    worker.report(0, 100)
    worker.camera(107, "silent", "it sends nothing")
    worker.camera(200, "unauthorized", "it refuses the login")
    worker.report(100, 300, None)
    worker.camera(300, "online")
    worker.report(300, 400)
    (gate,) = worker.uptime(now=400)
    assert worker.spells(now=400) == [(100, 200, "camera"), (200, 300, "camera")]
    assert [each.reason for each in gate.spells] == ["silent: it sends nothing", "unauthorized: it refuses the login"]
    assert (gate.share, gate.spells[1].ongoing) == (0.5, False)


def test_an_outage_that_began_long_before_the_period_keeps_its_cause(worker):
    worker.make(0)
    worker.camera(0, "unreachable")
    worker.report(0, 30_000, None, step=30)
    assert worker.spells(now=30_020, since=20_000) == [(20_000, 30_020, "camera")]
    assert worker.uptime(now=30_020)[0].spells[0].ongoing


def test_a_frozen_camera_is_down_although_its_frames_are_run(worker):
    worker.make(0)
    worker.report(0, 100)
    worker.camera(100, "frozen")
    worker.report(100, 200, frozen=True)
    worker.report(200, 300)  # The frame that said `online` was shed.
    assert worker.spells(now=300) == [(100, 200, "camera")]


def test_the_time_in_which_nothing_ran_is_dualplanes(worker):
    worker.make(0)
    worker.report(0, 100)
    worker.make(5000)
    worker.report(5000, 5100, run="next")
    assert worker.spells(now=5100) == [(100, 5000, "dualplane")]


def test_no_frames_are_a_producers_doing_but_not_an_online_cameras(worker):
    worker.report(0, 100)
    worker.report(100, 200, None)
    worker.make(0, PUSHED)
    assert worker.spells(now=200) == [(100, 200, "no_frames")]
    worker.make(0)
    assert worker.spells(now=200) == [(100, 200, "dualplane")]


def test_frames_that_are_late_or_fail_are_not_watched(worker):
    worker.make(0)
    worker.report(0, 100, "still", "no motion")
    worker.report(100, 200, "late", "past deadline")
    worker.report(200, 300, "failed", "model failed")
    assert worker.spells(now=300) == [(100, 200, "overloaded"), (200, 300, "failed")]


def test_a_stream_with_a_frame_a_minute_is_up_between_them(worker, store):
    worker.make(0, PUSHED)
    for seq in range(10):
        at = MIDNIGHT + 60 * seq
        span = OutcomeSpan(run="r", first=seq, before=seq + 1, status="ok", captured=(at, at))
        outcomes = StreamOutcomes(spans=[span], frame_s=50.0)
        store.add_reports("acme", [OutcomeReport(since=at, until=at + 5, streams={GATE: outcomes})])
    assert worker.spells(now=630) == []


def test_frames_that_waited_for_a_worker_close_the_gap(worker, store):
    worker.make(0)
    worker.report(0, 100)
    worker.report(200, 300)
    (backlog,) = reports(100, 200, step=100)
    store.add_reports("acme", [backlog.model_copy(update={"since": MIDNIGHT + 200, "until": MIDNIGHT + 205})])
    assert worker.spells(now=300) == []


def test_a_producer_whose_clock_is_far_off_is_up_while_it_sends(worker):
    worker.make(0, PUSHED)
    worker.report(0, 100, clock=1000)
    worker.report(100, 200, clock=2 * MIDNIGHT)
    assert worker.spells(now=200) == []


def test_the_order_of_reports_and_their_repeats_change_nothing(worker, store):
    worker.make(0)
    shuffled = [*reports(0, 100), *reports(150, 250)] * 2
    random.Random(1).shuffle(shuffled)
    for report in shuffled:
        store.add_reports("acme", [report])
    assert worker.spells(now=250) == [(100, 150, "dualplane")]
    assert worker.frames() == {"ok": 200, "unknown": 50}


def test_a_stream_is_not_down_while_it_does_not_exist(worker):
    worker.make(0)
    worker.report(0, 100)
    worker.delete(101)
    worker.make(1000)
    worker.report(1000, 1100)
    (gate,) = worker.uptime(now=1100)
    assert (gate.up_s, gate.spells) == (201, [])
    assert worker.uptime(now=1100, since=200, until=900) == []


def test_a_stream_that_was_made_or_deleted_while_the_history_was_away(worker):
    worker.make(5000)
    worker.report(0, 100)
    worker.report(200, 5100)
    worker.delete(90_000)
    assert worker.spells(now=90_100) == [(100, 200, "dualplane")]


def test_a_stream_whose_deletion_the_cluster_has_forgotten_is_not_down_for_ever(worker, store):
    worker.make(0)
    worker.report(0, 100)
    store.note_streams({}, (), "UTC", MIDNIGHT + 1000)
    assert worker.spells(now=1000) == [(100, 1000, "dualplane")]  # The cluster's store may only have been lost.
    store.note_streams({}, (), "UTC", MIDNIGHT + 2 * DAY_S)
    assert worker.spells(now=2 * DAY_S) == []


def test_an_hour_in_which_the_camera_was_down_has_no_count(worker, store):
    worker.make(0)
    worker.report(0, 5400, step=60)
    worker.report(10_800, 14_400, step=60)
    rows = store.counts(CountQuery(streams=GATE, since=MIDNIGHT, until=MIDNIGHT + 14_400), MIDNIGHT + 14_400).rows
    assert [(row.entered, row.down_s) for row in rows] == [(0, 0), (0, 1800), (None, 3600), (0, 0)]


def test_what_retention_took_does_not_read_as_an_outage(worker, store):
    worker.make(0)
    worker.camera(0, "online")
    worker.report(0, 100)
    worker.report(200, 300)
    worker.report(400, 2 * 86_400, step=400)
    worker.make(2 * DAY_S)
    while store.trim({"acme": Retention(counts=DAY_S)}, MIDNIGHT + DAY_S + 350):
        pass
    assert worker.spells(now=2 * DAY_S) == [(300, 400, "dualplane")]


def test_no_tenant_sees_or_writes_anothers_streams(worker, store):
    worker.make(0)
    store.add_reports("other", list(reports(0, 100)))
    worker.report(0, 100, stream="other/gate")
    assert [(each.stream, each.up_s) for each in worker.uptime(now=100)] == [(GATE, 0)]
    assert worker.frames() == {}


def test_a_later_tenant_of_the_same_name_starts_empty(worker, store):
    worker.make(0)
    worker.camera(0, "online")
    worker.report(0, 100)
    store.remove_tenant("acme", deletion=1)
    assert (worker.uptime(now=100), worker.frames()) == ([], {})
    worker.report(100, 200, run="next")
    while store.trim({}, MIDNIGHT + 200):
        pass
    assert [each.up_s for each in worker.uptime(now=200)] == [100]


def test_a_producer_whose_clock_is_behind_is_not_down_since_its_last_frames_time(worker):
    worker.make(0, PUSHED)
    worker.report(0, 600, clock=MIDNIGHT - 120)
    assert worker.spells(now=603) == []
    assert worker.spells(now=700) == [(480, 600, "no_frames"), (600, 700, "dualplane")]


def test_a_stream_that_is_no_camera_any_more_does_not_stay_frozen(worker):
    worker.make(0)
    worker.report(0, 50)
    worker.camera(50, "frozen")
    worker.report(50, 100, frozen=True)
    worker.delete(100)
    worker.make(200, PUSHED)
    worker.report(200, 300, run="next")
    worker.report(300, 400, None)
    assert worker.spells(now=400) == [(50, 100, "camera"), (300, 400, "no_frames")]


def test_a_report_of_an_old_recording_loads_no_other_streams_past(worker, store):
    for at in range(0, 5 * 7200, 7200):
        worker.report(at, at + 5)
    old, new = Observed("watched", "", 1.0, 2.0, 5.0), Observed("held", "", MIDNIGHT + DAY_S, MIDNIGHT + DAY_S + 5, 5.0)
    with store.database.reading() as connection:
        gate = connection.scalar(select(streams.c.id))
        assert _stored_near(connection, {gate: [new], gate + 1: [old]}) == {}
        assert len(_stored_near(connection, {gate: [old]})[gate]) == 10
