"""What a decoder is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from dualplane.schemas.results import Classification, Detection, Tensor
from dualplane.vision.preprocessing import Floats, Placement, Preprocessing, Size

Outputs = Sequence[Floats]
"""One image's row of each of the model's outputs."""

SCORE_DIGITS = 4


@dataclass(frozen=True)
class Prediction:
    width: int
    height: int
    detections: list[Detection] = field(default_factory=list)
    classes: list[Classification] = field(default_factory=list)
    embedding: list[float] | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Reporting:
    """Which findings are reported, and under which names."""

    labels: tuple[str, ...]
    threshold: float
    top_k: int

    @property
    def raw_threshold(self) -> float:
        """Lets through every score that may round to `threshold`, which applies to the score as reported."""
        return self.threshold - 10.0**-SCORE_DIGITS


class Decoder(Protocol):
    """Reads one family of models, and keeps no state. `blank` is the answer to a plain grey image."""

    name: str
    expects: str
    """The outputs that it reads, for error messages."""
    preprocessing: Preprocessing

    def count_classes(self, blank: Outputs, size: Size) -> int | None:
        """None if it cannot read these outputs."""

    def is_certain(self, blank: Outputs) -> bool:
        """Whether outputs that it can read could not be those of another family."""

    def decode(self, outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction: ...


def softmax(logits: Floats) -> Floats:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    shares: Floats = powers / powers.sum(axis=-1, keepdims=True)
    return shares
