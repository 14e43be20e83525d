"""What applying a site file would change. Pure: a mistake is raised before anything is written."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from dualplane.gateway.auth.ownership import check_named_owners, with_owner
from dualplane.gateway.fixes import delete_command
from dualplane.gateway.state.site_timezone import check_timezone
from dualplane.gateway.state.stream_edits import merge_edits
from dualplane.inference.sources import CATALOG
from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.streams.masks import check_masks
from dualplane.policy.streams.output_filters import unmatched_filters
from dualplane.policy.streams.tiles import expected_tiles
from dualplane.policy.tenancy.entitlements import overbooking_now, tenant_specs
from dualplane.policy.tenancy.limits import check_limits
from dualplane.schemas.api.bodies import Change
from dualplane.schemas.errors import InvalidInput, KeyPath, NotFound, Refused, suggest
from dualplane.schemas.names import DEFAULT_TENANT, is_internal, job_of, name_of, stream_pattern, tenant_of
from dualplane.schemas.records.base import DesiredRecord
from dualplane.schemas.records.cluster import (
    ModelRecord,
    OutputRecord,
    RetiredOutput,
    SiteRecord,
    StreamRecord,
    SubscriptionRecord,
    TenantRecord,
)
from dualplane.schemas.records.jobs import ImageRecord, JobRecord, PastJob
from dualplane.schemas.site.cameras import is_camera
from dualplane.schemas.site.outputs import Selection
from dualplane.schemas.site.secrets import unresolved
from dualplane.schemas.site.spec import Site, StreamSpec, TenantSpec, labels_of

# Each may refer to those before it.
_KINDS: tuple[type[DesiredRecord], ...] = (
    SiteRecord,
    TenantRecord,
    ImageRecord,
    ModelRecord,
    SubscriptionRecord,
    OutputRecord,
    StreamRecord,
)
_BY_LABEL = ("thresholds", "min_area", "max_area")
Models = Mapping[str, ModelRecord]


@dataclass(frozen=True)
class Step:
    """The change of one record: an addition has no `old`, and a removal no `new`."""

    old: DesiredRecord | None
    new: DesiredRecord | None

    @property
    def change(self) -> Change:
        record = self.new or self.old
        assert record is not None
        kind, name = kind_and_name(record)
        return Change(action="add" if self.old is None else "change" if self.new else "remove", kind=kind, name=name)


@dataclass(frozen=True)
class SitePlan:
    """What applying a site file would do, and what it would leave in place without `prune`."""

    steps: list[Step]
    """In an order that never leaves a record referring to one that is not there."""
    not_pruned: list[DesiredRecord]
    notes: list[str]
    """What becomes of the edits that were made in the dashboard."""


def kind_and_name(record: DesiredRecord) -> tuple[str, str]:
    """As the user knows it."""
    return ("timezone", record.timezone) if isinstance(record, SiteRecord) else (record.kind, record.name)


def check_schedules(steps: Sequence[Step], records: Records) -> None:
    put, removed = [step.new for step in steps if step.new], [step.old for step in steps if step.old and not step.new]
    check_timezone(records, put, removed)


def tenants(records: Records) -> list[str]:
    return sorted({DEFAULT_TENANT, *records.of(TenantRecord)})


def check_tenant(name: str, known: list[str], path: KeyPath = ()) -> None:
    if name not in known:
        fix = f"add it under tenants in the site file, or {suggest(name, known)}"
        raise NotFound(f"there is no tenant {name!r}; {fix}", path)


def unknown_model(name: str, known: list[str], path: KeyPath = ()) -> NotFound:
    return NotFound(
        f"there is no model {name!r}; add it under models in the site file, or {suggest(name, known)}", path
    )


def check_references(site: Site, records: Records) -> None:
    """Quick, so that a typing mistake is reported before any model is downloaded."""
    _check_resolved(site)
    check_timezone(records, list(_wanted(site, {})))
    known_tenants = [*site.tenants, *tenants(records)]
    for section, names in (("streams", site.streams), ("subscriptions", site.subscriptions), ("outputs", site.outputs)):
        for name in names:
            check_tenant(tenant_of(name), known_tenants, (section, name))
    known_models = list({*site.models, *records.of(ModelRecord), *CATALOG})
    for name, spec in site.streams.items():
        if spec.model not in known_models:
            raise unknown_model(spec.model, known_models, ("streams", name, "model"))
        for key, stage in spec.model_stages.items():
            if stage.model not in known_models:
                raise unknown_model(stage.model, known_models, ("streams", name, key, "model"))
        if spec.source is not None and not spec.source.startswith("/") and not is_camera(spec.source):
            raise InvalidInput(
                "a source must be a camera, or the absolute path of a video file or a folder of images",
                ("streams", name, "source"),
            )


def check_stream(name: str, spec: StreamSpec, models: Models) -> None:
    _check_later_models(name, spec, models)
    if spec.tiles and spec.source and spec.max_side and not expected_tiles(spec, models[spec.model].input, None):
        message = f"frames that are shrunk to {spec.max_side} pixels fit into one tile; raise max_side, or remove it"
        raise InvalidInput(message, ("streams", name, "tiles"))
    model = models[spec.model]
    check_masks(spec, model.finds, ("streams", name))
    if model.finds is None:
        return
    for path, labels in _uses_of_detections(spec):
        if not model.finds:
            raise InvalidInput(f"model {model.name} finds no objects; use a detector", ("streams", name, *path))
        for label in labels:
            if label not in model.finds:
                is_unnamed = all(each.isdigit() for each in model.finds) and not label.isdigit()
                fix = "give the model `labels`, such as coco" if is_unnamed else suggest(label, model.finds)
                message = f"model {model.name} has no label {label!r}; {fix}"
                raise InvalidInput(message, ("streams", name, *path, label if path[0] in _BY_LABEL else "labels"))


def _check_later_models(name: str, spec: StreamSpec, models: Models) -> None:
    for key, stage in spec.model_stages.items():
        if (decoder := models[stage.model].decoder) not in (None, *stage.decoders):
            message = f"{key} needs a model with the decoder {stage.decoders[0]}, but {stage.model} has {decoder}"
            fix = "use another"
            if decoder in ("classify", "raw"):
                fix = "give the model `decoder: embedding` if its output is one, or else " + fix
            raise InvalidInput(f"{message}; {fix}", ("streams", name, key, "model"))
    if spec.classify and spec.embed and models[spec.classify.model].decoder == "embedding":
        message = f"{spec.classify.model} gives embeddings, as the model under embed does, and a detection holds one"
        raise InvalidInput(f"{message}; remove one, or use a classifier", ("streams", name, "classify", "model"))


def _uses_of_detections(spec: StreamSpec) -> Iterator[tuple[KeyPath, tuple[str, ...]]]:
    yield from ((("zones", name), zone.labels) for name, zone in spec.zones.items())
    yield from ((("lines", name), line.labels) for name, line in spec.lines.items())
    for name, mask in spec.detection_masks.items():
        if not (spec.motion and mask.hides_motion):  # Which is of use with any model.
            yield ("masks", name), mask.labels
    yield from (((key,), labels_of(setting)) for key in _BY_LABEL if (setting := getattr(spec, key)))
    yield from (((key,), stage.labels) for key, stage in spec.model_stages.items())
    if spec.tiles:
        yield ("tiles",), ()


def check_room(site: Site, records: Records, *, prune: bool) -> None:
    """Quick enough to come before any download, since the tenants' limits do not depend on the models."""
    wanted = {(type(record), record.name): record for record in _wanted(site, {})}
    stored = [record for kind in _KINDS for record in records.of(kind).values()]
    pruned = [record for record in stored if prune and record.from_site and (type(record), record.name) not in wanted]
    check_limits(records, wanted.values(), pruned)


