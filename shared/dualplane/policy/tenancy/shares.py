"""Fair shares: each gets its guarantee, and what is idle is lent by weighted dominant-resource fairness.

A claimant's dominant share is the largest part that it has of any one resource. Lending keeps the dominant shares
of what is borrowed in proportion to the weights (Ghodsi et al., 2011). A resource may be anything.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")

Amounts = Mapping[str, float]
"""By resource."""

_HALVINGS = 40
_FULL = 1 - 1e-6


class Claim(NamedTuple):
    """What one party wants of several resources, and what it is entitled to."""

    wants: Amounts
    """It needs them in this proportion: with half of one, it can use half of the others."""
    weight: float = 1.0
    guaranteed: Amounts = {}
    """None of a resource that is left out."""
    ceiling: Amounts = {}
    """No limit on a resource that is left out."""


def dominant_share(amounts: Amounts, supply: Amounts) -> float:
    """A resource that the supply leaves out is without limit, and does not count."""
    return max((amount / supply[name] for name, amount in amounts.items() if supply.get(name)), default=0.0)


def indebtedness(claim: Claim, supply: Amounts) -> float:
    """How much it would borrow, for its weight. The least is lent to first, and the most gives back first."""
    borrowed = {name: max(amount - claim.guaranteed.get(name, 0.0), 0.0) for name, amount in claim.wants.items()}
    return dominant_share(borrowed, supply) / claim.weight


def part_within(wants: Amounts, limits: Amounts) -> float:
    """From 0 to 1. A resource that the limits leave out is without limit."""
    return min([1.0, *(max(limits[name], 0.0) / want for name, want in wants.items() if want and name in limits)])


def guaranteed_part(claim: Claim, supply: Amounts) -> float:
    limits = {name: claim.guaranteed.get(name, 0.0) for name in supply}
    return min(part_within(claim.wants, limits), part_within(claim.wants, claim.ceiling))


def divide(claims: Mapping[Key, Claim], supply: Amounts) -> dict[Key, float]:
    """The part of its wants that each gets, from 0 to 1. Guarantees that do not fit shrink in proportion."""
    most = {key: part_within(claim.wants, claim.ceiling) for key, claim in claims.items()}
    if _fits(claims, most, supply):
        return most
    first = {key: guaranteed_part(claim, supply) for key, claim in claims.items()}
    taken = _taken(claims, first, supply)
    for key, claim in claims.items():
        first[key] *= part_within({name: taken[name] for name in supply if claim.wants.get(name)}, supply)
    return _lend(claims, first, most, supply)


def _lend(
    claims: Mapping[Key, Claim], first: Mapping[Key, float], most: Mapping[Key, float], supply: Amounts
) -> dict[Key, float]:
    """Raises everyone's borrowing to one level, and stops those who need a resource when it runs out."""
    speeds = {key: each.weight / (dominant_share(each.wants, supply) or 1.0) for key, each in claims.items()}
    parts, rising = dict(first), set(claims)

    def at(level: float) -> dict[Key, float]:
        return parts | {key: min(first[key] + level * speeds[key], most[key]) for key in rising}

    low = 0.0
    for _ in range(len(supply) + 1):
        taken = _taken(claims, parts, supply)
        full = [name for name, amount in supply.items() if taken[name] >= _FULL * amount]
        rising -= {key for key in rising if any(claims[key].wants.get(name) for name in full)}
        if _fits(claims, at(math.inf), supply):
            return at(math.inf)
        high = min(max(1 / speeds[key] for key in rising), max(1 / claims[key].weight for key in rising))
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            low, high = (middle, high) if _fits(claims, at(middle), supply) else (low, middle)
        parts = at(low)
    return parts


def _taken(claims: Mapping[Key, Claim], parts: Mapping[Key, float], supply: Amounts) -> dict[str, float]:
    return {name: sum(parts[key] * claim.wants.get(name, 0.0) for key, claim in claims.items()) for name in supply}


def _fits(claims: Mapping[Key, Claim], parts: Mapping[Key, float], supply: Amounts) -> bool:
    return all(taken <= max(supply[name], 0.0) * (1 + 1e-12) for name, taken in _taken(claims, parts, supply).items())
