"""The bound of a backlog, and how an overflow is found."""

import pytest

from dualplane.outputs.sender import OverflowCheck, backlog_bound
from dualplane.policy.tenancy.limits import BacklogCap
from dualplane.schemas.limits import KIB, MIB
from dualplane.schemas.site.outputs import Selection
from dualplane.schemas.wire.queues import QueueLimit, selection_queue

QUEUE = selection_queue("shop/hook", Selection(pattern="shop/*", number=0))


def test_a_backlog_may_use_its_tenants_cap_or_half_of_its_queue():
    assert backlog_bound(QUEUE, BacklogCap(QueueLimit(MIB), is_default=False), mean_bytes=KIB, kept=5000) == 1024
    default = BacklogCap(QueueLimit(MIB, 2000), is_default=True)
    assert [backlog_bound(QUEUE, default, KIB, kept) for kept in (0, 5000, 10**6)] == [1024, 5000, 100_000]
    assert backlog_bound(QUEUE, default, mean_bytes=100) == 2000
    assert backlog_bound(QUEUE, None, mean_bytes=MIB) == 128
    assert backlog_bound(QUEUE, None, mean_bytes=KIB) == 100_000


@pytest.mark.parametrize(("large", "reports"), [(250, 0), (255, 1)])
def test_a_queue_that_was_full_by_its_bytes_is_found_out_once(large, reports):
    check, sizes = OverflowCheck(QUEUE), [KIB] * 100 + [MIB] * large
    assert not check.measured(len(sizes))
    assert sum(map(check.taken, sizes)) == reports


def test_a_burst_that_fills_a_queue_behind_a_long_backlog_is_found_out_once():
    check = OverflowCheck(QUEUE)
    assert not any(map(check.measured, [100, 355, 360]))
    assert sum(map(check.taken, [KIB] * 100 + [MIB] * 260)) == 1
