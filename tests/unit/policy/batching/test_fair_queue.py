from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dualplane.policy.batching.fair_queue import FairQueue
from dualplane.schemas.control.messages import COMPUTE, TenantQuota

BATCH_S, END_S = 0.02, 20


def quota(guaranteed=0.0, weight=1.0, ceiling=None):
    return TenantQuota(guaranteed={COMPUTE: guaranteed}, weight=weight, ceiling={COMPUTE: ceiling} if ceiling else {})


def shares(agreed, waiting, slots=1):
    """The first of those who wait always has the earliest deadline, and the last the latest."""
    queue, served, running = FairQueue(), Counter(), []
    queue.set_quotas(agreed)
    for step in range(round(END_S / BATCH_S)):
        for tenant, credit in running:
            queue.charge(tenant, credit, BATCH_S / slots)
            served[tenant] += BATCH_S / slots / END_S
        chosen = queue.choose(dict.fromkeys(waiting, True), step * BATCH_S)[0]
        running = [(tenant, queue.credit_of(tenant)) for tenant in waiting if tenant in chosen][:1] * slots
    return served


def test_what_guarantees_leave_goes_by_weight():
    agreed = {"a": quota(0.2, weight=3), "b": quota(0.4), "idle": quota(0.4)}
    assert shares(agreed, "ab") == pytest.approx({"a": 0.5, "b": 0.5}, abs=0.02)


def test_tenants_without_quotas_share_alike():
    assert shares({}, "abc") == pytest.approx(dict.fromkeys("abc", 1 / 3), abs=0.02)


def test_slots_that_start_together_cannot_spend_one_credit_twice():
    assert shares({"a": quota(0.5), "b": quota(0.5)}, "ab", slots=8) == pytest.approx({"a": 0.5, "b": 0.5}, abs=0.03)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.floats(0, 0.25), st.floats(0.1, 10), st.floats(0, 1)), min_size=1, max_size=4))
def test_each_gets_its_guarantee_and_nothing_idles_while_a_tenant_is_below_its_ceiling(tenants):
    agreed = {str(n): quota(low, weight, low + room + 0.01) for n, (low, weight, room) in enumerate(tenants)}
    served = shares(agreed, list(agreed))
    for tenant, own in agreed.items():
        assert own.guaranteed[COMPUTE] - 0.02 <= served[tenant] <= 1.11 * own.ceiling[COMPUTE] + 0.01
    assert served.total() >= min(1, sum(own.ceiling[COMPUTE] for own in agreed.values())) - 0.01


def test_savings_do_not_let_an_overloaded_tenant_keep_an_urgent_one_waiting():
    queue, waiting = FairQueue(), {"overloaded": True, "owner": True}
    queue.set_quotas({"overloaded": quota(0.5), "owner": quota(0.5)})
    assert queue.choose(waiting, 0.0)[0] == {"overloaded", "owner"}
    queue.charge("overloaded", queue.credit_of("overloaded"), 0.1)
    assert queue.choose(waiting, 0.0)[0] == {"owner"}
    assert queue.choose(waiting | {"owner": False}, 0.0)[0] == {"overloaded", "owner"}
