"""Each placement rule keeps a stream off a worker, and says why."""

import pytest

from dualplane.schemas.records.cluster import DrainRecord, TenantRecord
from tests.support.fakes.cluster import World


def drained(world):
    world.put(DrainRecord(name="a"))


def held_to_gpus(world):
    world.put(TenantRecord(name="t", spec={"ceiling": {"gpu": 1}}))


def failing_to_load(world):
    world.worker("a", model={"state": "failed", "reason": "out of memory"})


def slowed(world):
    world.worker("a", 0.1)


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
    world = World()
    world.worker("a", 0.01)
    world.stream("t/cam", fps=10)
    hinder(world)
    assert world.schedule() == {"t/cam": None}
    assert world.records.assignment("t/cam").reason.startswith(f"{reason}; ")
