"""Judges the load that a site file would bring. A model that is new is first timed, by workers with time to spare."""

import asyncio
import contextlib

from dualplane.gateway.state.site_plan import Step
from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.dry_run import predict_fit, untimed_models
from dualplane.policy.profiles.profiling_plan import ProfilingTask, possible_tasks
from dualplane.policy.profiles.updates import MAX_PROFILES, ModelOnDevice, measured_profile
from dualplane.runtime.control.plane import ControlPlane, worker_requests
from dualplane.runtime.service.timing import wait_for_any, wall_s
from dualplane.schemas.api.bodies import LoadFit
from dualplane.schemas.codec import encode
from dualplane.schemas.control.messages import MeasureReply, MeasureRequest
from dualplane.schemas.records.cluster import ModelRecord

_TIMING_TIMEOUT_S = 120.0
_REPEAT_S = 5.0


class DryRuns:
    def __init__(self, gateway: str, control: ControlPlane, records: Records, membership: Membership) -> None:
        self._gateway = gateway
        self._control = control
        self._records = records
        self._membership = membership
        self._turn = asyncio.Lock()
        self._answers: dict[ModelOnDevice, MeasureReply] = {}
        """Kept for the next dry run, and not in the store, which a dry run leaves as it is."""
        self._answered = asyncio.Event()

    def receive(self, answer: MeasureReply) -> None:
        self._answers[ModelOnDevice(answer.identity, answer.device_name)] = answer
        if len(self._answers) > MAX_PROFILES:
            del self._answers[next(iter(self._answers))]
        self._answered.set()

    async def judge(self, steps: list[Step]) -> LoadFit:
        after, with_models = self._records.copy(), self._records.copy()
        for step in steps:
            if step.new:
                after.assume(step.new)
            elif step.old:
                after.forget(type(step.old), step.old.name)
            if isinstance(step.new, ModelRecord):
                with_models.assume(step.new)
        untimed = {model.identity for model in untimed_models(after, self._membership)}
        if untimed:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TIMING_TIMEOUT_S), self._turn:
                    await self._time(untimed, with_models)
        for pair, answer in list(self._answers.items()):
            if pair.identity in untimed and answer.samples:
                after.assume(measured_profile(pair, answer.samples, wall_s()))
        # On copies and in a thread, since it places every stream once for each box.
        return await asyncio.to_thread(predict_fit, after, self._membership.copy())

    async def _time(self, identities: set[str], records: Records) -> None:
        self._answers = {pair: answer for pair, answer in self._answers.items() if answer.samples}
        errand: ProfilingTask | None = None
        while errands := self._open_errands(identities, records):
            errand = errand if errand and errand in errands else errands[0]  # Two on one box would slow each other.
            # Asked again until it answers, since a worker that is timing another model ignores us.
            request = MeasureRequest(
                model=errand.model, device=errand.device, asker=self._gateway, asker_role="gateway"
            )
            self._answered.clear()
            await self._control.publish(worker_requests(errand.worker), encode(request))
            await wait_for_any(self._answered, timeout_s=_REPEAT_S)

    def _open_errands(self, identities: set[str], records: Records) -> list[ProfilingTask]:
        errands = possible_tasks(records, self._membership)
        return [each for each in errands if each.pair.identity in identities and each.pair not in self._answers]
