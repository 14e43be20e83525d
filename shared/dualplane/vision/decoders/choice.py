"""Which decoder reads a model."""

from collections.abc import Mapping

from dualplane.schemas.errors import suggest
from dualplane.vision.decoders.base import Decoder, Outputs
from dualplane.vision.decoders.classify import Classify
from dualplane.vision.decoders.detr import Detr
from dualplane.vision.decoders.yolox import Yolox
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Size

_BUILT_IN: tuple[Decoder, ...] = (Classify(), Detr(), Yolox())
DECODERS: Mapping[str, Decoder] = {decoder.name: decoder for decoder in _BUILT_IN}


def decoder_named(name: str) -> Decoder:
    if name.lower() not in DECODERS:
        raise ModelError(f"there is no decoder {name!r}; {suggest(name, DECODERS)}")
    return DECODERS[name.lower()]


def detect_decoder(blank: Outputs, size: Size) -> Decoder:
    certain = [decoder for decoder in _able_to_read(blank, size) if decoder.is_certain(blank)]
    if len(certain) != 1:
        raise ModelError(
            f"cannot tell how to read the model's outputs, {_shapes(blank)}; "
            f"set the decoder to one of {', '.join(DECODERS)}"
        )
    return certain[0]


def count_classes(decoder: Decoder, blank: Outputs, size: Size) -> int:
    classes = decoder.count_classes(blank, size)
    if classes is None:
        others = _able_to_read(blank, size)
        fix = f"try the decoder {others[0].name}" if others else "export it in that form"
        raise ModelError(
            f"the decoder {decoder.name} reads {decoder.expects}, but the model gives {_shapes(blank)}; {fix}"
        )
    return classes


def _able_to_read(blank: Outputs, size: Size) -> list[Decoder]:
    return [decoder for decoder in DECODERS.values() if decoder.count_classes(blank, size) is not None]


def _shapes(outputs: Outputs) -> str:
    return " and ".join(f"[{','.join(map(str, ('N', *output.shape)))}]" for output in outputs)