def _check_resolved(site: Site) -> None:
    """The gateway's own files and variables are not the caller's to read."""
    if site.cameras is not None:
        raise InvalidInput("only `dualplane apply` reads a camera list; send its rows under streams", ("cameras",))
    for section, specs in (("streams", site.streams), ("outputs", site.outputs)):
        for name, spec in specs.items():
            for key, _ in unresolved(spec):
                raise InvalidInput(
                    f"only `dualplane apply` reads variables; send the {key} itself", (section, name, key)
                )


def plan_site(site: Site, models: Models, records: Records, *, prune: bool) -> SitePlan:
    """`models` has a record for each of the site's models, and for each catalog name that it uses."""
    all_models, notes = {**records.of(ModelRecord), **models}, []
    for name, spec in site.streams.items():
        check_stream(name, spec, all_models)
    check_room(site, records, prune=prune)
    wanted = {(type(record), record.name): record for record in _with_parts(_wanted(site, models), records)}
    for key, record in wanted.items():
        if isinstance(record, OutputRecord):
            wanted[key] = _with_queues(record, records)
        elif isinstance(record, SubscriptionRecord):
            wanted[key] = with_owner(record, records.of(SubscriptionRecord).get(record.name))
        elif isinstance(record, StreamRecord) and (old := records.of(StreamRecord).get(record.name)):
            wanted[key], own_notes = merge_edits(old, record, partial(check_stream, record.name, models=all_models))
            notes += own_notes
    stored = {(kind, name): record for kind in _KINDS for name, record in records.of(kind).items()}
    steps = [Step(stored.get(key), record) for key, record in wanted.items() if stored.get(key) != record]
    left_over = [record for key, record in reversed(stored.items()) if record.from_site and key not in wanted]
    after = stored | wanted
    if prune:
        internal = [stream for stream in records.of(StreamRecord).values() if is_internal(stream.name)]
        removed = {(type(record), record.name) for record in left_over}
        parts = [each for each in _parts(records) if not each.from_site]
        left_over[:0] = [record for record in (*internal, *parts) if removed & set(_references(record))]
        steps += [Step(record, None) for record in left_over]
        for record in left_over:
            del after[type(record), record.name]
        _check_nothing_dangles(list(after.values()), removed)
        _check_jobs_keep_models(records, removed)
    check_named_owners(record for record in after.values() if isinstance(record, SubscriptionRecord))
    for step in steps:
        _check_pattern_kept(step)
    return SitePlan(steps, not_pruned=[] if prune else left_over, notes=notes)


