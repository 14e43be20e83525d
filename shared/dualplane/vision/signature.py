"""What a model's graph says that it must be fed."""

from collections.abc import Sequence
from dataclasses import dataclass

from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Size

MASK_INPUT = "pixel_mask"


@dataclass(frozen=True)
class Tensor:
    name: str
    type: str
    shape: tuple[int | None, ...]
    """None stands for a dimension that is left open."""

    def __str__(self) -> str:
        return f"{self.name} {self.type}[{','.join('?' if n is None else str(n) for n in self.shape)}]"


@dataclass(frozen=True)
class Signature:
    image: Tensor
    mask: Tensor | None
    """Exports of DETR take a mask of the padding beside the image."""
    fixed_batch: int | None
    fixed_size: Size | None


def read_signature(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Signature:
    mask = next((each for each in inputs if each.name == MASK_INPUT and len(each.shape) == 3), None)
    images = [each for each in inputs if each is not mask]
    if len(images) != 1 or not _is_image(images[0]):
        raise ModelError(
            f"the model takes {', '.join(map(str, inputs)) or 'no input'}; "
            "use an image model, exported with one input of float[N,3,H,W]"
        )
    batch, _, height, width = images[0].shape
    if (height is None) != (width is None):
        raise ModelError(f"the model takes {images[0]}; export it with both sides fixed or both open")
    if batch is None and any(output.shape[:1] == (1,) for output in outputs):
        batch = 1  # Only the input was marked as dynamic.
    return Signature(images[0], mask, batch, (width, height) if width and height else None)


def _is_image(tensor: Tensor) -> bool:
    shape = tensor.shape
    return tensor.type == "float" and len(shape) == 4 and shape[1] in (3, None) and shape[3] != 3
