"""What each role may do on NATS, and the part of the server's configuration that enforces it.

Permissions do not cover the subject to which a request asks for its reply. In the store's own account, whoever may
write one key could have the reply overwrite any other, or purge them all. So each role has an account of its own,
which imports only what the role needs, and which its replies cannot leave.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dualplane.runtime.control import plane
from dualplane.runtime.control.nats.subjects import NAMESPACE, key_prefix, message_subject, read_subject, stream_name
from dualplane.runtime.control.plane import Subject
from dualplane.schemas.records.base import Record
from dualplane.schemas.records.bookmarks import BookmarkRecord
from dualplane.schemas.records.cluster import Assignment, LeaderRecord, MeterRecord, ProfileRecord, UsageRecord
from dualplane.schemas.records.jobs import LIVE_JOB_RECORDS, JobForecast, PastJob

ROLES = (
    "extender",
    "gateway",
    "history",
    "ingest",
    "migrator",
    "outputs",
    "predictor",
    "runner",
    "scheduler",
    "worker",
)
ADMIN = "admin"
"""For people and their tools, such as a backup. No service gets it."""
STORE_OWNER = "gateway"
"""It makes, upgrades and tidies the store, so it may write every kind of record."""
STORE_ACCOUNT = "dualplane"
PROBE_KEY = "probe"
"""A write to it that must fail tells whether the store is there."""

_OTHERS = tuple(role for role in ROLES if role != STORE_OWNER)
_ANY = "*"
_REPLIES = "_INBOX.>"
_STREAM = stream_name(NAMESPACE)


@dataclass(frozen=True)
class Channel:
    """One subject, with the roles that may send and hear its messages."""

    subject: Subject
    senders: tuple[str, ...]
    listeners: tuple[str, ...]

    def carries(self, subject: Subject) -> bool:
        return self.subject in (subject, (*subject[:-1], _ANY))


CHANNELS = (
    Channel(plane.HEARTBEATS, ROLES, ("extender", "gateway", "migrator", "predictor", "scheduler")),
    Channel(
        plane.STORE_CHANGES,
        ("gateway", "predictor", "scheduler"),
        ("gateway", "history", "migrator", "outputs", "scheduler"),
    ),
    Channel(plane.SCHEDULERS, ("migrator",), ("scheduler",)),
    Channel(plane.PREVIEW_WATCHES, ("gateway",), ("ingest", "worker")),
    Channel(plane.ATTEMPT_CHECKS, ("runner",), ("gateway", "scheduler")),
    Channel(plane.attempt_verdicts(_ANY), ("gateway", "scheduler"), ("runner",)),
    Channel(plane.worker_requests(_ANY), ("gateway", "predictor"), ("worker",)),
    Channel(plane.releases(_ANY), ("migrator",), ("worker",)),
    Channel(plane.handovers(_ANY), ("worker",), ("worker",)),
    Channel(plane.inbox("gateway", _ANY), ROLES, ("gateway",)),
    Channel(plane.inbox("outputs", _ANY), ("gateway",), ("outputs",)),
    Channel(plane.output_replies(_ANY), ("outputs",), ("gateway",)),
    Channel(plane.inbox("predictor", _ANY), ("worker",), ("predictor",)),
    *(Channel(plane.inbox(role, _ANY), ("scheduler",), (role,)) for role in ("ingest", "runner", "worker")),
    *(Channel(plane.checkup_requests(role, _ANY), ("gateway",), (role,)) for role in ROLES),
)

READERS: Mapping[str, tuple[type[Record], ...]] = {
    "extender": (),
    "history": (),
    "ingest": (BookmarkRecord,),
    "migrator": (),
    "outputs": (),
    "predictor": (ProfileRecord, JobForecast),
    "scheduler": (LeaderRecord, Assignment, UsageRecord, MeterRecord, PastJob, *LIVE_JOB_RECORDS),
}
"""Who reads the store besides its owner, with the kinds that each writes or deletes."""


def may_send(role: str, subject: Subject) -> bool:
    return role == ADMIN or any(role in channel.senders for channel in CHANNELS if channel.carries(subject))


def may_hear(role: str, subject: Subject) -> bool:
    return role == ADMIN or any(role in channel.listeners for channel in CHANNELS if channel.carries(subject))


def may_use_store(role: str, key: str | None = None) -> bool:
    """To write `key`, or else to read."""
    if role not in READERS:
        return role in (ADMIN, STORE_OWNER)
    return key is None or any(key.partition("/")[0] == record.kind for record in READERS[role])


def user_name(role: str) -> str:
    return f"{NAMESPACE}-{role}"


def password_variable(role: str) -> str:
    return f"DUALPLANE_{role.upper()}_PASSWORD"


def accounts_block() -> str:
    """Its passwords are variables, which the lines before it must set."""
    lines = _block(f"{STORE_ACCOUNT} {{", _store_account(), "}")
    for role in _OTHERS:
        lines += _block(f"{_account_of(role)} {{", _account(role), "}")
    return "".join(f"{line}\n" for line in _block("accounts {", lines, "}"))


def _store_account() -> list[str]:
    store = [f"{key_prefix(NAMESPACE)}>", _read(imported=False)]
    owner = _user(STORE_OWNER, _permissions(STORE_OWNER, [*store, f"$JS.API.STREAM.*.{_STREAM}"]))
    exports = [{"stream": _all_from(role)} for role in (ADMIN, STORE_OWNER)] + [{"service": each} for each in store]
    return [
        "jetstream: enabled",
        *_block("users: [", [*_user(ADMIN), *owner], "]"),
        *_list("exports", exports),
        *_list("imports", [{"stream": _source(role, _all_from(role))} for role in _OTHERS]),
    ]


def _account(role: str) -> list[str]:
    imports: list[object] = [
        {"stream": _source(sender, message_subject(NAMESPACE, sender, channel.subject))}
        for channel in CHANNELS
        if role in channel.listeners
        for sender in (*channel.senders, ADMIN)
        if sender != role  # Those are in this account already.
    ]
    requests = []
    if role in READERS:
        kinds = (PROBE_KEY, *(record.kind for record in READERS[role]))
        requests = [f"{key_prefix(NAMESPACE)}{kind}.*" for kind in kinds]
        imports += [{"service": _source(STORE_OWNER, subject)} for subject in requests]
        imports.append({"service": _source(STORE_OWNER, _read(imported=False)), "to": _read(imported=True)})
        requests.append(_read(imported=True))
    return [
        *_block("users: [", _user(role, _permissions(role, requests)), "]"),
        *_list("exports", [{"stream": _all_from(role)}]),
        *_list("imports", imports),
    ]


def _permissions(role: str, requests: list[str]) -> list[str]:
    hears = [message_subject(NAMESPACE, _ANY, channel.subject) for channel in CHANNELS if role in channel.listeners]
    sends = [message_subject(NAMESPACE, role, channel.subject) for channel in CHANNELS if role in channel.senders]
    if requests:
        hears.append(_REPLIES)
    return _block("permissions {", [*_list("publish", sends + requests), *_list("subscribe", hears)], "}")


def _all_from(role: str) -> str:
    return message_subject(NAMESPACE, role, [">"])


def _account_of(role: str) -> str:
    return user_name(role) if role in _OTHERS else STORE_ACCOUNT


def _read(*, imported: bool) -> str:
    return read_subject(NAMESPACE, imported=imported)


def _source(role: str, subject: str) -> dict[str, str]:
    return {"account": _account_of(role), "subject": subject}


def _user(role: str, permissions: Iterable[str] = ()) -> list[str]:
    return _block("{", [f'user: "{user_name(role)}"', f"password: ${password_variable(role)}", *permissions], "}")


def _list(name: str, items: Iterable[object]) -> list[str]:
    return _block(f"{name}: [", map(json.dumps, items), "]")


def _block(opening: str, lines: Iterable[str], closing: str) -> list[str]:
    return [opening, *(f"  {line}" for line in lines), closing]
