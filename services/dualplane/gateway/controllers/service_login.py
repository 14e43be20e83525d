"""A login on RabbitMQ for a service that needs only to read its own queues."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from dualplane.runtime.data.brokers import BROKER_FAILURES
from dualplane.runtime.data.plane import Missing, Permission, Right, Topology


@dataclass
class ServiceLogin:
    """Keeps the user on every broker, with its one right in each tenant."""

    topology: Topology
    username: str
    password: Callable[[], str | None]
    right: Right
    tenants: Callable[[], Iterable[str]]
    _has_set_password: bool = False

    async def grant(self) -> None:
        permission, brokers = Permission(frozenset([self.right])), await self.topology.permissions(self.username)
        if not self._has_set_password or not all(brokers):  # The key may be new, or a broker may lack the user.
            await self.topology.add_user(self.username, self.password() or "")
            self._has_set_password = True
        for tenant in self.tenants():
            if any(each.get((self.username, tenant)) != permission for each in brokers):
                with contextlib.suppress(Missing):  # The broker lacks the tenant, until the next repair.
                    await self.topology.permit(self.username, tenant, permission, disconnect=False)

    async def on_new_tenant(self, _tenant: str) -> None:
        with contextlib.suppress(*BROKER_FAILURES):  # The next round tries again, and reports it.
            await self.grant()
