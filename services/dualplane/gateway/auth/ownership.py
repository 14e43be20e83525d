"""Which token a durable subscription belongs to, and what that lets each token read on the broker. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dualplane.gateway.auth.access import Caller
from dualplane.gateway.fixes import transfer_command
from dualplane.policy.cluster.records import Records
from dualplane.runtime.data.plane import Permission
from dualplane.schemas.errors import Forbidden, Refused
from dualplane.schemas.names import is_internal, tenant_of
from dualplane.schemas.records.cluster import SubscriptionRecord, TokenRecord
from dualplane.schemas.wire.queues import durable_queue_id

FIRST_ADMIN = "admin"
"""In place of a token's id, for the cluster's first admin token, whatever its present value."""
NOBODY = "nobody"
"""In place of a token's id, for a tenant's own subscription that has joined one to every tenant without an owner."""

# A token's subscriptions are one regular expression on the broker, which compiles about 30,000 characters.
_MAX_OWNED_CHARACTERS = 24_000
_MAX_DELETED_CHARACTERS = 4_000


class SubscriptionOwner(NamedTuple):
    """The token that a subscription belongs to."""

    id: str | None
    """None while the token that the site file names does not exist."""
    name: str | None = None

    @property
    def shown(self) -> str | None:
        return self.name or self.id


class PermissionChange(NamedTuple):
    """What to set for one user in one tenant."""

    permission: Permission
    takes_away: bool
    """Then the user's connections have to end, since a channel remembers what it was allowed."""


def owner_of(subscription: SubscriptionRecord, records: Records) -> SubscriptionOwner | None:
    """None while the first subscriber token to ask may take it."""
    tokens = records.of(TokenRecord)
    if subscription.owner_name:
        wanted = (tenant_of(subscription.name), subscription.owner_name)
        named = (token.name for token in tokens.values() if (token.tenant, token.label) == wanted)
        return SubscriptionOwner(next(named, None), subscription.owner_name)
    if token := tokens.get(subscription.owner or ""):
        return SubscriptionOwner(token.name, token.label)
    made_for_all = subscription.owner is None and subscription.every_tenant and not subscription.from_site
    return SubscriptionOwner(FIRST_ADMIN) if made_for_all or subscription.owner == FIRST_ADMIN else None


def check_may_use(caller: Caller, subscription: SubscriptionRecord, records: Records) -> None:
    """For a caller that may subscribe in its tenant."""
    owner = owner_of(subscription, records)
    if owner is None or caller.role == "admin" or owner.id == caller.token_id:
        return
    whose = "the cluster's admin" if owner.id == FIRST_ADMIN else f"the token {owner.shown}"
    if subscription.owner_name:
        fix = "change its owner in the site file"
    else:
        fix = f"have an admin run {transfer_command(subscription.name, caller.token_id or 'TOKEN')}"
    raise Forbidden(f"subscription {subscription.name} belongs to {whose}; use that token or another name, or {fix}")


def check_room_to_own(names: Iterable[str]) -> None:
    """`names` are all that one token would own."""
    if _characters(map(durable_queue_id, names)) > _MAX_OWNED_CHARACTERS:
        raise Refused(
            f"the names of one token's subscriptions may have {_MAX_OWNED_CHARACTERS} characters together; "
            "delete some, or share them out between several tokens"
        )


def check_named_owners(subscriptions: Iterable[SubscriptionRecord]) -> None:
    named = defaultdict[tuple[str, str], list[str]](list)
    for each in subscriptions:
        if each.owner_name:
            named[tenant_of(each.name), each.owner_name].append(each.name)
    for names in named.values():
        check_room_to_own(names)


def with_owner(declared: SubscriptionRecord, stored: SubscriptionRecord | None) -> SubscriptionRecord:
    """Applying a site file takes a subscription from its token only if it names an owner."""
    return declared.model_copy(update={"owner": stored.owner}) if stored and not declared.owner_name else declared


def names_by_owner(records: Records, tenant: str) -> defaultdict[str | None, list[str]]:
    """By the token's id."""
    found = defaultdict[str | None, list[str]](list)
    for name, subscription in records.of(SubscriptionRecord).items():
        if tenant_of(name) == tenant and not is_internal(name):
            owner = owner_of(subscription, records)
            found[owner.id if owner else None].append(name)
    return found


def permission_of(caller: Caller, tenant: str, owned: Iterable[str]) -> Permission:
    if not caller.sees(tenant):
        return Permission()
    if caller.role == "admin":
        return Permission(frozenset(caller.rights), None)
    words = map(durable_queue_id, owned) if "subscribe" in caller.rights else ()
    return Permission(frozenset(caller.rights), frozenset(words))


def change_to(
    wanted: Permission, held: Sequence[Permission | None], existing: frozenset[str] | None
) -> PermissionChange | None:
    """`held` is what each broker has, and `existing` the tenant's subscriptions, or None to take none away.

    The right to a deleted subscription stays until its name is used again, so that deleting one does not
    disconnect the token's other readers.
    """
    if wanted.subscriptions is not None:
        kept = frozenset[str]().union(*(each.subscriptions or () for each in held if each)) - wanted.subscriptions
        if existing is None or not (kept & existing or _characters(kept) > _MAX_DELETED_CHARACTERS):
            wanted = wanted._replace(subscriptions=wanted.subscriptions | kept)
    if all(each == wanted for each in held):
        return None
    return PermissionChange(wanted, takes_away=not all(each and wanted.covers(each) for each in held))


def _characters(words: Iterable[str]) -> int:
    return sum(len(word) + 2 for word in words)
