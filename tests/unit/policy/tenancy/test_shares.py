import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualplane.policy.tenancy.shares import Claim, divide, dominant_share, guaranteed_part, part_within

RESOURCES = ("compute", "memory", "link")
amount = st.just(0.0) | st.floats(0.01, 100)
amounts = st.fixed_dictionaries(dict.fromkeys(RESOURCES, amount))


@st.composite
def pools(draw):
    supply = draw(amounts)
    left, claims = 1.0, {}
    for name in range(draw(st.integers(1, 6))):
        share = left * draw(st.sampled_from([0, 0, 0.3, 0.6, 1]))
        left -= share
        guaranteed = {resource: share * there for resource, there in supply.items()}
        ceiling = draw(st.dictionaries(st.sampled_from(RESOURCES), amount))
        claims[name] = Claim(draw(amounts), draw(st.floats(0.1, 10)), guaranteed, ceiling)
    return claims, supply


def taken(claims, parts, resource):
    return sum(parts[name] * claim.wants[resource] for name, claim in claims.items())


def test_the_example_of_dominant_resource_fairness():
    claims = {"a": Claim({"cpu": 100, "memory": 400}), "b": Claim({"cpu": 300, "memory": 100})}
    assert divide(claims, {"cpu": 9, "memory": 18}) == pytest.approx({"a": 0.03, "b": 0.02})


def test_what_an_owner_leaves_idle_is_lent_by_weight():
    claims = {
        "owner": Claim({"gpu": 1}, guaranteed={"gpu": 6}),
        "busy": Claim({"gpu": 100}, guaranteed={"gpu": 3}),
        "heavy": Claim({"gpu": 100}, weight=2),
    }
    assert divide(claims, {"gpu": 10}) == pytest.approx({"owner": 1, "busy": 0.05, "heavy": 0.04})


def test_guarantees_that_do_not_fit_shrink_in_proportion():
    claims = {"a": Claim({"gpu": 6}, guaranteed={"gpu": 6}), "b": Claim({"gpu": 6}, 9, guaranteed={"gpu": 2})}
    assert divide(claims, {"gpu": 4}) == pytest.approx({"a": 3 / 6, "b": 1 / 6})


@given(pools())
def test_nothing_is_given_twice_and_each_gets_between_its_guarantee_and_its_ceiling(pool):
    claims, supply = pool
    parts = divide(claims, supply)
    assert all(taken(claims, parts, resource) <= there + 1e-6 for resource, there in supply.items())
    for name, claim in claims.items():
        assert guaranteed_part(claim, supply) - 1e-6 <= parts[name] <= part_within(claim.wants, claim.ceiling) + 1e-6


@given(pools())
def test_whoever_is_short_needs_a_resource_that_is_used_up_by_none_who_borrows_more(pool):
    claims, supply = pool
    parts = divide(claims, supply)
    borrowed = {
        name: (parts[name] - guaranteed_part(claim, supply)) * dominant_share(claim.wants, supply) / claim.weight
        for name, claim in claims.items()
    }

    def holds_back(name, resource):
        rivals = [other for other in claims if claims[other].wants[resource]]
        is_used_up = taken(claims, parts, resource) >= supply[resource] * (1 - 1e-4)
        return name in rivals and is_used_up and all(borrowed[other] <= borrowed[name] + 1e-4 for other in rivals)

    for name, claim in claims.items():
        if parts[name] < part_within(claim.wants, claim.ceiling) - 1e-6:
            assert any(holds_back(name, resource) for resource in supply)