def output_warnings(site: Site, steps: list[Step], records: Records) -> Iterator[str]:
    """No reason to refuse the file, since a zone may yet be drawn in the dashboard."""
    after = {(kind, name): record for kind in _KINDS for name, record in records.of(kind).items()}
    for step in steps:
        if step.new:
            after[type(step.new), step.new.name] = step.new
        elif step.old:
            after.pop((type(step.old), step.old.name), None)
    streams = [each for each in after.values() if isinstance(each, StreamRecord)]
    models = {each.name: each for each in after.values() if isinstance(each, ModelRecord)}
    for each in after.values():
        if isinstance(each, OutputRecord) and each.name in site.outputs:
            yield from (f"warning: output {each.name}: {line}" for line in unmatched_filters(each, streams, models))


def check_guarantees(steps: list[Step], records: Records, membership: Membership) -> None:
    """Refuses only a guarantee that grows, so that a pool that has shrunk does not block other changes."""
    before = tenant_specs(records)
    touched = {step.old.name for step in steps if isinstance(step.old, TenantRecord)}
    after = {name: spec for name, spec in before.items() if name not in touched}
    after |= {step.new.name: step.new.spec for step in steps if isinstance(step.new, TenantRecord)}
    grown = [name for name, spec in after.items() if spec.promises_more_than(before.get(name, TenantSpec()))]
    if grown and (reason := overbooking_now(after, records, membership)):
        raise Refused(
            f"with the tenants that the cluster has already, {reason}; lower some, prune, or add devices first",
            ("tenants", grown[-1], "guaranteed"),
        )


def _wanted(site: Site, models: Models) -> Iterator[DesiredRecord]:
    if site.timezone:
        yield SiteRecord(timezone=site.timezone, from_site=True)
    yield from (TenantRecord(name=name, spec=spec, from_site=True) for name, spec in site.tenants.items())
    yield from (ImageRecord(name=pattern, from_site=True) for pattern in site.images)
    yield from models.values()
    for name, subscription in site.subscriptions.items():
        pattern = _own_pattern("subscriptions", name, subscription.streams)
        yield SubscriptionRecord(name=name, pattern=pattern, from_site=True, owner_name=subscription.owner)
    for name, output in site.outputs.items():
        yield OutputRecord(
            name=name, pattern=_own_pattern("outputs", name, output.streams), spec=output, from_site=True
        )
    yield from (StreamRecord(name=name, spec=spec, from_site=True) for name, spec in site.streams.items())


def _parts(records: Records) -> list[SubscriptionRecord]:
    """A subscription to every tenant is stored as one part in each tenant."""
    return [each for each in records.of(SubscriptionRecord).values() if each.every_tenant]


