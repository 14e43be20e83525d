"""What the outputs service needs done on RabbitMQ and in the store, and has no right to do itself."""

from dataclasses import dataclass

from dualplane.gateway.outputs import OutputsClient
from dualplane.gateway.queues.manager import QueueManager
from dualplane.gateway.state.site_plan import Step, tenants, with_new_queue
from dualplane.gateway.state.writer import StateWriter
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.plane import Topology
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.names import tenant_of
from dualplane.schemas.records.cluster import OutputRecord, RetiredOutput, TenantRecord
from dualplane.schemas.site.outputs import Selection
from dualplane.schemas.wire.queues import selection_queue

_ABANDONED_S = 20.0
"""No gateway that lives takes so long from storing a `RetiredOutput` to deleting the output."""


@dataclass
class OutputsController:
    """Deletes the queues that the outputs service is done with."""

    writer: StateWriter
    store: Store
    topology: Topology
    queues: QueueManager
    client: OutputsClient

    def __post_init__(self) -> None:
        self._records = self.store.records

    def tenants(self) -> set[str]:
        """Those in which the outputs service may have something to read."""
        return {*tenants(self._records), *map(tenant_of, self._records.of(RetiredOutput))}

    async def tidy(self) -> None:
        """Deletes the queues from before an edit once they are empty, and stores which queues were lost."""
        lost = self.queues.lost_outputs

        def untidy() -> list[OutputRecord]:
            outputs = self._records.of(OutputRecord).values()
            return [each for each in outputs if each.earlier or each.queue_number is None or each.name in lost]

        if untidy():
            async with self.writer.editing():
                for output in untidy():
                    lost_at = lost.get(output.name, output.queue_lost_at)
                    tidied = (await self._without_empty_queues(output)).model_copy(update={"queue_lost_at": lost_at})
                    if tidied != output:
                        await self.writer.perform(Step(output, tidied))
                    lost.pop(output.name, None)

    async def finish_deletions(self) -> None:
        """Deletes a deleted output's queues, once the services have counted its backlog and its rejected messages."""
        for retired in list(self._records.of(RetiredOutput).values()):
            async with self.writer.editing():
                name, unused = retired.name, retired.unused_by(self._records.of(OutputRecord).get(retired.name))
                is_under_way = unused != retired.selections and abs(wall_s() - retired.at) < _ABANDONED_S
                if is_under_way or self._records.of(RetiredOutput).get(name) != retired:
                    continue
                for selection in unused:
                    await self.queues.stop_filling(name, selection)
            if unused and not await self.client.retire(name):
                continue
            async with self.writer.editing():
                if self._records.of(RetiredOutput).get(name) == retired:
                    await self._delete(name, unused)

    async def _delete(self, output: str, unused: tuple[Selection, ...]) -> None:
        for selection in unused:
            await self.topology.delete(selection_queue(output, selection))
        tenant = tenant_of(output)
        is_last = [*map(tenant_of, self._records.of(RetiredOutput))].count(tenant) == 1
        if is_last and tenant not in tenants(self._records) and self._records.was_deleted(TenantRecord, tenant):
            await self.topology.remove_tenant(tenant)  # Its deletion has waited for this.
        await self.store.delete(RetiredOutput, output)

    async def _without_empty_queues(self, output: OutputRecord) -> OutputRecord:
        if output.queue_number is None:  # The broker sheds from such a queue at a restart, and for a tenant's cap.
            return with_new_queue(output, output.selections, self._records)
        left = []
        for selection in output.earlier:
            if await self.queues.stop_filling(output.name, selection):
                await self.topology.delete(selection_queue(output.name, selection))
            else:
                left.append(selection)
        return output.model_copy(update={"earlier": tuple(left)})
