"""Refuses a stream that asks of its models what they can never give. Pure."""

from collections.abc import Iterator, Mapping

from dualplane.schemas.errors import InvalidInput, KeyPath, suggest
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.site.spec import StreamSpec


def check_stream(name: str, spec: StreamSpec, models: Mapping[str, ModelRecord]) -> None:
    for key, stage in spec.model_stages.items():
        if (decoder := models[stage.model].decoder) not in (None, stage.decoder):
            message = f"{key} needs a model with the decoder {stage.decoder}, but {stage.model} has {decoder}"
            raise InvalidInput(f"{message}; use another", ("streams", name, key, "model"))
    model = models[spec.model]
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
                raise InvalidInput(message, ("streams", name, *path, "labels"))


def _uses_of_detections(spec: StreamSpec) -> Iterator[tuple[KeyPath, tuple[str, ...]]]:
    yield from ((("zones", name), zone.labels) for name, zone in spec.zones.items())
    yield from ((("lines", name), line.labels) for name, line in spec.lines.items())
    yield from (((key,), stage.labels) for key, stage in spec.model_stages.items())
