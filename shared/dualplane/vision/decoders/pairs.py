"""Finds the two outputs of a model that gives its class scores and its boxes apart."""

from typing import NamedTuple

from dualplane.vision.decoders.base import Trial, is_unit_scale


class OutputPair(NamedTuple):
    """Positions among the outputs."""

    scores: int
    boxes: int


def find_pair(trial: Trial) -> OutputPair | None:
    """Only the first two outputs count: transformers add their hidden states after them."""
    if len(trial.outputs) < 2:
        return None
    first, second = trial.outputs[:2]
    if first.ndim != 2 or second.ndim != 2 or len(first) != len(second) or not (first.size and second.size):
        return None

    def likeness(pair: OutputPair) -> tuple[bool, bool]:
        # With four columns of scores, only names or values tell the two apart.
        return "box" in trial.output_names[pair.boxes].lower(), is_unit_scale(trial.outputs[pair.boxes])

    pairs = [pair for pair in (OutputPair(0, 1), OutputPair(1, 0)) if trial.outputs[pair.boxes].shape[1] == 4]
    return max(pairs, key=likeness, default=None)
