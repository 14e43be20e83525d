"""What a field takes, read from its annotation."""

from collections import abc
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from dualplane.schemas.errors import InvalidInput, KeyPath, suggest
from dualplane.schemas.site.error_messages import echo, is_secret, subject


def find_unknown_key(model: type[BaseModel], data: object) -> InvalidInput | None:
    """The first key that no field takes. The models ignore those, which suits the wire but not people."""
    return next(_unknown_keys(model, data, ()), None)


def takes_text(options: list[Any]) -> bool:
    return not all(_is_collection(option) or option is NoneType for option in options)


def choose(text: str, options: list[Any], path: KeyPath) -> object:
    literals = [option for option in options if get_origin(option) is Literal]
    choices = {str(choice).lower(): choice for literal in literals for choice in get_args(literal)}
    if (spelling := text.lower().removesuffix(".0")) in choices:
        return choices[spelling]
    if all(option in literals or option is NoneType for option in options):
        text = echo(text)
        raise InvalidInput(f"{subject(path)} cannot be {text!r}; {suggest(text, choices)}", path)
    return text


def _unknown_keys(annotation: Any, data: object, path: KeyPath) -> abc.Iterator[InvalidInput]:
    options = options_of(annotation)
    if annotation is Any:
        return
    if isinstance(data, list | tuple) and (item_type := item_type_of(options)):
        for index, item in enumerate(data):
            yield from _unknown_keys(item_type, item, (*path, str(index)))
    elif isinstance(data, abc.Mapping) and (shape := map_shape(options, data)):
        previous = ""
        for key, value in ((str(key), value) for key, value in data.items()):
            if (value_type := value_type_of(shape, key)) is not None:
                yield from _unknown_keys(value_type, value, (*path, key))
            elif is_secret(path):
                yield InvalidInput("a secret is text, or has the one key env", path)
            else:
                # In `{password: a,b}`, the end of the password is a key.
                is_tail = is_secret((previous,)) or (previous in ("url", "source") and "://" in str(data[previous]))
                shown = f"after the {previous}" if is_tail else repr(echo(key))
                fix = suggest(echo(key), fields_of(shape))
                yield InvalidInput(f"unknown key {shown}; {fix}", (*path, key))
            previous = key if value_type is not None else ""


def options_of(annotation: Any) -> list[Any]:
    """The types that an annotation allows, out of its unions and wrappers."""
    if get_origin(annotation) is Annotated:
        return options_of(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [option for member in get_args(annotation) for option in options_of(member)]
    return [annotation]


def is_model(option: Any) -> bool:
    return isinstance(option, type) and issubclass(option, BaseModel)


def _is_collection(option: Any) -> bool:
    return option is not Any and bool(map_shape([option], ()) or item_type_of([option]))


def fields_of(model: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def map_shape(options: list[Any], keys: abc.Collection[str]) -> Any:
    """The dict type among the options, or else the model that knows most of these keys, or else None."""
    if maps := [option for option in options if get_origin(option) in (dict, abc.Mapping) or option is Any]:
        return dict[str, Any] if maps[0] is Any else maps[0]
    return max(filter(is_model, options), key=lambda model: len(fields_of(model).keys() & keys), default=None)


def value_type_of(shape: Any, key: str) -> Any:
    return fields_of(shape).get(key) if is_model(shape) else get_args(shape)[1]


def item_type_of(options: list[Any]) -> Any:
    for option in options:
        if get_origin(option) in (list, tuple, set, frozenset, abc.Sequence):
            items = {item for item in get_args(option) if item is not ...}
            return items.pop() if len(items) == 1 else Any
    return Any if Any in options else None
