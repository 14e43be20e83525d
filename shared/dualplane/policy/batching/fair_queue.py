"""Whose work a worker takes next: earliest deadline first, but only among tenants that have credit.

A tenant earns credit in three ranks: its guarantee, its declared rates beyond that, and its weight's part of the rest.
Credit of a lower rank counts only while nobody of a higher one has urgent frames. When nobody who waits has any,
the idle time is lent by weight. Credit is in seconds of the whole worker.

A tenant's video jobs pay from a second account, which its streams' work is charged to as well. So the streams have the
credit that they would have without the jobs, and the jobs have what is left.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from dualplane.schemas.control.messages import COMPUTE, TenantQuota
from dualplane.schemas.names import tenant_of

_BURST_S = 1.0
"""A tenant's cameras may all send at the same moment."""
_MOST_AHEAD = 0.1
"""Of the credit that a tenant can save. Within it, deadlines decide, and tenants share batches."""
_MOST_LENT_S = 0.1
_TOLERANCE = 1.05
"""Of a ceiling. Producers are held to it exactly, and their frames should not wait."""
_TOKEN_S = 1e-9


def jobs_payer(tenant: str) -> str:
    """Who pays for its video jobs. For its streams, the payer is the tenant."""
    return f"{tenant}/jobs"


def rest_per_weight(quotas: Mapping[str, TenantQuota]) -> float:
    """The share of the worker that a weight of 1 has, of what is assured to nobody."""
    pairs = [(own, own.with_jobs or own) for own in quotas.values()]
    promised = sum(max(each.assured(COMPUTE) for each in pair) for pair in pairs)
    return max(1 - promised, 0.0) / (sum(max(each.weight for each in pair) for pair in pairs) or 1.0)


@dataclass
class Credit:
    """A token bucket of seconds of the whole worker."""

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

    def set_quota(self, quota: TenantQuota, per_weight: float) -> None:
        self.weight = quota.weight
        self.ranks[-1].per_s = per_weight * quota.weight
        limit = _TOLERANCE * quota.ceiling.get(COMPUTE, math.inf)
        rates = (quota.guaranteed.get(COMPUTE, 0.0), quota.reserved.get(COMPUTE, 0.0), limit)
        for credit, per_s in zip((*self.ranks[:-1], self.ceiling), rates, strict=True):
            gained_s = _BURST_S * per_s if not credit.per_s else 0.0
            credit.per_s, credit.most = per_s, _BURST_S * per_s
            credit.earn(gained_s)

    @property
    def next_credit(self) -> Credit:
        return next((credit for credit in self.ranks if credit.left > 0), self.ranks[-1])


def _with_credit(credits: Mapping[str, Credit], urgent: Mapping[str, bool]) -> set[str]:
    """But not one that has spent much more of its savings than another that has urgent frames.

    An overloaded tenant's frames are always the next that are due. For as long as its savings lasted, which may be many
    seconds, they would keep everyone else's waiting until their deadlines.
    """
    saved = {payer: credit.left / credit.most for payer, credit in credits.items() if credit.left > 0}
    least = max((part for payer, part in saved.items() if urgent[payer]), default=0.0) - _MOST_AHEAD
    return {payer for payer, part in saved.items() if part >= least}


class FairQueue:
    """Keeps the accounts of the tenants on one worker, and says which of them may run frames next."""

    def __init__(self) -> None:
        self.quotas: Mapping[str, TenantQuota] = {}
        self._accounts: dict[str, _Account] = {}
        """By payer."""
        self._earned_s = 0.0

    def set_quotas(self, quotas: Mapping[str, TenantQuota]) -> None:
        """Tenants that are left out are alike: they are promised nothing, and have the weight 1."""
        self.quotas = quotas
        by_payer = {**quotas, **{jobs_payer(tenant): own.with_jobs or own for tenant, own in quotas.items()}}
        self._accounts = {payer: self._account(payer) for payer in by_payer}
        rest = rest_per_weight(quotas)
        for payer, account in self._accounts.items():
            account.set_quota(by_payer[payer], rest)

    def choose(self, waiting: Mapping[str, bool], now_s: float) -> list[set[str]]:
        """`waiting` says of each payer whether it is urgent. Returns those whose turn it is, and then all who may."""
        self._earn(now_s)
        allowed = {payer for payer in waiting if self._account(payer).ceiling.left > 0}
        # Streams that have time go with their jobs. In ever smaller batches they could use up any credit.
        is_alone = len(set(map(tenant_of, allowed))) == 1
        accounts = {payer: self._account(payer) for payer in allowed}
        for payer in allowed:
            if jobs_payer(payer) in allowed and (is_alone or not waiting[payer]):
                accounts[payer] = accounts[jobs_payer(payer)]
        chosen: set[str] = set()
        for rank in range(3):
            chosen |= _with_credit({payer: account.ranks[rank] for payer, account in accounts.items()}, waiting)
            if any(waiting[payer] for payer in chosen):
                break
        chosen = chosen or self._lend(accounts)
        chosen |= allowed.intersection(map(tenant_of, chosen))  # No job goes before its tenant's streams.
        return [chosen] if chosen == allowed else [chosen, allowed]

    def credit_of(self, payer: str) -> Credit:
        """What work that starts now is paid from. Chosen only later, several slots could spend the same credit."""
        return self._account(payer).next_credit

    def charge(self, payer: str, credit: Credit, taken_s: float) -> None:
        self._account(payer).ceiling.left -= taken_s
        credit.left -= taken_s
        if payer == tenant_of(payer):
            jobs = self._account(jobs_payer(payer))
            is_guaranteed = credit is self._account(payer).ranks[0]
            # It may earn less than the streams do, so their debt is bounded.
            for theirs in (jobs.ceiling, jobs.ranks[0] if is_guaranteed else jobs.next_credit):
                theirs.left = max(theirs.left - taken_s, min(theirs.left, -_BURST_S))

    def _account(self, payer: str) -> _Account:
        if payer not in self._accounts:
            self._accounts[payer] = _Account()
        return self._accounts[payer]

    def _earn(self, now_s: float) -> None:
        if (elapsed_s := now_s - self._earned_s) > 0:
            self._earned_s = now_s
            for account in self._accounts.values():
                for credit in (*account.ranks, account.ceiling):
                    credit.earn(elapsed_s * credit.per_s)

    def _lend(self, waiting: Mapping[str, _Account]) -> set[str]:
        """Just enough for one of them."""
        debts = (-account.ranks[-1].left / account.weight for account in waiting.values())
        per_weight = min(debts, default=0.0) + _TOKEN_S
        for account in self._accounts.values():
            account.ranks[-1].earn(per_weight * account.weight)
        return {payer for payer, account in waiting.items() if account.ranks[-1].left > 0}
