"""Marks workers as drained. The migrator does the moving."""

from dualplane.gateway.state.writer import StateWriter
from dualplane.policy.cluster.membership import Membership
from dualplane.policy.placement.loads import is_draining
from dualplane.runtime.control.store import Store
from dualplane.schemas.api.bodies import Drain
from dualplane.schemas.errors import NotFound, Refused, suggest
from dualplane.schemas.records.cluster import Assignment, DrainRecord


class WorkerService:
    def __init__(self, editor: StateWriter, store: Store, membership: Membership) -> None:
        self._editor = editor
        self._store = store
        self._membership = membership

    def state(self, worker: str) -> Drain:
        records, member = self._store.records, self._membership.find("worker", worker)
        if member is None and not records.is_drained(worker):
            known = [each.name for each in self._membership.alive("worker")]
            raise NotFound(f"there is no worker {worker!r}; {suggest(worker, known)}")
        streams = {name for name, assignment in records.of(Assignment).items() if assignment.worker == worker}
        if member and self._membership.is_heard(member):
            streams.update(member.streams)
        return Drain(worker=worker, draining=records.is_drained(worker), streams=len(streams))

    async def drain(self, worker: str) -> Drain:
        async with self._editor.editing():
            if self.state(worker).streams:
                self._check_streams_can_leave(worker)
            await self._store.put(DrainRecord(name=worker))
        return self.state(worker)

    async def resume(self, worker: str) -> Drain:
        async with self._editor.editing():
            state = self.state(worker)
            await self._store.delete(DrainRecord, worker)
        return state.model_copy(update={"draining": False})

    def _check_streams_can_leave(self, worker: str) -> None:
        others = [member for member in self._membership.alive("worker") if member.name != worker]
        if all(is_draining(member, self._store.records) for member in others):
            raise Refused(f"no other worker could take the streams of {worker}; start or resume one first")
        if not self._membership.alive("migrator"):
            raise Refused("no migrator is running to move the streams; start one with `dualplane serve migrator`")
