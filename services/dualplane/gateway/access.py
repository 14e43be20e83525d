"""Who is calling, and what they may do."""

import hmac
from dataclasses import dataclass, field

from dualplane.runtime.data import Right
from dualplane.schemas.errors import Forbidden, Unauthorized

ADMIN = "admin"
FILES = "files"


@dataclass(frozen=True)
class Caller:
    username: str
    """On the broker, where the token is the password."""
    role: str
    token: str = field(repr=False)

    @property
    def rights(self) -> tuple[Right, ...]:
        return ("produce", "subscribe") if self.role == ADMIN else ()

    def require(self, right: Right, tenant: str) -> None:
        if right not in self.rights:
            raise Forbidden(f"this token may not {right} in tenant {tenant}; ask an admin for one that may")

    def require_admin(self) -> None:
        if self.role != ADMIN:
            raise Forbidden("only an admin's token may do this")


class Doorman:
    def __init__(self, admin_token: str, files_token: str) -> None:
        self._fixed = [Caller("dualplane-admin", ADMIN, admin_token), Caller("", FILES, files_token)]

    def identify(self, token: str | None) -> Caller:
        if not token:
            raise Unauthorized("a token is needed; send the header 'Authorization: Bearer TOKEN'")
        for caller in self._fixed:
            if hmac.compare_digest(token.encode(), caller.token.encode()):
                return caller
        raise Unauthorized("the gateway does not know this token; check DUALPLANE_TOKEN")
