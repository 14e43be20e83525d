"""What was changed in the dashboard on a stream of the site file, and what of it outlasts the next `apply`. Pure.

An edit stays until the file changes the same key. So an `apply` that is about something else undoes nothing, and
what someone writes in the file always takes effect.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, get_args

from dualplane.schemas.errors import InvalidInput, KeyPath, Refused
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.site.error_messages import validate
from dualplane.schemas.site.spec import StreamSpec

RegionKind = Literal["zones", "lines", "masks"]
REGION_KINDS: tuple[RegionKind, ...] = get_args(RegionKind)

_SOURCE_KEYS = ("source", "username", "password")
"""They count as the one key `source`, so that a login never meets an address that it was not given for."""


class MergedStream(NamedTuple):
    """A stream of the site file with the edits that stay, and what to tell whoever applies the file."""

    record: StreamRecord
    notes: list[str]


def declared_spec(record: StreamRecord) -> StreamSpec:
    """As the site file has it. For a stream that is in none, its settings without any zone, line or mask."""
    spec = record.spec
    if not record.from_site:
        return spec.model_copy(update={kind: {} for kind in REGION_KINDS})
    undrawn = {name: zone for name, zone in spec.zones.items() if name not in record.drawn_zones}
    return record.declared or spec.model_copy(update={"zones": undrawn})


def edited_keys(record: StreamRecord) -> list[KeyPath]:
    """Such as `("fps",)`, `("zones", "door", "points")`, or `("zones", "step")` for a zone that was drawn."""
    return list(_differences(declared_spec(record), record.spec))


def with_spec(record: StreamRecord, spec: StreamSpec) -> StreamRecord:
    declared = declared_spec(record)
    kept = declared if record.from_site and declared != spec else None
    return record.model_copy(update={"spec": spec, "declared": kept, "drawn_zones": ()})


def with_keys_of(spec: StreamSpec, other: StreamSpec, keys: Iterable[KeyPath]) -> StreamSpec:
    """`spec`, with what `other` has or lacks under these keys."""
    fields, given = spec.model_dump(), other.model_dump()
    for *parents, last in keys:
        target, source = fields, given
        for parent in parents:
            target, source = target[parent], source[parent]
        for key in _SOURCE_KEYS if [*parents, last] == ["source"] else (last,):
            if key in source:
                target[key] = source[key]
            else:
                del target[key]
    return validate(StreamSpec, fields)


def merge_edits(old: StreamRecord, new: StreamRecord, check: Callable[[StreamSpec], None]) -> MergedStream:
    """`new` comes from the site file. `check` raises `InvalidInput` for settings that cannot run."""
    if old.from_site and old.declared is None and not old.drawn_zones:
        return MergedStream(new, [])
    declared = declared_spec(old)
    changed_in_file = [*_differences(declared, new.spec)]
    if old.sealed is not None:  # We cannot read its address and login, and hold only their stand-ins.
        changed_in_file.append(("source",))
    edits = edited_keys(old)
    kept = [key for key in edits if not _touches(key, changed_in_file)]
    spec = _with_checked_edits(old, new.spec, kept, check)
    still_differing = [*_differences(old.spec, spec)]
    lost = [key for key in edits if key not in kept and _touches(key, still_differing)]
    overriding = [key for key in kept if not _is_drawn(key)]
    notes = [
        f"stream {new.name}: {words}: {', '.join(dict.fromkeys(map(describe_key, keys)))}"
        for words, keys in (
            ("differs from the file, as edited in the dashboard", overriding),
            ("the file replaces what was edited in the dashboard", lost),
        )
        if keys
    ]
    is_unchanged = old.from_site and not changed_in_file  # It may be stored in the form with `drawn_zones`.
    return MergedStream(old if is_unchanged else with_spec(new, spec), notes)


def describe_key(key: KeyPath) -> str:
    return f"{key[0].removesuffix('s')} {key[1]}" if key[0] in REGION_KINDS else key[0]


def _with_checked_edits(
    old: StreamRecord, declared: StreamSpec, edits: list[KeyPath], check: Callable[[StreamSpec], None]
) -> StreamSpec:
    def mistake_with(keys: list[KeyPath]) -> InvalidInput | None:
        try:
            check(with_keys_of(declared, old.spec, keys))
        except InvalidInput as error:
            return error
        return None

    if mistake_with(edits) is None:
        return with_keys_of(declared, old.spec, edits)
    key, error = next((key, error) for n, key in enumerate(edits, 1) if (error := mistake_with(edits[:n])))
    how, fix = ("drawn", "remove") if _is_drawn(key) else ("edited", "revert")
    cause = str(error).partition(";")[0]
    raise Refused(
        f"the {describe_key(key)}, {how} in the dashboard, no longer fits: {cause}; {fix} it there first",
        ("streams", old.name),
    )


def _is_drawn(key: KeyPath) -> bool:
    return key[0] in REGION_KINDS and len(key) == 2


def _touches(key: KeyPath, others: list[KeyPath]) -> bool:
    return any(key[: len(other)] == other[: len(key)] for other in others)


def _differences(before: StreamSpec, after: StreamSpec) -> Iterator[KeyPath]:
    old, new = before.model_dump(), after.model_dump()
    keys = _differing(old, new)
    if set(keys) & set(_SOURCE_KEYS):
        yield ("source",)
    for key in keys:
        if key == "thresholds":
            yield from ((key, label) for label in _differing(old[key], new[key]))
        elif key in REGION_KINDS:
            for name in _differing(old[key], new[key]):
                if name in old[key] and name in new[key]:
                    yield from ((key, name, part) for part in _differing(old[key][name], new[key][name]))
                else:
                    yield key, name
        elif key not in _SOURCE_KEYS:
            yield (key,)


def _differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [key for key in new | old if old.get(key) != new.get(key)]
