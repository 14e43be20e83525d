"""All that a decoder in another package may import. docs/reference/models.md explains it."""

from dualplane.vision.decoders.base import Decoder, Outputs, Prediction, Reading, Reporting, Trial, sigmoid, softmax
from dualplane.vision.decoders.boxes import corners, report
from dualplane.vision.preprocessing import Placement, Preprocessing

__all__ = [
    "Decoder",
    "Outputs",
    "Placement",
    "Prediction",
    "Preprocessing",
    "Reading",
    "Reporting",
    "Trial",
    "corners",
    "report",
    "sigmoid",
    "softmax",
]
