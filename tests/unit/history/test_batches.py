import pytest

from dualplane.history.batches import store_batch
from dualplane.schemas.codec import encode
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.wire.history import EventPicture, OutcomeReport, StreamOutcomes
from dualplane.schemas.wire.results import Event, Gap, Result, ResultBatch

STREAMS = ("shop/door", "shop/~job:1", "shop/~infer", "yard/door", "yard/~job:2")


class Writes(list):
    """A store that keeps each transaction, and cannot take the frame 13."""

    failure = OverflowError("a value of a user")

    def add_results(self, _tenant, results, _now):
        if any(each.seq == 13 for each in results):
            raise self.failure
        self.append([each.seq for each in results])

    def add_pictures(self, _tenant, pictures, _now):
        self.append([each.stream for each in pictures])

    def add_reports(self, _tenant, reports):
        self.append([stream for each in reports for stream in each.streams])


def batch(seq, stream="shop/door", kind="events"):
    result = Result(stream=stream, run="r", seq=seq, status="ok", captured_at=seq, **{kind: [Event(type="enter")]})
    quiet = Result(stream=stream, run="r", seq=99, status="ok", captured_at=99)
    return encode(ResultBatch(outcomes=[Gap(stream=stream, run="r", before=seq, reason="full"), result, quiet]))


def test_a_batch_is_one_transaction_of_the_tenants_own_and_only_reports_have_its_jobs():
    store = Writes()
    events = [batch(7, kind="muted"), *(batch(seq, stream) for seq, stream in enumerate(STREAMS))]
    pictures = [encode(EventPicture(id="a" * 32, stream=stream, image=b"x")) for stream in STREAMS]
    report = OutcomeReport(since=5, until=10, streams=dict.fromkeys(STREAMS, StreamOutcomes()))
    assert store_batch(store, "shop", "events", events, 0).latest == 7
    store_batch(store, "shop", "pictures", pictures, 0)
    assert store_batch(store, "shop", "reports", [encode(report)], 0).latest == 10
    assert store == [[7, 0], ["shop/door"], ["shop/door", "shop/~job:1"]]


def test_a_message_that_cannot_be_read_or_stored_costs_no_other():
    store = Writes()
    stored = store_batch(store, "shop", "events", [batch(1), batch(13), batch(2), b"", batch(3)], 0)
    assert (stored, [seq for each in store for seq in each]) == ((2, 3, "OverflowError"), [1, 2, 3])


def test_nothing_is_skipped_for_a_fault_of_the_database():
    store = Writes()
    store.failure = Unavailable("it is down")
    with pytest.raises(Unavailable):
        store_batch(store, "shop", "events", [batch(13)], 0)
