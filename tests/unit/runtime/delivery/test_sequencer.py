import itertools

from hypothesis import given
from hypothesis import strategies as st

from dualplane.runtime.delivery.sequencer import MAX_GAP, ResultSequencer
from dualplane.schemas.records.cluster import RunPosition
from dualplane.schemas.wire.results import (
    SKIPPED,
    SUBSCRIPTION_FULL,
    Event,
    Gap,
    Result,
    ResultBatch,
    RunNotice,
    event_id,
)

STREAM = "shop/till"


def ok(*seqs, run="a", stream=STREAM, leg=0):
    return ResultBatch(outcomes=[Result(stream=stream, run=run, seq=seq, leg=leg, status="ok") for seq in seqs])


def gap(before, first=None, run="a", reason="shed"):
    return ResultBatch(outcomes=[Gap(stream=STREAM, run=run, before=before, first=first, reason=reason)])


def notice(run, count=None):
    return RunNotice(stream=STREAM, run=run, count=count)


def durable(cursor=()):
    return ResultSequencer("shop/*", cursor, durable="ours")


def read_all(*messages, sequencer=None, arrival="first"):
    sequencer = sequencer or ResultSequencer("shop/*")
    results = [result for message in messages for result in sequencer.read(message, arrival)]
    return " ".join(f"{r.run}{r.seq}{'' if r.status == 'ok' else '-'}" for r in results)


def test_the_first_outcome_wins():
    assert read_all(ok(0, 1), ok(1, 2), gap(3), ok(0, 3)) == "a0 a1 a2 a3"


def test_a_new_owners_gap_is_expanded_from_the_watermark():
    assert read_all(ok(0), gap(3), ok(3)) == "a0 a1- a2- a3"


def test_a_subscriber_that_joins_in_mid_run_is_owed_nothing_earlier():
    assert read_all(gap(7), ok(7)) == "a7"
    assert read_all(gap(7, first=5), ok(7)) == "a5- a6- a7"


def test_a_subscriber_that_saw_the_run_open_is_told_of_its_shed_first_frames():
    assert read_all(notice("a"), gap(2), ok(2)) == "a0- a1- a2"


def test_the_shed_tail_of_a_closed_run_is_reported_before_the_next_run():
    messages = notice("a"), notice("a", count=3), notice("b"), ok(0), ok(0, run="b")
    assert read_all(*messages) == "a0 a1- a2- b0"


def test_the_backlog_of_a_run_older_than_the_subscription_does_not_end_a_later_run():
    messages = notice("b"), notice("b", count=1), ok(40, 41), ok(0, run="b")
    assert read_all(*messages) == "a40 a41 b0"


def test_results_that_the_subscribers_own_queue_shed_are_reported_as_that():
    sequencer = ResultSequencer("shop/*")
    results = [*sequencer.read(ok(0)), *sequencer.read(gap(3, first=2))]
    assert ["fell behind" in result.reason for result in results[1:]] == [True, False]


def test_streams_outside_the_pattern_are_left_out():
    assert read_all(ok(0, stream="shop/door"), ok(1), sequencer=ResultSequencer("shop/t*")) == "a1"


def test_a_cursor_resumes_in_the_middle_of_a_message():
    first, batch = ResultSequencer("shop/*"), ok(0, 1, 2)
    next(first.read(batch))
    assert read_all(batch, sequencer=ResultSequencer("shop/*", first.cursor("shop"))) == "a1 a2"


def test_a_cursor_that_a_crashed_reader_has_outrun_invents_no_gap():
    first = ResultSequencer("shop/*")
    read_all(notice("a"), ok(0, 1, 2), sequencer=first)
    messages = notice("a", count=20), ok(5, run="b")
    assert read_all(ok(8, 9), sequencer=ResultSequencer("shop/*", first.cursor("shop"))) == "a8 a9"
    assert read_all(*messages, sequencer=ResultSequencer("shop/*", first.cursor("shop"))) == "b5"


