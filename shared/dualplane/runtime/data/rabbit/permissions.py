"""A `Permission` as RabbitMQ's three regular expressions, and back. The right to read also allows get and purge."""

import re
from collections.abc import Mapping

from dualplane.runtime.data.plane import Permission, Right
from dualplane.runtime.data.rabbit import layout

NOTHING = "^$"
NOTHING_WHILE_DISCONNECTING = "^()$"
"""As `configure`, it marks a user whose connections have yet to be closed. `parse` does not accept it."""

_NOT_A_JOB = r"(?!_job_[0-9a-f]{12}:)"
_OWNED = re.compile(r"subscription\\\.\(([\w:|-]+)\)")
_ROLES: tuple[tuple[Right, ...], ...] = ((), ("produce",), ("subscribe",), ("produce", "subscribe"), ("read_outputs",))


def expressions(username: str, permission: Permission) -> dict[str, str]:
    write, read = [], []
    if "produce" in permission.rights:
        write.append(re.escape(layout.FRAMES_EXCHANGE))
        read.append(rf"frames\.{_NOT_A_JOB}.*\.producer")
    if "subscribe" in permission.rights:
        read.append(rf"passing\.{re.escape(username)}\..*")
        if permission.subscriptions is None:
            read.append(rf"subscription\.{_NOT_A_JOB}.*")
        elif permission.subscriptions:  # A word has no dot, so the rest is the generation, and perhaps a lock.
            read.append(rf"subscription\.({'|'.join(sorted(permission.subscriptions))})\..*")
    if "read_outputs" in permission.rights:
        read.append(r"(backlog|output)\..*")
    return {"configure": NOTHING, "write": f"^({'|'.join(write)})$", "read": f"^({'|'.join(read)})$"}


def parse(listed: Mapping[str, str]) -> Permission | None:
    """From an entry of the management API. None if `expressions` did not write it."""
    owned = _OWNED.search(listed["read"])
    for rights in _ROLES:
        for subscriptions in (frozenset(owned[1].split("|") if owned else ()), None):
            candidate = Permission(frozenset(rights), subscriptions)
            if expressions(listed["user"], candidate).items() <= listed.items():
                return candidate
    return None
