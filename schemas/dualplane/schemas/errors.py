"""The errors that users see. Each message is one line that names the cause and the fix."""

import difflib
import errno
from collections.abc import Iterable
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from dualplane.schemas.refusals import Finding, advice_for, keys_of, likeliest, shorten

DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT)

KeyPath = tuple[str, ...]
Model = TypeVar("Model", bound=BaseModel)


class DualplaneError(Exception):
    """Base of every error that dualplane raises on purpose."""

    def __init__(self, message: str, path: KeyPath = ()) -> None:
        super().__init__(message)
        self.path = path
        """The keys of the site file that the error is about, if any."""


class InvalidInput(DualplaneError):
    """An argument, a file or a message is wrong. Trying again will not help."""


class LineError(InvalidInput):
    """A mistake on one line of a file. Whoever knows the file's name puts that and `line` before the message."""

    def __init__(self, line: int, message: str, path: KeyPath = ()) -> None:
        super().__init__(message, path)
        self.line = line


class TooLarge(InvalidInput):
    """Input is past a stated limit."""


class Unauthorized(DualplaneError):
    """The token is missing, wrong or revoked."""


class Forbidden(Unauthorized):
    """The token is valid, but not for this."""


class NotFound(DualplaneError):
    """No such tenant, model, stream or subscription."""


class Refused(DualplaneError):
    """The request is well formed, but the cluster's present state forbids it."""


class Unavailable(DualplaneError):
    """A broker or a service did not answer. The request may or may not have taken effect."""


class TooSlow(Unavailable):
    """The request did not arrive in time, and had no effect."""


class TooMany(Unavailable):
    """The caller's tenant has as much under way as it may. The request had no effect."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of an error message: the nearest known word, or else the first few."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"did you mean {nearest[0]!r}?"
    if not choices:
        return "there are none yet"
    return f"choose from {', '.join(choices[:12])}{', ...' if len(choices) > 12 else ''}"


def cause_and_fix(line: str, otherwise: str) -> tuple[str, str]:
    """Of a line that reads "cause; fix", as errors do. `otherwise` is the fix if the line has none."""
    cause, _, fix = line.rpartition("; ")
    return (cause, fix) if cause else (line, otherwise)


def first_mistake(error: ValidationError) -> InvalidInput:
    """One line from pydantic's report. It leaves the input out, which may hold a secret."""
    return mistake_in(error.errors())


def mistake_in(findings: Iterable[Finding], whole: str = "") -> InvalidInput:
    """`whole` names the input, for a mistake that is under none of its keys."""
    finding = likeliest(findings)
    path = () if finding["type"] == "json_invalid" else keys_of(finding["loc"])
    if whole and not path and finding["type"] == "missing":
        return InvalidInput(f"{whole}: missing; send it as JSON")
    subject = shorten(".".join(path)).encode(errors="backslashreplace").decode() or whole
    return InvalidInput(f"{subject}: {advice_for(finding)}" if subject else advice_for(finding), path)


def validated(model: type[Model], /, **fields: object) -> Model:
    """A model from what a user gave. None stands for "not given"."""
    try:
        return model.model_validate({key: value for key, value in fields.items() if value is not None})
    except ValidationError as error:
        raise first_mistake(error) from None


def one_line(error: BaseException | str, limit: int = 240) -> str:
    """A library's message, fit to be quoted inside one of ours."""
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return text if len(text) <= limit else f"{text[: limit // 3]} ... {text[-2 * limit // 3 :]}"
