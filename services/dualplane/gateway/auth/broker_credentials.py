"""Lets a caller into the broker, and tells it where that is."""

from collections.abc import Sequence

from dualplane.gateway.auth.access import Caller
from dualplane.gateway.controllers.broker_users import BrokerUsers
from dualplane.runtime.net.addresses import by_broker, shareable_urls
from dualplane.runtime.service.settings import Settings
from dualplane.schemas.api.bodies import Broker
from dualplane.schemas.errors import InvalidInput


def broker_url(settings: Settings, host: str) -> str:
    """For a client that reached the gateway by the name `host`."""
    inner_hosts = [name.strip().lower() for name in settings.inner_hosts.split(",")]
    if settings.client_amqp_url is None or host.lower() in inner_hosts:
        return shareable_urls(settings.required("amqp_url"))
    return shareable_urls(settings.client_amqp_url).replace("{host}", f"[{host}]" if ":" in host else host)


def check_client_url(settings: Settings) -> None:
    """A client that knew of too few brokers would miss the streams that go through the others."""
    if settings.client_amqp_url:
        told = by_broker(settings.client_amqp_url.replace("{host}", "host"), "DUALPLANE_CLIENT_AMQP_URL")
        if list(told) != (brokers := list(by_broker(settings.required("amqp_url")))):
            names = ", ".join(f"broker={name}" for name in brokers)
            raise InvalidInput(f"DUALPLANE_CLIENT_AMQP_URL must name each broker, and no other: {names}")


class BrokerCredentials:
    def __init__(self, users: BrokerUsers, settings: Settings) -> None:
        check_client_url(settings)
        self._users = users
        self._settings = settings

    async def issue(self, caller: Caller, tenants: Sequence[str], host: str) -> Broker:
        """Granted anew each time, which also mends a broker that has lost its users."""
        await self._users.grant(caller, tenants)
        return Broker(url=broker_url(self._settings, host), username=caller.username)