def test_many_waiting_runs_do_not_push_out_the_one_being_answered():
    assert read_all(ok(0), *(notice(f"n{number}") for number in range(200)), ok(0, 1)) == "a0 a1"


def test_an_absurd_gap_is_bounded_and_lazy():
    sequencer = ResultSequencer("shop/*")
    list(sequencer.read(ok(0)))
    assert [r.seq for r in itertools.islice(sequencer.read(ok(2**50)), 1)] == [2**50 - MAX_GAP]


@given(st.lists(st.one_of(st.integers(0, 40).map(ok), st.integers(0, 40).map(gap))))
def test_whatever_the_wire_does_each_seq_comes_once_and_in_order(messages):
    sequencer = ResultSequencer("shop/*")
    seqs = [result.seq for message in (notice("a"), *messages, gap(41)) for result in sequencer.read(message)]
    assert seqs == list(range(41))


def test_frames_that_waited_on_a_failed_broker_come_late_and_once():
    assert read_all(ok(0), ok(3, 4, leg=3), ok(1, 2, 3), ok(2), ok(5, leg=3)) == "a0 a3 a4 a1 a2 a5"
    assert read_all(ok(0, 1), ok(1, 2, leg=1)) == "a0 a1 a2"


def test_a_cursor_remembers_the_legs():
    first = ResultSequencer("shop/*")
    read_all(ok(0), ok(3, 4, leg=3), sequencer=first)
    assert (
        read_all(ok(0, 1, 2, 3), ok(4, 5, leg=3), sequencer=ResultSequencer("shop/*", first.cursor("shop")))
        == "a1 a2 a5"
    )


@given(st.sets(st.integers(1, 19), max_size=4), st.randoms())
def test_however_legs_interleave_each_frame_has_one_outcome(changes, chance):
    bounds = [0, *sorted(changes), 20]
    # The frame on which the producer changed may have reached both brokers.
    legs = [
        [ok(seq, leg=leg) for seq in range(leg, min(end + chance.randrange(2), 20))]
        for leg, end in itertools.pairwise(bounds)
    ]
    messages = []
    while legs := [leg for leg in legs if leg]:
        messages.append(chance.choice(legs).pop(0))
    assert sorted(read_all(notice("a"), *messages).split()) == sorted(f"a{seq}" for seq in range(20))


def test_streams_that_come_and_go_are_forgotten_and_one_that_stays_is_not(monkeypatch):
    monkeypatch.setattr("dualplane.runtime.delivery.sequencer.STREAMS_REMEMBERED", 3)
    sequencer = ResultSequencer("shop/*")
    for number in range(10):
        assert read_all(ok(0, stream=f"shop/{number}"), ok(*range(number + 1)), sequencer=sequencer) == f"a0 a{number}"
    assert {position.stream for position in sequencer.cursor("shop")} == {"shop/8", "shop/9", STREAM}


def test_a_cursor_of_the_first_format_has_a_position_for_each_leg():
    cursor = [
        RunPosition(stream=STREAM, run="a", next_seq=5, leg=3),
        RunPosition(stream=STREAM, run="a", next_seq=1, leg=0),
    ]
    assert read_all(ok(0, 1, 2, 3), ok(4, 5, leg=3), sequencer=durable(cursor)) == "a1 a2 a5"


def test_a_returned_result_that_was_overtaken_is_no_repeat_even_for_the_next_reader():
    first = durable()
    assert read_all(ok(5, 6), ok(2), ok(9), ok(2), sequencer=first, arrival="unsorted") == "a5 a6 a2 a9"
    second = durable(first.cursor("shop"))
    assert read_all(ok(*range(11)), sequencer=second, arrival="unsorted") == "a0 a1 a3 a4 a7 a8 a10"


def test_a_returned_gap_drops_nothing_until_all_returned_results_have_come():
    sequencer = durable()
    assert read_all(gap(4, first=1), ok(2), sequencer=sequencer, arrival="unsorted") == "a2"
    assert read_all(ok(4), sequencer=sequencer) == "a1- a3- a4"


