import pytest

from dualplane.policy.placement.pool import Pool
from dualplane.policy.placement.rules import ADMISSION_LIMIT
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
        (28, lambda fake: fake.put(TenantRecord(name="u", spec=TenantSpec(ceiling=0.1)))),
    ],
    ids=["no moves would do", "no migrator", "past its ceiling"],
)
def test_otherwise_it_is_refused_and_nothing_moves(fps, change):
    fake = scattered()
    change(fake)
    fake.stream("u/large", fps=fps)
    assert fake.schedule(after_s=3)["u/large"] is None
    assert (fake.records.assignment("u/large").refused, moves(fake)) == (True, [])
