"""Each placement rule keeps a stream off a worker, and says why."""

import pytest

from dualplane.schemas.records.cluster import DrainRecord, TenantRecord
from tests.support.fakes.cluster import FakeCluster


def drained(cluster):
    cluster.put(DrainRecord(name="a"))


def held_to_gpus(cluster):
    cluster.put(TenantRecord(name="t", spec={"ceiling": {"gpu": 1}}))


def failing_to_load(cluster):
    cluster.worker("a", model={"state": "failed", "reason": "out of memory"})


def slowed(cluster):
    cluster.worker("a", 0.1)


@pytest.mark.parametrize(
    ("hinder", "reason"),
    [
        (drained, "a is draining"),
        (held_to_gpus, "a has no device that the ceiling of tenant t allows"),
        (failing_to_load, "a cannot load model m: out of memory"),
        (slowed, "a has room for 9 of the 10 frames/s asked of m"),
    ],
)
def test_a_worker_that_is_ruled_out_gets_no_stream_and_the_reason_is_stored(hinder, reason):
    cluster = FakeCluster()
    cluster.worker("a", 0.01)
    cluster.stream("t/cam", fps=10)
    hinder(cluster)
    assert cluster.schedule() == {"t/cam": None}
    assert cluster.records.assignment("t/cam").reason.startswith(f"{reason}; ")
