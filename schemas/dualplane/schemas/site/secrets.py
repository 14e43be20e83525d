"""A password in a site file: written out, or named as a variable."""

from collections.abc import Iterator, Mapping
from typing import Annotated, TypeVar

from pydantic import Field

from dualplane.schemas.codec import Value
from dualplane.schemas.errors import InvalidInput, KeyPath
from dualplane.schemas.site.error_messages import validate

V = TypeVar("V", bound=Value)


class FromEnv(Value):
    """A secret that is read from an environment variable."""

    env: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=200)]
    """A variable that `dualplane apply` reads."""


Secret = str | FromEnv
"""The cluster is only ever given the text."""


def unresolved(spec: Value) -> Iterator[tuple[str, FromEnv]]:
    return ((key, value) for key, value in spec if isinstance(value, FromEnv))


def resolve_secrets(spec: V, environment: Mapping[str, str], path: KeyPath) -> V:
    """The same spec with each variable's text, checked as if it had been written out."""
    texts = {}
    for key, variable in unresolved(spec):
        texts[key] = text = environment.get(variable.env, "")
        if not text:
            state = "empty" if variable.env in environment else "not set"
            raise InvalidInput(f"the variable {variable.env} is {state}; export it for this command", (*path, key))
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise InvalidInput(f"the variable {variable.env} is not UTF-8; set it again", (*path, key))
    if not texts:
        return spec
    try:
        return validate(type(spec), {key: value for key, value in spec if key in spec.model_fields_set} | texts)
    except InvalidInput as error:
        raise InvalidInput(str(error), path + error.path) from None
