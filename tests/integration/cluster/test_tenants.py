"""Guarantees through the gateway, on the in-memory planes."""

import pytest

from dualplane.client import DualplaneError
from tests.support.sites import apply


@pytest.mark.parametrize(
    ("guarantee", "reason"),
    [
        ("{cpu: 100000}", r"the guarantees add up to 100000 cpu, but the pool has \d+; lower some"),
        ("{A100: 1}", "A100 is guaranteed, but the pool has none; it has cpu"),
        ("50%", "the guarantees add up to 110% of the pool"),
    ],
)
async def test_guarantees_beyond_the_pool_are_refused_with_the_reason(local, folder, cluster, guarantee, reason):
    await apply(local, folder, "version: 1\ntenants: {shop: {guaranteed: 60%, weight: 2, ceiling: 80%}}")
    with pytest.raises(DualplaneError, match=reason):
        await apply(local, folder, f"version: 1\ntenants:\n  yard:\n    guaranteed: {guarantee}")
    shown = {each.name: (each.guaranteed, each.weight, each.ceiling) for each in (await cluster.status()).tenants}
    assert shown == {"default": (0, 1, 1), "shop": (0.6, 2, 0.8)}
