"""Chooses the scale and colour order of a model's input from its answers to real pictures, or asks.

High scores prove nothing: a model that is fed too large values reports dozens of certain objects. But it reports
others in the mirror image. So a format is judged by how well the answers for a picture and its mirror image agree.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dualplane.schemas.site.models import Colour, Scale
from dualplane.schemas.wire.results import Detection
from dualplane.vision.decoders.boxes import overlaps
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Floats

LEAST_SCORE = 0.2
"""Of the detections that are compared."""

# benchmarks.preprocessing measures what these lead to.
_MIN_OVERLAP = 0.6
_MIN_PICTURES = 3
_NOTABLE = 0.1
_STANDARD_ERRORS = 1.5
_CLEARLY_LESS = 0.85
_DOUBTFUL = 0.6
_CERTAIN = 0.9
_MAX_LONE_IN_A_PICTURE = 1.5
_MAX_LONE_TO_PAIRED = 0.25
_MAX_RATIO = 100
_MIN_WIDTH = 32
"""With fewer values in a vector, chance often favours a wrong scale."""


class PixelFormat(NamedTuple):
    """The range of a model's input values, and the order of its channels."""

    scale: Scale
    colour: Colour


@dataclass(frozen=True)
class Candidates:
    """The formats that a model may want."""

    scales: Sequence[Scale]
    colours: Sequence[Colour]
    usual: Sequence[PixelFormat]
    """Those that models with these outputs are known to have."""
    presumption: str | None
    """Why the first usual one stands unless pictures speak against it. None if it has no better claim than others."""

    def with_colour(self, scale: Scale) -> PixelFormat:
        usual = next((each for each in self.usual if each.scale == scale), self.usual[0])
        return PixelFormat(scale, usual.colour if usual.colour in self.colours else self.colours[0])


class FormatUndecided(ModelError):
    """Neither the file nor the pictures tell, so the user has to."""


def choose_format(candidates: Candidates, agreement: Callable[[PixelFormat], Floats]) -> tuple[PixelFormat, str]:
    """With the reason. `agreement` runs the model, and gives a figure for each picture."""
    agreement = functools.cache(agreement)
    by_scale = {scale: agreement(candidates.with_colour(scale)) for scale in candidates.scales}
    if not any(map(_is_evidence, by_scale.values())):  # It may know its objects by their colour.
        by_scale = {
            scale: max((agreement(PixelFormat(scale, colour)) for colour in candidates.colours), key=np.sum)
            for scale in by_scale
        }
    scale, is_shown = _choose_scale(candidates, by_scale)
    chosen, pictures = candidates.with_colour(scale), f"{len(by_scale[scale])} pictures"
    own = agreement(chosen)
    for other in (PixelFormat(scale, colour) for colour in candidates.colours if colour != chosen.colour):
        if _beats(theirs := agreement(other), own):
            return other, f"on {pictures} it did clearly better with that than with {chosen.colour}"
        if is_shown and chosen not in candidates.usual and not _beats(own, theirs):
            raise FormatUndecided(
                f"the model wants the scale {scale}, but neither its file nor {pictures} tell the colour order; "
                f"set scale to {scale}, and colour to the one that it was trained with, rgb or bgr"
            )
    if is_shown:
        return chosen, f"on {pictures} it did clearly better with that than with other scales"
    check = f"{pictures} do not speak against it" if _is_evidence(own) else "no picture could confirm it"
    return chosen, f"{candidates.presumption}, and {check}"


def _choose_scale(candidates: Candidates, by_scale: Mapping[Scale, Floats]) -> tuple[Scale, bool]:
    """And whether the pictures have shown it."""
    best = max(by_scale, key=lambda scale: by_scale[scale].sum())
    if len(by_scale) == 1:
        return best, False
    left = [scale for scale in by_scale if not _beats(by_scale[best], by_scale[scale])]
    usual = [each.scale for each in candidates.usual if each.scale in left]
    has_evidence, first = _is_evidence(by_scale[best]), candidates.usual[0].scale
    if left == [best]:
        return best, True
    is_doubtful = has_evidence and by_scale[first].sum() < _DOUBTFUL * by_scale[best].sum()
    if candidates.presumption and first in left and not is_doubtful:
        return first, False
    if has_evidence and usual == [best]:
        return best, True
    seen = f"{len(by_scale[best])} pictures do not decide" if has_evidence else "it finds too little in the pictures"
    raise FormatUndecided(
        f"the model's file does not say how it wants its pixels, and {seen}; "
        f"set scale ({' or '.join(left)}) and colour (rgb or bgr) to those that it was trained with, "
        "or run `dualplane model try` on a dozen pictures of its objects"
    )


def _is_evidence(figures: Floats) -> bool:
    return bool((figures >= _NOTABLE).sum() >= _MIN_PICTURES)


def _beats(ours: Floats, theirs: Floats) -> bool:
    """In several pictures, by much, and by more than the pictures differ among themselves."""
    leads = ours - theirs
    if not _is_evidence(leads) or theirs.sum() >= _CLEARLY_LESS * ours.sum():
        return False
    return bool(leads.mean() > _STANDARD_ERRORS * leads.std(ddof=1) / np.sqrt(len(leads)))


class MirroredFinds(NamedTuple):
    """The scores of what was found in a picture and in its mirror image."""

    twice: list[tuple[float, float]]
    once: list[float]


def pair_up(found: Sequence[Detection], mirrored: Sequence[Detection], width: int) -> MirroredFinds:
    free, finds = list(mirrored), MirroredFinds([], [])
    for each in found:
        x1, y1, x2, y2 = each.box
        rivals = [other for other in free if other.label == each.label]
        boxes = np.array([other.box for other in rivals]).reshape(-1, 4)
        shares = overlaps(np.array((width - x2, y1, width - x1, y2)), boxes)
        if shares.max(initial=0) >= _MIN_OVERLAP:
            free.remove(twin := rivals[shares.argmax()])
            finds.twice.append((each.score, twin.score))
        else:
            finds.once.append(each.score)
    finds.once.extend(each.score for each in free)
    return finds


def agreement_of_boxes(pictures: Sequence[MirroredFinds]) -> Floats:
    """For each picture: the weight of what was found twice, discounted by the share that was found only once.

    It is nothing if many certain finds lack a twin. Among so many false ones, some pair up by chance.
    """
    lone = sum(score >= _CERTAIN for finds in pictures for score in finds.once)
    paired = sum(score >= _CERTAIN for finds in pictures for pair in finds.twice for score in pair)
    if lone > max(_MAX_LONE_IN_A_PICTURE * len(pictures), _MAX_LONE_TO_PAIRED * paired):
        return np.zeros(len(pictures), np.float32)
    twice = np.array([sum(one * other for one, other in finds.twice) for finds in pictures], np.float32)
    once = np.array([sum(score**2 / 2 for score in finds.once) for finds in pictures], np.float32)
    figures: Floats = twice * (twice / np.maximum(twice + once, 1e-9)) ** 2
    return figures


def agreement_of_vectors(vectors: Floats, altered: Floats) -> Floats:
    """For each picture's row: how much nearer it is to that of its altered copy than to those of the others."""
    if len(vectors) < _MIN_PICTURES or vectors.shape[1] < _MIN_WIDTH:
        return np.zeros(len(vectors), np.float32)
    distances = np.square(vectors[:, None].astype(np.float64) - altered).sum(axis=2)
    own = distances.diagonal()
    others = (distances.sum(axis=1) - own) / (len(vectors) - 1)
    ratios: Floats = np.sqrt(others / np.maximum(own, others / _MAX_RATIO + 1e-30)).astype(np.float32)
    return ratios
