"""The stored records, as one service last read them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar, cast

from dualplane.policy.cluster.secret_fields import without_camera_secrets
from dualplane.schemas.control.messages import StreamAssignment
from dualplane.schemas.records.base import Record
from dualplane.schemas.records.cluster import (
    Assignment,
    DrainRecord,
    ModelRecord,
    ProfileRecord,
    SiteRecord,
    StreamRecord,
    TenantRecord,
)

R = TypeVar("R", bound=Record)


class Records:
    """An in-memory copy of the store: the records by kind and name, each with its revision."""

    def __init__(self) -> None:
        self._records: defaultdict[type[Record], dict[str, Record]] = defaultdict(dict)
        self._revisions: dict[tuple[type[Record], str], int] = {}
        self.begins_at = 0
        """The store was made at this revision. An earlier one is of a store that was lost."""

    def of(self, kind: type[R]) -> Mapping[str, R]:
        return cast(Mapping[str, R], self._records[kind])

    def revision(self, kind: type[Record], name: str) -> int | None:
        """Of the last write, which may have been a deletion."""
        return self._revisions.get((kind, name))

    def was_deleted(self, kind: type[Record], name: str) -> bool:
        """False for a name that is merely unknown: an empty store never means "delete everything"."""
        return (kind, name) in self._revisions and name not in self._records[kind]

    def note(self, kind: type[Record], name: str, record: Record | None, revision: int) -> None:
        if revision <= self._revisions.get((kind, name), 0):
            return
        self._revisions[kind, name] = revision
        if record is None:
            self._records[kind].pop(name, None)
        else:
            self._records[kind][name] = record

    def copy(self, without: type[Record] | None = None) -> "Records":
        copy = Records()
        copy._records.update({kind: dict(records) for kind, records in self._records.items() if kind is not without})
        copy._revisions = {key: revision for key, revision in self._revisions.items() if key[0] is not without}
        return copy

    def assume(self, record: Record) -> None:
        """Adds it as if it had been stored. Only for a copy."""
        self.note(type(record), record.name, record, (self.revision(type(record), record.name) or 0) + 1)

    def forget_before(self, revision: int) -> None:
        self.begins_at = revision
        for (kind, name), written in list(self._revisions.items()):
            if written < revision:
                self.forget(kind, name)

    def forget(self, kind: type[Record], name: str) -> None:
        self._revisions.pop((kind, name), None)
        self._records[kind].pop(name, None)

    def written(self, *kinds: type[Record]) -> dict[tuple[type[Record], str], int]:
        """The revision of each record of these kinds, and of each tombstone."""
        return {key: revision for key, revision in self._revisions.items() if key[0] in kinds}

    def deleted(self, *kinds: type[Record]) -> dict[tuple[type[Record], str], int]:
        return {key: revision for key, revision in self.written(*kinds).items() if self.was_deleted(*key)}

    def assignment(self, stream: str) -> Assignment:
        return self.of(Assignment).get(stream) or Assignment(name=stream)

    def is_drained(self, worker: str) -> bool:
        return worker in self._records[DrainRecord]

    def tenants_without_pictures(self) -> list[str]:
        return sorted(name for name, tenant in self.of(TenantRecord).items() if not tenant.spec.pictures)

    def model_of(self, stream: StreamRecord) -> ModelRecord | None:
        return self.of(ModelRecord).get(stream.spec.model)

    def profiles(self) -> defaultdict[str, dict[str, ProfileRecord]]:
        """By the model's identity, and then by the device's name."""
        found: defaultdict[str, dict[str, ProfileRecord]] = defaultdict(dict)
        for profile in self.of(ProfileRecord).values():
            found[profile.identity][profile.device] = profile
        return found

    def is_edited_since_assigned(self, stream: str) -> bool:
        """The stream or one of its models has been written since its assignment was."""
        return self.revision(Assignment, stream) != self.epoch(stream)

    def epoch(self, stream: str) -> int:
        """The latest write that bears on the stream. Revisions only rise, so epochs do too."""
        record = self.of(StreamRecord).get(stream)
        return max(
            self.revision(StreamRecord, stream) or 0,
            self.revision(Assignment, stream) or 0,
            *(self.revision(ModelRecord, model) or 0 for model in (record.spec.models if record else ())),
            (self.revision(SiteRecord, "site") or 0) if record and _goes_by_site_time(record) else 0,
        )

    @property
    def timezone(self) -> str | None:
        """The site's, if a site file has given one."""
        site = self.of(SiteRecord).get("site")
        return site.timezone if site else None

    def models_of(self, stream: StreamRecord) -> dict[str, ModelRecord]:
        """By name, without any that is gone."""
        return {name: model for name in stream.spec.models if (model := self.of(ModelRecord).get(name))}

    def stream_assignment(self, stream: str, role: str = "worker") -> StreamAssignment | None:
        record = self.of(StreamRecord).get(stream)
        if record is None or len(models := self.models_of(record)) < len(set(record.spec.models)):
            return None
        move = self.assignment(stream).move
        return StreamAssignment(
            stream=stream,
            epoch=self.epoch(stream),
            # Only who reads the source gets its secrets.
            spec=record.spec if role == "ingest" else without_camera_secrets(record.spec),
            sealed=record.sealed if role == "ingest" else None,
            models=models,
            timezone=record.timezone or self.timezone or "UTC",
            moving_to=move.target if move else None,
        )


def _goes_by_site_time(stream: StreamRecord) -> bool:
    return stream.timezone is None and bool(stream.spec.zones and stream.spec.scheduled_zones)
