"""Who is calling, and what they may do. Pure."""

import hashlib
import hmac
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from dualplane.policy.cluster.records import Records
from dualplane.runtime.data.plane import Right
from dualplane.schemas.errors import Forbidden, Unauthorized
from dualplane.schemas.records.cluster import AdminTokenRecord, TokenRecord

FILES = "files"
"""The role of DUALPLANE_FILES_TOKEN, which the other services have."""
TOKEN_PREFIX = "dp_"
USER_PREFIX = "token-"
ADMIN_PREFIX = "admin-"

_RIGHTS: dict[str, tuple[Right, ...]] = {
    "admin": ("produce", "subscribe"),
    "producer": ("produce",),
    "subscriber": ("subscribe",),
}


def digest(token: str) -> str:
    """A token is long and random, so a fast hash with no salt gives nothing away."""
    return hashlib.sha256(token.encode()).hexdigest()


@dataclass(frozen=True)
class Caller:
    """Whoever a request's token stands for."""

    username: str
    """On the broker, where the token is the password."""
    role: str
    tenant: str | None
    """None for the whole cluster."""
    token: str = field(repr=False)

    @property
    def rights(self) -> tuple[Right, ...]:
        return _RIGHTS.get(self.role, ())

    @property
    def token_id(self) -> str | None:
        return self.username.removeprefix(USER_PREFIX) if self.username.startswith(USER_PREFIX) else None

    @property
    def is_cluster_admin(self) -> bool:
        """Only such a caller can make the cluster open a file, a URL or a model."""
        return self.role == "admin" and self.tenant is None

    @property
    def party(self) -> str:
        """Whose limits its requests count towards. A tenant gains nothing by making more tokens."""
        if self.tenant is not None:
            return f"tenant {self.tenant}"
        return "the cluster's admins" if self.is_cluster_admin else "the cluster's services"

    def sees(self, tenant: str | None) -> bool:
        return bool(self.rights) and self.tenant in (None, tenant)

    def require(self, right: Right, tenant: str) -> None:
        if right not in self.rights or not self.sees(tenant):
            raise Forbidden(f"{self._described} may not {right} in tenant {tenant}; ask an admin for one that may")

    def require_access(self, tenant: str) -> None:
        if not self.sees(tenant):
            raise Forbidden(f"{self._described} may not see tenant {tenant}; ask an admin for one that may")

    def require_admin(self, tenant: str | None = None) -> None:
        """It must be an admin of that tenant, or by default of the whole cluster."""
        if self.role != "admin" or not self.sees(tenant):
            scope = f"tenant {tenant}" if tenant else "the whole cluster"
            raise Forbidden(f"{self._described} may not do this; it takes an admin token for {scope}")

    @property
    def _described(self) -> str:
        return f"this {self.role} token" + (f" for tenant {self.tenant}" if self.tenant else "")


class Authenticator:
    """Finds the caller that a token, or a user of the broker, stands for."""

    def __init__(self, admin: Callable[[], AdminTokenRecord], files_token: str, records: Records) -> None:
        self._admin = admin
        self._files = Caller("", FILES, None, files_token)
        self._records = records

    @property
    def first_admin(self) -> Caller:
        """Its user is named after its token, so replacing the token ends its connections too."""
        return Caller(ADMIN_PREFIX + self._admin().sha256[:12], "admin", None, "")

    def identify(self, token: str | None) -> Caller:
        if not token:
            raise Unauthorized("a token is needed; send the header 'Authorization: Bearer TOKEN'")
        sha256 = digest(token)
        if hmac.compare_digest(sha256, self._admin().sha256):
            return replace(self.first_admin, token=token)
        if hmac.compare_digest(sha256, digest(self._files.token)):
            return self._files
        record = self._records.of(TokenRecord).get(token.removeprefix(TOKEN_PREFIX).partition("_")[0])
        if record and hmac.compare_digest(sha256, record.sha256):
            return Caller(USER_PREFIX + record.name, record.role, record.tenant, token)
        if sha256 in self._admin().replaced:
            raise Unauthorized(
                "this admin token was revoked when it was replaced; use the new one, or set a new DUALPLANE_ADMIN_TOKEN"
            )
        raise Unauthorized("the token is wrong, or was revoked; check DUALPLANE_TOKEN")

    def caller_named(self, username: str) -> Caller | None:
        """Without its token, which is not stored."""
        if username.startswith(USER_PREFIX):
            record = self._records.of(TokenRecord).get(username.removeprefix(USER_PREFIX))
            return Caller(username, record.role, record.tenant, "") if record else None
        return self.first_admin if username == self.first_admin.username else None
