"""Applies a site file, or predicts in a dry run the load that it would bring."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

from dualplane.gateway.auth.broker_users import BrokerUsers
from dualplane.gateway.state import site_plan
from dualplane.gateway.state.erasures import Erasure, erasures
from dualplane.gateway.state.models import ModelService
from dualplane.gateway.state.replacements import ReplacementService, records_after, refusal
from dualplane.gateway.state.site_timezone import timezone_notes
from dualplane.gateway.state.writer import StateWriter
from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.dry_run import predict_fit, untimed_models
from dualplane.policy.profiles.profiling_plan import ProfilingTask, possible_tasks
from dualplane.policy.profiles.updates import MAX_PROFILES, ModelOnDevice, measured_profile
from dualplane.runtime.control.plane import ControlPlane, worker_requests
from dualplane.runtime.data.brokers import BROKER_FAILURES
from dualplane.runtime.service.timing import wait_for_any, wall_s
from dualplane.schemas.api.bodies import Applied, LoadFit
from dualplane.schemas.codec import encode
from dualplane.schemas.control.messages import MeasureReply, MeasureRequest
from dualplane.schemas.names import is_internal
from dualplane.schemas.records.cluster import ModelRecord, StreamRecord
from dualplane.schemas.site.spec import Site

_TIMING_TIMEOUT_S = 120.0
_REPEAT_S = 5.0


class DryRunService:
    """Predicts whether a change would fit. A model that is new is first timed, by workers with time to spare."""

    def __init__(
        self,
        gateway: str,
        control: ControlPlane,
        records: Records,
        membership: Membership,
        replacements: ReplacementService,
    ) -> None:
        self._replacements = replacements
        self._gateway = gateway
        self._control = control
        self._records = records
        self._membership = membership
        self._lock = asyncio.Lock()
        self._replies: dict[ModelOnDevice, MeasureReply] = {}
        """Kept for the next dry run, and not in the store, which a dry run leaves as it is."""
        self._replied = asyncio.Event()

    def receive(self, reply: MeasureReply) -> None:
        self._replies[ModelOnDevice(reply.identity, reply.device_name)] = reply
        if len(self._replies) > MAX_PROFILES:
            del self._replies[next(iter(self._replies))]
        self._replied.set()

    async def predict(self, steps: list[site_plan.Step]) -> LoadFit:
        verdict = await self._replacements.judge(steps)
        after = records_after(self._records, steps)
        with_models = records_after(self._records, (step for step in steps if isinstance(step.new, ModelRecord)))
        untimed = {model.identity for model in untimed_models(after, self._membership)}
        if untimed:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TIMING_TIMEOUT_S), self._lock:
                    await self._time_models(untimed, with_models)
        for pair, reply in list(self._replies.items()):
            if pair.identity in untimed and reply.samples:
                after.assume(measured_profile(pair, reply.samples, wall_s()))
        # On copies and in a thread, since it places every stream once for each box.
        fit = await asyncio.to_thread(predict_fit, after, self._membership.copy(), verdict.demands)
        if reason := refusal(verdict):
            return LoadFit(fits=False, reason=reason, use=fit.use, first_to_run_out=fit.first_to_run_out)
        return fit

    async def _time_models(self, identities: set[str], records: Records) -> None:
        self._replies = {pair: reply for pair, reply in self._replies.items() if reply.samples}
        task: ProfilingTask | None = None
        while tasks := self._open_tasks(identities, records):
            task = task if task and task in tasks else tasks[0]  # Two on one box would slow each other.
            # Asked again until it answers, since a worker that is timing another model ignores us.
            request = MeasureRequest(model=task.model, device=task.device, asker=self._gateway, asker_role="gateway")
            self._replied.clear()
            await self._control.publish(worker_requests(task.worker), encode(request))
            await wait_for_any(self._replied, timeout_s=_REPEAT_S)

    def _open_tasks(self, identities: set[str], records: Records) -> list[ProfilingTask]:
        tasks = possible_tasks(records, self._membership)
        return [each for each in tasks if each.pair.identity in identities and each.pair not in self._replies]


@dataclass
class SiteService:
    """Turns a site into changes, checks them all, and then carries them out unless it is a dry run."""

    _writer: StateWriter
    _membership: Membership
    _models: ModelService
    _replacements: ReplacementService
    _dry_runs: DryRunService
    _users: BrokerUsers
    _check_erasures: Callable[[Iterable[Erasure]], Awaitable[None]] | None
    """None if the cluster keeps no history."""

    async def apply(self, site: Site, *, dry_run: bool, prune: bool, erase_history: bool = False) -> Applied:
        records = self._writer.records
        await self._writer.refresh()
        site_plan.check_references(site, records)
        site_plan.check_room(site, records, prune=prune)
        models = await self._models.resolve_all(site)  # Before we take the lock: it can take minutes.
        if not dry_run:
            await self._replacements.admit(site_plan.plan_site(site, models, records, prune=prune).steps)
        async with self._writer.editing():
            plan = site_plan.plan_site(site, models, records, prune=prune)
            steps = plan.steps
            site_plan.check_schedules(steps, records)
            of_timezone = timezone_notes(records, site.timezone)
            site_plan.check_guarantees(steps, records, self._membership)
            if self._check_erasures and not erase_history:
                await self._check_erasures(erasures(steps, records.of(StreamRecord), wall_s()))
            await self._writer.check_nothing_is_lost(steps)
            if not dry_run:
                await self._replacements.admit(steps)
                await self._writer.perform(*steps)
        changes = [step.change for step in steps if not is_internal(step.change.name)]
        if not dry_run and any(change.kind == "subscription" for change in changes):
            with contextlib.suppress(*BROKER_FAILURES):  # A controller does it too.
                await self._users.set_permissions()
        notes = [f"model {name}: {model.input_note}" for name, model in models.items() if model.input_note]
        return Applied(
            dry_run=dry_run,
            changes=changes,
            not_pruned=[" ".join(site_plan.kind_and_name(record)) for record in plan.not_pruned],
            notes=[*of_timezone, *notes, *plan.notes, *site_plan.output_warnings(site, steps, records)],
            fit=await self._dry_runs.predict(steps) if dry_run else None,
        )
