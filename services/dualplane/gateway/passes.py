"""Lets a caller into the broker, and tells it where that is."""

from collections.abc import Iterable

from dualplane.gateway.access import Caller, Doorman
from dualplane.runtime.addresses import by_broker, for_others
from dualplane.runtime.data import Topology
from dualplane.runtime.settings import Settings
from dualplane.schemas.api import Broker
from dualplane.schemas.errors import InvalidInput, Unauthorized


def broker_url(settings: Settings, host: str) -> str:
    """For a client that reached the gateway by the name `host`."""
    inner_hosts = [name.strip().lower() for name in settings.inner_hosts.split(",")]
    if settings.client_amqp_url is None or host.lower() in inner_hosts:
        return for_others(settings.required("amqp_url"))
    return for_others(settings.client_amqp_url).replace("{host}", f"[{host}]" if ":" in host else host)


def check_client_url(settings: Settings) -> None:
    """A client that knew of too few brokers would miss the streams that go through the others."""
    if settings.client_amqp_url:
        told = by_broker(settings.client_amqp_url.replace("{host}", "host"), "DUALPLANE_CLIENT_AMQP_URL")
        if list(told) != (brokers := list(by_broker(settings.required("amqp_url")))):
            names = ", ".join(f"broker={name}" for name in brokers)
            raise InvalidInput(f"DUALPLANE_CLIENT_AMQP_URL must name each broker, and no other: {names}")


class BrokerPasses:
    def __init__(self, topology: Topology, doorman: Doorman, settings: Settings) -> None:
        check_client_url(settings)
        self._topology = topology
        self._doorman = doorman
        self._settings = settings

    async def issue(self, caller: Caller, tenants: Iterable[str], host: str) -> Broker:
        """Granted anew each time, which also mends a broker that has lost its users."""
        await self.grant(caller, tenants)
        return Broker(url=broker_url(self._settings, host), username=caller.username)

    async def grant(self, caller: Caller, tenants: Iterable[str]) -> None:
        for tenant in tenants:
            await self._topology.grant(caller.username, caller.token, tenant, caller.rights)
        try:
            self._doorman.identify(caller.token)
        except Unauthorized:  # Revoked meanwhile, and we have just brought its user back.
            await self._topology.revoke(caller.username)
            raise
