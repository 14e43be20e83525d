"""Applies a site file."""

import contextlib

from dualplane.gateway.auth.broker_users import BrokerUsers
from dualplane.gateway.state.drawn_zones import keep_drawn_zones
from dualplane.gateway.state.dry_runs import DryRuns
from dualplane.gateway.state.models import ModelService
from dualplane.gateway.state.site_plan import check_guarantees, check_references, check_room, plan_site
from dualplane.gateway.state.writer import StateWriter
from dualplane.policy.cluster.membership import Membership
from dualplane.runtime.data.brokers import BROKER_FAILURES
from dualplane.schemas.api.bodies import Applied
from dualplane.schemas.names import is_internal
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.site.spec import Site


class SiteService:
    """Turns a site into changes, checks them all, and then carries them out or judges them in a dry run."""

    def __init__(
        self, writer: StateWriter, membership: Membership, models: ModelService, dry_runs: DryRuns, users: BrokerUsers
    ) -> None:
        self._writer = writer
        self._records = writer.records
        self._membership = membership
        self._models = models
        self._dry_runs = dry_runs
        self._users = users

    async def apply(self, site: Site, *, dry_run: bool, prune: bool) -> Applied:
        await self._writer.refresh()
        check_references(site, self._records)
        check_room(site, self._records, prune=prune)
        models = await self._models.resolve_all(site)  # Before we take the lock: it can take minutes.
        async with self._writer.editing():
            plan = plan_site(site, models, self._records, prune=prune)
            steps = list(keep_drawn_zones(plan.steps, {**self._records.of(ModelRecord), **models}))
            check_guarantees(steps, self._records, self._membership)
            await self._writer.check_nothing_is_lost(steps)
            if not dry_run:
                await self._writer.perform(*steps)
        changes = [step.change for step in steps if not is_internal(step.change.name)]
        if not dry_run and any(change.kind == "subscription" for change in changes):
            with contextlib.suppress(*BROKER_FAILURES):  # A controller does it too.
                await self._users.set_permissions()
        return Applied(
            dry_run=dry_run,
            changes=changes,
            not_pruned=[f"{record.kind} {record.name}" for record in plan.not_pruned],
            fit=await self._dry_runs.judge(steps) if dry_run else None,
        )