def _with_parts(wanted: Iterable[DesiredRecord], records: Records) -> Iterator[DesiredRecord]:
    """A new tenant gets its part of each subscription to all tenants, ahead of its streams."""
    parts, known = {each.name: each.pattern for each in _parts(records)}, tenants(records)
    new_parts: dict[str, str] = {}
    for record in wanted:
        if isinstance(record, SubscriptionRecord) and new_parts.get(record.name, record.pattern) != record.pattern:
            streams = name_of(new_parts[record.name])
            raise Refused(
                f"subscription {name_of(record.name)} follows */{streams} in every tenant, so {record.name} "
                f"cannot follow {record.pattern}; give it another name, or write `streams: '{streams}'`",
                ("subscriptions", record.name, "streams"),
            )
        is_part = isinstance(record, SubscriptionRecord) and (record.name in parts or record.name in new_parts)
        yield record.model_copy(update={"every_tenant": True}) if is_part else record
        if isinstance(record, TenantRecord) and record.name not in known:
            for name, pattern in parts.items():
                own_name, own_pattern = (f"{record.name}/{name_of(each)}" for each in (name, pattern))
                new_parts[own_name] = own_pattern
                yield SubscriptionRecord(name=own_name, pattern=own_pattern, every_tenant=True)


def _own_pattern(section: str, name: str, streams: str) -> str:
    tenant, path = tenant_of(name), (section, name, "streams")
    try:
        pattern = stream_pattern(streams if "/" in streams else f"{tenant}/{streams}")
    except ValueError as error:
        raise InvalidInput(str(error), path) from None
    if tenant_of(pattern) != tenant:
        raise InvalidInput(f"{name} can follow only streams of {tenant}; write {tenant}/*", path)
    return pattern


def _references(record: DesiredRecord) -> Iterator[tuple[type[DesiredRecord], str]]:
    if (
        isinstance(record, StreamRecord | SubscriptionRecord | OutputRecord)
        and tenant_of(record.name) != DEFAULT_TENANT
    ):
        yield TenantRecord, tenant_of(record.name)
    if isinstance(record, StreamRecord):
        yield from ((ModelRecord, model) for model in record.spec.models)


def _check_nothing_dangles(kept: list[DesiredRecord], removed: set[tuple[type[DesiredRecord], str]]) -> None:
    for record in kept:
        for kind, name in removed.intersection(_references(record)):
            if job := job_of(record.name):
                raise Refused(f"{kind.kind} {name} cannot be pruned while its job {job} runs; wait, or cancel the job")
            is_output = isinstance(record, OutputRecord)
            remove = "remove the output too" if is_output else f"run {delete_command(record.kind, record.name)}"
            raise Refused(
                f"{kind.kind} {name} cannot be pruned while {record.kind} {record.name} uses it; "
                f"keep it in the site file, or {remove}"
            )


def _check_jobs_keep_models(records: Records, removed: set[tuple[type[DesiredRecord], str]]) -> None:
    for job in records.of(JobRecord).values():
        if not job.cancelled and job.name not in records.of(PastJob):
            for model in job.models:
                if (ModelRecord, model) in removed:
                    raise Refused(
                        f"model {model} cannot be pruned while job {job.name} uses it; wait, or cancel the job"
                    )


def _check_pattern_kept(step: Step) -> None:
    old, new = step.old, step.new
    if isinstance(old, SubscriptionRecord) and isinstance(new, SubscriptionRecord) and old.pattern != new.pattern:
        raise Refused(
            f"subscription {old.name} has collected {old.pattern}, and cannot change; give it a new name",
            ("subscriptions", old.name, "streams"),
        )


def _with_queues(new: OutputRecord, records: Records) -> OutputRecord:
    """`new` as it is to be stored. It keeps the queue of the stored output, unless it selects something else."""
    if (old := records.of(OutputRecord).get(new.name)) is None:
        return with_new_queue(new, (), records)
    kept = new.model_copy(update={field: getattr(old, field) for field in ("queue_number", "earlier", "queue_lost_at")})
    return kept if kept.selection == old.selection else with_new_queue(kept, old.selections, records)


def with_new_queue(new: OutputRecord, earlier: tuple[Selection, ...], records: Records) -> OutputRecord:
    """With the lowest free number, so that a site file applied to a store that was lost finds its queue again."""
    retired = records.of(RetiredOutput).get(new.name)
    numbered = (new.model_copy(update={"earlier": earlier, "queue_number": number}) for number in itertools.count())
    return next(each for each in numbered if each.selection not in (*earlier, *(retired.selections if retired else ())))
