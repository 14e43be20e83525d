"""Settles how frames are prepared: the options first, then the file's metadata, then the decoder's defaults."""

from collections.abc import Mapping

from pydantic import ValidationError

from dualplane.inference.files.metadata import bad_metadata
from dualplane.inference.files.signature import Signature
from dualplane.schemas.site.models import ModelOptions
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Preprocessing, as_size

_Channels = tuple[float, ...]

_IMAGENET = Preprocessing()
_SCALES: Mapping[str, tuple[_Channels, _Channels]] = {
    "0-255": ((0, 0, 0), (1, 1, 1)),
    "0-1": ((0, 0, 0), (255, 255, 255)),
    "-1..1": ((127.5, 127.5, 127.5), (127.5, 127.5, 127.5)),
    "imagenet": (_IMAGENET.mean, _IMAGENET.std),
}
"""Mean and standard deviation, in RGB order."""


def choose_recipe(
    default: Preprocessing, from_file: Mapping[str, object], options: ModelOptions, signature: Signature
) -> Preprocessing:
    _check_size(options, signature)
    try:
        recipe = _overlay(default, from_file)
    except ValidationError as error:
        raise bad_metadata(error) from None
    changes = options.model_dump(include={"size", "fit", "colour"}, exclude_none=True)
    if asked := _normalisation(options, options.colour or recipe.colour):
        changes["mean"], changes["std"] = asked
    if signature.image.type == "uint8":
        if asked not in (None, _SCALES["0-255"]):
            raise ModelError("the model takes uint8, so it scales the pixels itself; leave out scale, mean and std")
        changes["mean"], changes["std"] = _SCALES["0-255"]
    return _overlay(recipe, changes)


def scale_name(recipe: Preprocessing) -> str | None:
    return next((name for name in _SCALES if _scale(name, recipe.colour) == (recipe.mean, recipe.std)), None)


def _overlay(recipe: Preprocessing, changes: Mapping[str, object]) -> Preprocessing:
    fields = recipe.model_dump()
    if changes.get("colour", recipe.colour) != recipe.colour:
        # Red keeps its own mean when it moves to the other end.
        fields |= {"mean": recipe.mean[::-1], "std": recipe.std[::-1]}
    return Preprocessing.model_validate(fields | dict(changes))


def _normalisation(options: ModelOptions, colour: str) -> tuple[_Channels, _Channels] | None:
    if options.mean is None and options.std is None:
        return _scale(options.scale, colour) if options.scale else None
    unit = 255 if options.scale == "0-1" else 1
    mean, std = options.mean or (0, 0, 0), options.std or (1, 1, 1)
    return tuple(value * unit for value in mean), tuple(value * unit for value in std)


def _scale(name: str, colour: str) -> tuple[_Channels, _Channels]:
    mean, std = _SCALES[name]
    return (mean, std) if colour == "rgb" else (mean[::-1], std[::-1])


def _check_size(options: ModelOptions, signature: Signature) -> None:
    if options.size and signature.fixed_size and signature.fixed_size != as_size(options.size):
        fixed, asked = ("{}x{}".format(*size) for size in (signature.fixed_size, as_size(options.size)))
        raise ModelError(f"the model's input is fixed at {fixed}, not {asked}; leave size out")
