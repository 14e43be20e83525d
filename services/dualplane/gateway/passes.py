"""Lets a caller into the broker, and tells it where that is."""

from collections.abc import Iterable

from dualplane.gateway.access import Caller
from dualplane.runtime.addresses import without_credentials
from dualplane.runtime.data import Topology
from dualplane.runtime.settings import Settings
from dualplane.schemas.api import Broker


class BrokerPasses:
    def __init__(self, topology: Topology, settings: Settings) -> None:
        self._topology = topology
        self._url = without_credentials(settings.required("amqp_url"))

    async def issue(self, caller: Caller, tenants: Iterable[str]) -> Broker:
        """Granted anew each time, which also mends a broker that has lost its users."""
        for tenant in tenants:
            await self._topology.grant(caller.username, caller.token, tenant, caller.rights)
        return Broker(url=self._url, username=caller.username)
