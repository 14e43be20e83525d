"""Whose work a worker takes next: earliest deadline first, but only among tenants that have credit.

A tenant earns credit in three ranks: its guarantee, its declared rates beyond that, and its weight's part of the rest.
Credit of a lower rank counts only while nobody of a higher one is pressed for time. When nobody who waits has any,
the idle time is lent by weight. Credit is in seconds of the whole worker.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from dualplane.schemas.control import COMPUTE, Terms

_BURST_S = 1.0
"""A tenant's cameras may all send at the same moment."""
_MOST_LENT_S = 0.1
_TOLERANCE = 1.05
"""Of a ceiling. Producers are held to it exactly, and their frames should not wait."""
_TOKEN_S = 1e-9


@dataclass
class Credit:
    per_s: float = 0.0
    most: float = 0.0
    left: float = 0.0
    """Work is paid for when it is done, so this may fall below 0."""

    def earn(self, amount: float) -> None:
        self.left = min(self.left + amount, self.most)


class _Account:
    def __init__(self) -> None:
        self.weight = 1.0
        self.ranks = (Credit(), Credit(), Credit(most=_MOST_LENT_S, left=_MOST_LENT_S))
        self.ceiling = Credit(most=math.inf, left=math.inf)

    def agree(self, terms: Terms, rest_per_weight: float) -> None:
        self.weight = terms.weight
        self.ranks[-1].per_s = rest_per_weight * terms.weight
        limit = _TOLERANCE * terms.ceiling.get(COMPUTE, math.inf)
        rates = (terms.guaranteed.get(COMPUTE, 0.0), terms.reserved.get(COMPUTE, 0.0), limit)
        for credit, per_s in zip((*self.ranks[:-1], self.ceiling), rates, strict=True):
            gained_s = _BURST_S * per_s if not credit.per_s else 0.0
            credit.per_s, credit.most = per_s, _BURST_S * per_s
            credit.earn(gained_s)


class Turns:
    def __init__(self) -> None:
        self.terms: Mapping[str, Terms] = {}
        self._accounts: dict[str, _Account] = {}
        self._earned_s = 0.0

    def agree(self, terms: Mapping[str, Terms]) -> None:
        """Tenants that are left out are alike: they are promised nothing, and have the weight 1."""
        self.terms = terms
        self._accounts = {tenant: self._account(tenant) for tenant in terms}
        promised = sum(each.guaranteed.get(COMPUTE, 0.0) + each.reserved.get(COMPUTE, 0.0) for each in terms.values())
        weights = sum(each.weight for each in terms.values())
        for tenant, account in self._accounts.items():
            account.agree(terms[tenant], max(1 - promised, 0.0) / weights)

    def choose(self, waiting: Mapping[str, bool], now_s: float) -> list[set[str]]:
        """`waiting` says of each tenant whether it is pressed. Returns those whose turn it is, and then all who may."""
        self._earn(now_s)
        allowed = {tenant for tenant in waiting if self._account(tenant).ceiling.left > 0}
        chosen: set[str] = set()
        for rank in range(3):
            chosen |= {tenant for tenant in allowed if self._accounts[tenant].ranks[rank].left > 0}
            if any(waiting[tenant] for tenant in chosen):
                break
        chosen = chosen or self._lend(allowed)
        return [chosen] if chosen == allowed else [chosen, allowed]

    def purse(self, tenant: str) -> Credit:
        """What work that starts now is paid from. Chosen only later, several slots could spend the same credit."""
        ranks = self._account(tenant).ranks
        return next((credit for credit in ranks if credit.left > 0), ranks[-1])

    def charge(self, tenant: str, purse: Credit, taken_s: float) -> None:
        self._account(tenant).ceiling.left -= taken_s
        purse.left -= taken_s

    def _account(self, tenant: str) -> _Account:
        if tenant not in self._accounts:
            self._accounts[tenant] = _Account()
        return self._accounts[tenant]

    def _earn(self, now_s: float) -> None:
        if (elapsed_s := now_s - self._earned_s) > 0:
            self._earned_s = now_s
            for account in self._accounts.values():
                for credit in (*account.ranks, account.ceiling):
                    credit.earn(elapsed_s * credit.per_s)

    def _lend(self, waiting: set[str]) -> set[str]:
        """Just enough for one of them."""
        debts = (-account.ranks[-1].left / account.weight for account in map(self._account, waiting))
        per_weight = min(debts, default=0.0) + _TOKEN_S
        for account in self._accounts.values():
            account.ranks[-1].earn(per_weight * account.weight)
        return {tenant for tenant in waiting if self._accounts[tenant].ranks[-1].left > 0}
