"""What a field of the site file takes, read from its annotation."""

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel


class FieldType:
    """The types that some annotations allow, sorted by how a file writes them: as keys, a list or one value."""

    def __init__(self, *annotations: Any) -> None:
        types = [each for annotation in annotations for each in _without_unions(annotation)]
        models = [each for each in types if isinstance(each, type) and issubclass(each, BaseModel)]
        lists = [each for each in types if get_origin(each) in (list, tuple)]
        maps = [each for each in types if get_origin(each) is dict]
        self.fields = {name: field.annotation for model in models for name, field in model.model_fields.items()}
        self.required = [name for model in models for name, field in model.model_fields.items() if field.is_required()]
        self.key_type = get_args(maps[0])[0] if maps else None
        self.takes_keys, self.takes_list, self.takes_none = bool(models or maps), bool(lists), NoneType in types
        self.scalars = [each for each in types if each not in (*models, *lists, *maps, NoneType)]
        self._items = [get_args(each)[0] for each in lists] + [get_args(each)[1] for each in maps]

    def under(self, key: str) -> "FieldType | None":
        """That of one of its keys or items, or None if it has no such key."""
        annotations = [self.fields[key]] if key in self.fields else self._items
        return FieldType(*annotations) if annotations else None

    @property
    def choices(self) -> dict[str, object]:
        """Its fixed values, by their spelling in lower case."""
        literals = (each for each in self.scalars if get_origin(each) is Literal)
        return {str(choice).lower(): choice for literal in literals for choice in get_args(literal)}

    def read(self, text: str) -> object:
        """The fixed value that the text spells, or else the text, which pydantic converts."""
        return self.choices.get(text.lower().removesuffix(".0"), text)


def _without_unions(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _without_unions(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [each for member in get_args(annotation) for each in _without_unions(member)]
    return [annotation]
