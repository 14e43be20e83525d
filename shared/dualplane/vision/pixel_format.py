"""Chooses the scale and colour order of a model's input from its answers to real pictures, or asks.

High scores prove nothing: a model that is fed too large values reports dozens of certain objects. But it reports
others in the mirror image. So a format is judged by how well the answers for a picture and its mirror image agree.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dualplane.schemas.site.models import Colour, Scale
from dualplane.schemas.wire.results import Detection
from dualplane.vision.decoders.boxes import overlaps
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Floats

LEAST_SCORE = 0.2
"""Of the detections that are compared."""
MAX_PICTURES = 20

# benchmarks.preprocessing measures what these lead to.
_MIN_OVERLAP = 0.6
_MIN_PICTURES = 3
_NOTABLE = 0.1
_STANDARD_ERRORS = 2
_CLEARLY_LESS = 0.88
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
    """With the reason. `agreement` runs the model, and gives a figure for each picture.

    What is usual stands while nothing does better. Anything else has to do clearly better. In between, it asks.
    """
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
            if not is_shown and len(by_scale) > 1:  # The scales were compared in the wrong order of colours.
                again = replace(candidates, colours=[other.colour], presumption=None)
                return choose_format(again, agreement)
            return other, f"on {pictures} it did clearly better with that than with {chosen.colour}"
        if _casts_doubt(theirs, own) or (is_shown and chosen not in candidates.usual and not _beats(own, theirs)):
            better = other if theirs.sum() > own.sum() else chosen
            raise FormatUndecided(
                f"neither the model's file nor {pictures} settle the colour order, though {better.colour} did better; "
                f"set scale to {scale}, and colour to the one that it was trained with, rgb or bgr"
            )
    if is_shown:
        return chosen, f"on {pictures} it did clearly better with that than with other scales"
    if not _is_evidence(own):
        return chosen, f"{candidates.presumption}, but it is a guess, since no picture could confirm it"
    if rivals := " or ".join(each for each in by_scale if each != scale and not _beats(own, by_scale[each])):
        return chosen, f"{candidates.presumption}, but it is a guess, since {pictures} do not rule out {rivals}"
    return chosen, f"{candidates.presumption}, and {pictures} do not speak against it"


def _choose_scale(candidates: Candidates, by_scale: Mapping[Scale, Floats]) -> tuple[Scale, bool]:
    """And whether the pictures have shown it."""
    best, *others = sorted(by_scale, key=lambda scale: -by_scale[scale].sum())
    if not others:
        return best, False
    left = [best, *(scale for scale in others if not _beats(by_scale[best], by_scale[scale]))]
    if left == [best]:
        return best, True
    usual = candidates.usual[0].scale
    if candidates.presumption and not _casts_doubt(by_scale[best], by_scale[usual]):
        return usual, False
    count, seen = len(by_scale[best]), "it finds too little in the pictures"
    if _is_evidence(by_scale[best]):
        seen = f"{count} pictures do not decide, though {best} did best"
    more = ", or run `dualplane model try` on a dozen pictures of its objects" if count < MAX_PICTURES else ""
    raise FormatUndecided(
        f"the model's file does not say how it wants its pixels, and {seen}; "
        f"set scale ({' or '.join(left)}) and colour (rgb or bgr) to those that it was trained with{more}"
    )


def _is_evidence(figures: Floats) -> bool:
    return bool((figures >= _NOTABLE).sum() >= _MIN_PICTURES)


def _casts_doubt(rival: Floats, usual: Floats) -> bool:
    return _is_evidence(rival) and bool(usual.sum() < _CLEARLY_LESS * rival.sum())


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
    # A fourth root narrows the gaps, since a little less contrast steadies a model by a tenth, right or wrong.
    ratios: Floats = ((others / np.maximum(own, others / _MAX_RATIO + 1e-30)) ** 0.25).astype(np.float32)
    return ratios