def test_a_returned_gap_without_a_start_begins_where_this_reader_saw_the_run_last():
    assert read_all(ok(5), gap(8), ok(8), sequencer=durable(), arrival="sorted") == "a5 a6- a7- a8"
    assert read_all(notice("a"), gap(2), sequencer=durable(), arrival="sorted") == "a0- a1-"


def test_what_a_full_subscription_refused_is_dropped_for_a_durable_reader_that_lacks_it():
    refused = gap(4, first=2, reason=SUBSCRIPTION_FULL)
    assert [(each.seq, each.reason) for each in durable().read(refused)] == [
        (2, SUBSCRIPTION_FULL),
        (3, SUBSCRIPTION_FULL),
    ]
    assert read_all(ok(0, 1), refused, refused, ok(4), sequencer=durable()) == "a0 a1 a2- a3- a4"
    assert read_all(ok(0, 1, 2, 3), refused, ok(4), sequencer=durable()) == "a0 a1 a2 a3 a4"
    assert read_all(refused, ok(4)) == "a4"
    for queues, expected in ((["other"], "a4"), (["other", "ours"], "a2- a3- a4")):
        named = ResultBatch(outcomes=[refused.outcomes[0].model_copy(update={"queues": queues})])
        assert read_all(named, ok(4), sequencer=durable()) == expected


def test_a_repeated_notice_does_not_drop_what_an_earlier_reader_had():
    assert read_all(notice("a"), ok(7), sequencer=durable()) == "a7"
    assert read_all(notice("a"), gap(8, first=7, reason=SKIPPED), ok(8), sequencer=durable()) == "a7- a8"


def test_probes_and_repeated_messages_add_nothing_and_a_closing_result_comes_once():
    run = notice("a"), ok(), ok(0, 1), notice("a", count=2), ok(0, run="a-end")
    assert read_all(*run, *run, sequencer=durable()) == "a0 a1 a-end0"


def test_events_that_were_queued_without_ids_get_the_ids_that_a_worker_gives():
    old = Result(stream=STREAM, run="a", seq=0, status="ok", events=[Event(type="enter"), Event(type="cross")])
    (result,) = durable().read(ResultBatch(outcomes=[old]))
    assert [event.id for event in result.events] == [event_id(old, 0), event_id(old, 1)]


def entering(seq, leg=0):
    return ResultBatch(outcomes=[ok(seq, leg=leg).outcomes[0].model_copy(update={"events": [Event(type="enter")]})])


def events_from(*reads, sequencer):
    results = [result for queue, message in reads for result in sequencer.read(message, "first", queue)]
    return [(result.run, result.seq, result.status) for result in results if result.events]


def test_live_events_that_waited_on_a_failed_broker_come_once_under_a_name_of_their_own():
    sequencer = durable()
    before = ("A", entering(0)), ("B", gap(3)), ("B", entering(3))
    assert events_from(*before, sequencer=sequencer) == [("a", 0, "ok"), ("a", 3, "ok")]
    [late] = [result for seq in (0, 1, 1, 3) for result in sequencer.read(entering(seq), "first", "A")]
    assert (late.run, late.seq, late.status) == ("a-recovered", 1, "recovered")
    assert late.events[0].id == event_id(entering(1).outcomes[0], 0)


def test_a_reader_that_began_during_the_outage_gets_those_events_too():
    assert events_from(("B", ok(5)), ("A", entering(1)), sequencer=durable()) == [("a-recovered", 1, "recovered")]


def test_a_workers_repeat_is_not_recovered_with_one_broker_or_on_a_lossless_stream():
    cursor = [RunPosition(stream=STREAM, run="a", next_seq=2, holes=[])]
    assert events_from(("A", ok(2)), ("A", entering(1)), sequencer=durable(cursor)) == []
    assert events_from(("B", ok(2, leg=2)), ("A", entering(1)), sequencer=durable(cursor)) == []


def test_a_repeat_that_is_too_old_to_be_remembered_is_not_recovered():
    reads = [("A", entering(seq)) for seq in range(200)]
    assert len(events_from(*reads, ("B", ok(200)), *reads, sequencer=durable())) == 200
