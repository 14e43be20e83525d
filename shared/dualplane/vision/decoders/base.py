"""The types that every decoder is made of, and what helps to recognise a model by its outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from dualplane.schemas.wire.results import Classification, Detection, Tensor
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Floats, Placement, Preprocessing, Size

Outputs = Sequence[Floats]
"""One image's row of each of the model's outputs."""

SCORE_DIGITS = 4
_SCORE_SLACK = 1e-3


@dataclass(frozen=True)
class Prediction:
    """What a model found in one frame of this width and height."""

    width: int
    height: int
    detections: Sequence[Detection] = field(default_factory=list)
    classes: list[Classification] = field(default_factory=list)
    embedding: list[float] | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Reporting:
    """Which findings are reported, and under which names."""

    labels: tuple[str, ...]
    """Empty where classes go by their numbers."""
    threshold: float
    top_k: int
    least_shown: float = 0.0
    """Weaker detections only guide the tracker, so they need no outline or key points."""

    @property
    def raw_threshold(self) -> float:
        """Lets through every score that may round to `threshold`, which applies to the score as reported."""
        return self.threshold - 10.0**-SCORE_DIGITS

    def label(self, index: int) -> str:
        if not self.labels:
            return str(index)
        if not 0 <= index < len(self.labels):
            raise ModelError(
                f"the model found class {index}, but has {len(self.labels)} labels; give one label for each class"
            )
        return self.labels[index]


@dataclass(frozen=True)
class Trial:
    """A model's answer to a plain grey image. Graphs often leave shapes open, so only a run can tell them."""

    outputs: Outputs
    size: Size
    output_names: tuple[str, ...]
    input_names: tuple[str, ...]
    metadata: Mapping[str, str] = field(default_factory=dict)
    """The file's `metadata_props`."""


@dataclass(frozen=True)
class Reading:
    """How one model's outputs are read."""

    decode: Callable[[Outputs, Placement, Reporting], Prediction]
    """Keeps no state, since several threads call it at once."""
    classes: int | None
    """None if the outputs do not tell how many there are."""
    is_certain: bool = False
    """Whether the outputs could not be those of another family of models."""
    has_background: bool = False
    """Whether a class for "nothing" comes first. It is not counted, but a list of labels may name it."""
    decode_batch: Callable[[Outputs, Sequence[Placement], Reporting], list[Prediction]] | None = None
    """The same as `decode`, for outputs with a row for each image, where that is faster."""

    def decode_all(self, tensors: Outputs, placements: Sequence[Placement], reporting: Reporting) -> list[Prediction]:
        if self.decode_batch:
            return self.decode_batch(tensors, placements, reporting)
        return [
            self.decode([tensor[row, ...] for tensor in tensors], placement, reporting)
            for row, placement in enumerate(placements)
        ]


@dataclass(frozen=True)
class Decoder:
    """Reads one family of models."""

    expects: str
    """The outputs that it reads, for error messages."""
    preprocessing: Preprocessing
    match: Callable[[Trial], Reading | None]
    """None if it cannot read these outputs."""


def softmax(logits: Floats) -> Floats:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    shares: Floats = powers / powers.sum(axis=-1, keepdims=True)
    return shares


def sigmoid(logits: Floats) -> Floats:
    shares: Floats = (np.tanh(logits / 2) + 1) / 2  # Cannot overflow, unlike the form with `exp`.
    return shares


def is_unit_scale(values: Floats) -> bool:
    return bool(((values >= -_SCORE_SLACK) & (values <= 1 + _SCORE_SLACK)).all())


def are_whole(values: Floats) -> bool:
    return bool((values == np.rint(values)).all())


def only_table(trial: Trial) -> Floats | None:
    """The output, if there is just one and it has rows and columns."""
    return trial.outputs[0] if len(trial.outputs) == 1 and trial.outputs[0].ndim == 2 else None
