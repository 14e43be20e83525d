"""Finds the zones, lines and labels that an output asks for, and none of its streams has."""

from collections.abc import Iterable, Iterator, Mapping

from dualplane.schemas.errors import suggest
from dualplane.schemas.names import matches
from dualplane.schemas.records.cluster import ModelRecord, OutputRecord, StreamRecord


def unmatched_filters(
    output: OutputRecord, streams: Iterable[StreamRecord], models: Mapping[str, ModelRecord]
) -> Iterator[str]:
    """A cause and a fix for each. Nothing while the output has no stream, since a program may yet push one."""
    wanted = {"zone": output.spec.zones, "line": output.spec.lines, "label": output.spec.labels}
    specs = [each.spec for each in streams if matches(output.pattern, each.name)] if any(wanted.values()) else []
    if not specs:
        return
    known = {
        "zone": {name for spec in specs for name in spec.zones},
        "line": {name for spec in specs for name in spec.lines},
        "label": set[str](),
    }
    for spec in specs:
        finds = models[spec.model].finds if spec.model in models else None
        for region in (*spec.zones.values(), *spec.lines.values()):
            known["label"].update(region.labels or (wanted["label"] if finds is None else finds))
    for kind, names in wanted.items():
        for name in names:
            if name not in known[kind]:
                lack = "has a zone or line that counts the label" if kind == "label" else f"has the {kind}"
                fix = suggest(name, known[kind]) if known[kind] else "add one, or change the output"
                yield f"none of its streams {lack} {name!r}, so it sends nothing for that; {fix}"
