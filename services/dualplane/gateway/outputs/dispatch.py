"""Keeps a courier at work for each stored output, on each broker."""

import asyncio
import ssl
from functools import cached_property
from pathlib import Path

from dualplane.gateway.editor import queue_of
from dualplane.gateway.outputs.courier import Courier, Tally
from dualplane.gateway.outputs.mqtt import Mqtt
from dualplane.gateway.outputs.sink import Sink
from dualplane.gateway.outputs.webhook import Webhook
from dualplane.gateway.tenant_limits import standing_cap_bytes
from dualplane.policy.records import Records
from dualplane.runtime.brokers import DataPlanes
from dualplane.runtime.service import Spawn
from dualplane.runtime.timing import first_to_end
from dualplane.runtime.tls import trusting
from dualplane.schemas.names import tenant_of
from dualplane.schemas.outputs import OutputSpec
from dualplane.schemas.records import OutputRecord
from dualplane.schemas.status import Problem

_CLOSE_TIMEOUT_S = 3.0


class Dispatch:
    def __init__(self, records: Records, data: DataPlanes, spawn: Spawn, ca: Path | None) -> None:
        self.couriers: dict[str, list[Courier]] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._records = records
        self._data = data
        self._spawn = spawn
        self._ca = ca

    def reconcile(self) -> None:
        # A lost store stops nothing: only a recorded deletion does.
        for name in [name for name in self.couriers if self._records.was_deleted(OutputRecord, name)]:
            self._tasks.pop(name).cancel()
            del self.couriers[name]
        outputs = self._records.of(OutputRecord)
        caps = {tenant: standing_cap_bytes(self._records, tenant) for tenant in set(map(tenant_of, outputs))}
        for name, output in outputs.items():
            if name not in self.couriers or self.couriers[name][0].output != output:
                self._start(output)
            for courier in self.couriers[name]:
                courier.cap_bytes = caps[tenant_of(name)]

    def problems(self, tenant: str | None = None) -> list[Problem]:
        return [
            Problem.of(f"output {name}", message)
            for name, couriers in sorted(self.couriers.items())
            if tenant in (None, tenant_of(name))
            for message in dict.fromkeys(problem for courier in couriers for problem in courier.problems())
        ]

    async def close(self) -> None:
        """What is not yet sent goes back to the queue, for the next gateway."""
        for task in self._tasks.values():
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=_CLOSE_TIMEOUT_S)

    def _start(self, output: OutputRecord) -> None:
        old, queue = self.couriers.get(output.name), queue_of(output)
        assert queue is not None
        if old:
            self._tasks[output.name].cancel()
        tally = old[0].tally if old else Tally()
        couriers = [
            Courier(output, queue, each, lambda: self._sink(output.spec), tally) for each in self._data.values()
        ]
        self.couriers[output.name] = couriers
        self._tasks[output.name] = self._spawn(first_to_end(*(courier.run() for courier in couriers)))

    def _sink(self, spec: OutputSpec) -> Sink:
        return Mqtt(spec, self._tls) if spec.endpoint.is_mqtt else Webhook(spec, self._tls)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """The system's authorities as well as the cluster's own, since endpoints are often public."""
        context = trusting(self._ca) or ssl.create_default_context()
        context.load_default_certs()
        return context
