"""Reads the file in which Hugging Face's transformers says how a model's images are prepared."""

from pydantic import PositiveFloat, ValidationError

from dualplane.schemas.codec import Value

CONFIG_NAME = "preprocessor_config.json"


class _ProcessorConfig(Value):
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool | None = None
    image_mean: tuple[float, float, float] | None = None
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    do_flip_channel_order: bool | None = None
    do_center_crop: bool | None = None
    rescale_offset: bool = False
    include_top: bool = False
    """With either of these two, EfficientNet's processor takes further steps."""


def options_in_config(text: bytes) -> dict[str, object]:
    """Empty unless it settles scale and colour."""
    try:
        config = _ProcessorConfig.model_validate_json(text)
    except ValidationError:
        return {}
    if config.rescale_offset or config.include_top:
        return {}
    if config.image_mean and config.image_std and config.do_normalize is not False:
        mean, std = config.image_mean, config.image_std
    elif not config.do_normalize and config.model_fields_set & {"do_rescale", "do_normalize"}:
        mean, std = (0, 0, 0), (1, 1, 1)
    else:
        return {}
    unit = 1 / config.rescale_factor if config.do_rescale else 1
    return {
        "scale": "0-255",
        "mean": tuple(round(each * unit, 3) for each in mean),
        "std": tuple(round(each * unit, 3) for each in std),
        "colour": "bgr" if config.do_flip_channel_order else "rgb",
    } | ({"fit": "crop"} if config.do_center_crop else {})
