"""What an admin does to workers. This only marks one as drained; the migrator does the moving."""

from dualplane.gateway.state.expected_services import missing_services
from dualplane.gateway.state.writer import StateWriter
from dualplane.policy.cluster.membership import Membership
from dualplane.policy.placement.loads import is_draining
from dualplane.runtime.control.store import Store
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.api.bodies import Drain
from dualplane.schemas.errors import NotFound, Refused, suggest
from dualplane.schemas.records.cluster import Assignment, DrainRecord, ServiceRecord


class WorkerService:
    """Drains and resumes workers, and forgets services that are gone for good."""

    def __init__(self, writer: StateWriter, store: Store, membership: Membership) -> None:
        self._writer = writer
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
        async with self._writer.editing():
            if self.state(worker).streams:
                self._check_streams_can_leave(worker)
            await self._store.put(DrainRecord(name=worker))
        return self.state(worker)

    async def resume(self, worker: str) -> Drain:
        async with self._writer.editing():
            state = self.state(worker)
            await self._store.delete(DrainRecord, worker)
        return state.model_copy(update={"draining": False})

    async def forget(self, name: str) -> None:
        """Stops reporting every missing service of this name."""
        await self._store.refresh()
        missing = missing_services(self._store.records, self._membership, wall_s())
        if not (named := [each for each in missing if each.service == name]):
            if any(member.name == name for member in self._membership.members() if self._membership.is_heard(member)):
                raise Refused(f"{name} is running; drain it and stop it, and it is forgotten by itself")
            known = suggest(name, {each.service for each in missing}) if missing else "see `dualplane status`"
            raise NotFound(f"no worker or other service named {name!r} is missing; {known}")
        for each in named:
            if each.name not in self._store.records.of(ServiceRecord):
                await self._store.put(each)  # Its tombstone is what tells the other gateways.
            await self._store.delete(ServiceRecord, each.name)
            if each.role == "worker":
                await self._store.delete(DrainRecord, name)
        await self._store.announce()

    def _check_streams_can_leave(self, worker: str) -> None:
        others = [member for member in self._membership.alive("worker") if member.name != worker]
        if all(is_draining(member, self._store.records) for member in others):
            raise Refused(f"no other worker could take the streams of {worker}; start or resume one first")
        if not self._membership.alive("migrator"):
            raise Refused("no migrator is running to move the streams; start one with `dualplane serve migrator`")
