from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from dualplane.history.store.uptime.frame_counting import CountedRun
from dualplane.schemas.limits import MIB
from dualplane.schemas.names import job_stream
from dualplane.schemas.site.spec import Retention
from dualplane.schemas.wire.history import OutcomeReport, OutcomeSpan, StreamOutcomes
from tests.support.samples.reports import GATE, MIDNIGHT


def span(first, before, status="ok"):
    return OutcomeSpan(run="r", first=first, before=before, status=status)


def counted(spans):
    run, changes = CountedRun(), Counter()
    for each in spans:
        run.count(each, 0, changes)
    return {key.status: frames for key, frames in changes.items() if frames}


@settings(derandomize=True, max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 10), st.sampled_from(["ok", "late"])), max_size=20))
def test_each_frame_counts_once_as_it_was_first_reported(reported):
    statuses = {}
    for first, count, status in reported:
        statuses = dict.fromkeys(range(first, first + count), status) | statuses
    expected = Counter(statuses.get(seq, "unknown") for seq in range(max(statuses, default=-1) + 1))
    assert counted(span(first, first + count, status) for first, count, status in reported) == expected


def test_a_gap_after_a_crash_does_not_call_answered_frames_dropped():
    assert counted([span(0, 10), span(None, 30, "dropped"), span(30, 40)]) == {"ok": 20, "unknown": 20}


def test_any_period_adds_up_to_its_minutes(worker):
    worker.report(0, 3 * 3600, step=60)
    assert worker.frames() == {"ok": 3 * 3600}
    assert worker.frames(since=3030, until=7500) == {"ok": 4500}
    assert worker.frames(since=3600, until=7200) == {"ok": 3600}
    minutes = worker.outcomes(since=3540, until=3660, by="minute")
    assert [(row.start.strftime("%H:%M"), row.stream, row.frames) for row in minutes] == [
        ("00:59", GATE, 60),
        ("01:00", GATE, 60),
    ]


def test_jobs_count_with_all_of_a_tenants_streams_and_have_no_uptime(worker):
    worker.report(0, 10, "late", "past deadline")
    worker.report(0, 20, stream=job_stream("acme", "abc"))
    worker.report(0, 40, stream="acme/~infer")
    rows = [(row.stream, row.job, row.reason, row.frames) for row in worker.outcomes(by="stream")]
    assert rows == [(GATE, None, "past deadline", 10), (None, "abc", None, 20)]
    assert worker.frames(streams="*/*") == {"late": 10, "ok": 20}
    assert worker.frames(streams="acme/g*") == {"late": 10}
    assert [each.stream for each in worker.uptime(now=20)] == [GATE]


def test_a_producers_huge_seq_blocks_nothing(worker, store):
    spans = [span(2**53 - 2, 2**53 - 1), span(5, 2, "nul\0")]
    report = OutcomeReport(since=MIDNIGHT, until=MIDNIGHT + 5, streams={GATE: StreamOutcomes(spans=spans)})
    store.add_reports("acme", [report])
    assert worker.frames()["ok"] == 1


def test_old_outcomes_go_and_a_run_that_goes_on_is_not_counted_again(worker, store):
    worker.report(0, 7200, step=60)
    worker.report(0, 60, stream=job_stream("acme", "abc"))
    while store.trim({"acme": Retention(outcomes=3600)}, MIDNIGHT + 4 * 3600):
        pass
    assert (worker.frames(), store.usage()["acme"].sizes.outcomes) == ({}, 0)
    worker.report(7200, 7260)
    assert worker.frames() == {"ok": 60}


def test_outcomes_and_uptime_keep_within_the_tenants_bytes(worker, store):
    def report(at):
        frames = StreamOutcomes(spans=[span(at, at + 5)])
        return OutcomeReport(since=MIDNIGHT + at, until=MIDNIGHT + at + 5, streams={GATE: frames})

    store.add_reports("acme", [report(60 * minute) for minute in range(4000)])
    assert store.usage()["acme"].size_bytes > 2 * MIB
    while store.trim({"acme": Retention(max_size=MIB)}, MIDNIGHT + 240_000):
        pass
    assert MIB / 2 < store.usage()["acme"].size_bytes <= MIB
    assert worker.frames(until=60) == {}
    assert worker.frames(since=239_940)["ok"] == 5


def test_frames_from_before_the_history_began_are_not_unknown(worker):
    """As after an upgrade or a change of database, while the run goes on."""
    worker.make(86_400)
    worker.report(86_400, 86_460)
    assert worker.frames() == {"ok": 60}
    worker.report(86_340, 86_400)
    assert worker.frames() == {"ok": 120}
