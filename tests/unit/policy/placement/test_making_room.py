import pytest

from dualplane.policy.placement.pool import Pool
from dualplane.policy.placement.rules import ADMISSION_LIMIT
from dualplane.schemas.control.heartbeat import LaneReport
from dualplane.schemas.records.cluster import Assignment, TenantRecord
from dualplane.schemas.site.spec import TenantSpec
from tests.support.fakes.cluster import FakeCluster


def scattered(*, is_placed=True):
    """Each of two workers has room for 18 more frames/s."""
    fake = FakeCluster()
    fake.member("migrator", "m")
    for worker in "ab":
        fake.worker(worker, 0.01)
    for number in range(12):
        fake.stream(f"t/{number:02}", fps=12)
    if is_placed:
        fake.schedule()
    return fake


def moves(fake):
    return [each.move for each in fake.records.of(Assignment).values() if each.move]


def most_reserved(fake):
    return max(each.reserved for each in Pool(fake.records, fake.membership).workers.values())


def test_a_stream_that_fits_on_no_worker_is_admitted_and_a_smaller_one_makes_way():
    fake = scattered()
    fake.stream("t/large", fps=28)
    worker = fake.schedule()["t/large"]
    assert [(move.source, move.reason) for move in moves(fake)] == [(worker, "it made room for a new stream")]
    assert most_reserved(fake) <= ADMISSION_LIMIT


def test_one_that_was_placed_in_the_same_round_starts_elsewhere_and_need_not_move():
    fake = scattered(is_placed=False)
    fake.stream("t/large", fps=28)
    assert None not in fake.schedule().values()
    assert moves(fake) == []
    assert most_reserved(fake) <= ADMISSION_LIMIT


@pytest.mark.parametrize(
    ("fps", "change"),
    [
        (32, lambda fake: None),
        (28, lambda fake: fake.beating.pop("m")),
        (28, lambda fake: fake.put(TenantRecord(name="t", spec=TenantSpec(ceiling=0.85)))),
    ],
    ids=["no moves would do", "no migrator", "past its ceiling"],
)
def test_otherwise_it_is_refused_and_nothing_moves(fps, change):
    fake = scattered()
    change(fake)
    fake.stream("t/large", fps=fps)
    assert fake.schedule(after_s=3)["t/large"] is None
    assert (fake.records.assignment("t/large").refused, moves(fake)) == (True, [])


def test_no_stream_makes_way_for_another_tenants():
    fake = scattered()
    fake.stream("u/large", fps=28)
    assert (fake.schedule()["u/large"], moves(fake)) == (None, [])


def test_no_stream_makes_way_by_going_to_a_link_that_cannot_carry_it():
    fake = scattered()
    placed = fake.schedule()
    for worker, frames_per_s in (("a", 1000), ("b", 75)):
        own = [stream for stream in placed if placed[stream] == worker]
        fake.worker(worker, 0.01, running=own, fps=12, bytes_per_s=12e4)
        lane = LaneReport(broker="b", address="b", capacity_bytes_per_s=1e4 * frames_per_s / 0.94)
        fake.beating[worker] = fake.beating[worker].model_copy(update={"lanes": [lane]})
    fake.stream("t/large", fps=28)
    fake.schedule()
    assert "b" not in [move.target for move in moves(fake)]


@pytest.mark.parametrize("is_loaded", [True, False])
def test_a_running_stream_makes_way_only_for_a_worker_that_has_its_model_loaded(is_loaded):
    fake = FakeCluster()
    fake.member("migrator", "m")
    for name, fps in (("t/small", 10), ("t/medium", 30), ("t/full", 75)):
        fake.stream(name, fps=fps)
    fake.worker("a", 0.01, running=["t/small", "t/medium"])
    fake.worker("b", 0.01 if is_loaded else None, running=["t/full"])
    fake.schedule()
    fake.stream("t/large", fps=55)
    assert fake.schedule()["t/large"] == ("a" if is_loaded else None)
