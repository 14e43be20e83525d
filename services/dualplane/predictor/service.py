"""The predictor service. Others read its profiles and forecasts from the store, so any number may run, or none."""

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import Metric

from dualplane.policy.profiles import updates
from dualplane.policy.profiles.profiling_plan import ProfilingPlanner
from dualplane.predictor.forecaster import Forecaster
from dualplane.runtime.control.plane import Conflict, ControlPlane, inbox, worker_requests
from dualplane.runtime.service.base import Tick
from dualplane.runtime.service.metrics import counter, gauge
from dualplane.runtime.service.store_service import StoreService
from dualplane.runtime.service.timing import now_s, wall_s
from dualplane.schemas.control.messages import MeasureReply, MeasureRequest
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.records.cluster import ProfileRecord

log = logging.getLogger(__name__)

_TICK_S = 1.0
_STEADY_TICK_S = 2.0


class Predictor(StoreService[Tick | MeasureReply]):
    """Profiles models and forecasts jobs. The first by name does the work; two would at worst time a model twice."""

    role = "predictor"
    follows = ("gateway", "worker")  # It may not hear of changes to the store, but a gateway's pace shows them.

    def __init__(self, name: str, control: ControlPlane, folder: Path | None = None) -> None:
        super().__init__(name, control)
        self._planner = ProfilingPlanner()
        self._forecaster = Forecaster(self._store, folder, self.spawn)
        self._outcomes = Counter({("done",): 0, ("failed",): 0})

    async def start(self) -> None:
        self._membership = await self.keep_membership()
        await self.listen(inbox(self.role, self.name), self.tell, MeasureReply)
        self.every(_TICK_S, Tick(), _STEADY_TICK_S)
        await super().start()

    async def handle(self, message: Tick | MeasureReply) -> None:
        try:
            await self._refresh_if_due()
            if isinstance(message, MeasureReply):
                await self._take(message)
            elif self._membership.is_current(now_s()) and self._is_first():
                await self._forecaster.work(self._membership)
                await self._ask()
                await self._keep_profiles()
        except Conflict as error:
            log.debug("will try again at the next tick: %s", error)
            self._note_change()
        except Unavailable as error:
            self._note_outage(error)
        if self._planner.task:
            self._note_change()

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        stored = self._store.records.of(ProfileRecord).values()
        measured = sum(bool(profile.samples) for profile in stored)
        by_source = {("measured",): measured, ("estimated",): len(stored) - measured}
        yield gauge("profiles", "Stored profiles by where they come from.", by_source, "source")
        yield counter("profilings", "Timings of a model by how they ended.", self._outcomes, "outcome")
        yield from self._forecaster.metrics()

    def _is_first(self) -> bool:
        able = (member.name for member in self._membership.alive(self.role) if not member.heartbeat.store_outage)
        return next(able, None) == self.name

    async def _ask(self) -> None:
        if failure := self._planner.why_abandoned(self._membership, now_s()):
            self._close(failure)
        if task := self._planner.next_request(self._store.records, self._membership, now_s()):
            request = MeasureRequest(model=task.model, device=task.device, asker=self.name)
            await self.send(worker_requests(task.worker), request)

    async def _take(self, answer: MeasureReply) -> None:
        task = self._planner.task
        if task is None or task.pair != updates.ModelOnDevice(answer.identity, answer.device_name):
            return
        if answer.samples:
            await self._store.put(updates.measured_profile(task.pair, answer.samples, wall_s(), answer.trials))
            await self._store.announce()
        self._close(None if answer.samples else answer.failure or "it gave no samples")

    def _close(self, failure: str | None) -> None:
        assert self._planner.task is not None
        _, worker, device, model = self._planner.task
        self._planner.close(now_s())
        self._outcomes[("failed" if failure else "done",)] += 1
        about = {"model": model.name, "worker": worker}
        if failure:
            log.warning("did not profile %s on %s of %s: %s", model.name, device, worker, failure, extra=about)
        else:
            log.info("profiled %s on %s of %s", model.name, device, worker, extra=about)

    async def _keep_profiles(self) -> None:
        records = self._store.records
        if estimate := updates.next_estimate(records, self._membership, wall_s()):
            await self._store.put(estimate)
        for profile in list(updates.amended_profiles(records, self._membership, wall_s())):
            await self._store.put(profile)
        for name in list(updates.stale_profiles(records, self._membership, wall_s())):
            await self._store.delete(ProfileRecord, name)
