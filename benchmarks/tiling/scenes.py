"""Composes 4K frames from a seed: eight small people on a background, placed so as to be hard for tiles."""

import itertools
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.accuracy import read_instances
from benchmarks.people import VIDEO
from dualplane.inference.model import Model
from dualplane.media.files.reader import read_frames
from dualplane.media.images.codec import Box, DecodedImage, Pixels, decode_image, resize
from dualplane.policy.streams.tiles import tiles_of
from dualplane.schemas.site.spec import TileSettings

WIDTH, HEIGHT = FRAME = 3840, 2160
PEOPLE, PERSON_PX = 8, 115
LAYOUTS = ("scattered", "on_seams", "close_together", "beside_large")

_LEAST_PHOTO_PX = 100
_LARGE_PX = (250, 1800)
_CLEAR_PX = 30


class Figure(NamedTuple):
    """A person's pixels, and where they are pasted."""

    pixels: Pixels
    left: int
    top: int

    @property
    def box(self) -> Box:
        return self.left, self.top, self.left + self.pixels.shape[1], self.top + self.pixels.shape[0]

    def is_near(self, other: "Figure", gap_px: int) -> bool:
        a, b = self.box, other.box
        return a[0] - gap_px < b[2] and b[0] - gap_px < a[2] and a[1] - gap_px < b[3] and b[1] - gap_px < a[3]


@dataclass(frozen=True)
class Composition:
    """A frame whose truth is known."""

    background: Pixels
    small: list[Figure]
    large: list[Figure]

    def pixels(self) -> Pixels:
        frame = self.background.copy()
        for figure in (*self.large, *self.small):
            height, width, _ = figure.pixels.shape
            frame[figure.top : figure.top + height, figure.left : figure.left + width] = figure.pixels
        return frame

    def after_step(self, walkers: int, step_px: int) -> "Composition":
        """The first few have stepped sideways, as far as the frame goes."""
        small = [
            each._replace(left=min(each.left + step_px, WIDTH - each.pixels.shape[1])) if n < walkers else each
            for n, each in enumerate(self.small)
        ]
        return replace(self, small=small)


class Composer:
    """Holds the people and the backgrounds that frames are made of."""

    def __init__(self, data: Path, model: Model) -> None:
        """The clip has no labels, so `model` boxes its people, at their own size."""
        self._model_size = model.preprocessor.size
        self.people: dict[str, list[Pixels]] = {"clip": [], "photographs": []}
        clip = [decode_image(each.image) for each in read_frames(data / VIDEO, 0.4)]
        for pixels, found in zip(clip, model.predict_decoded(list(map(DecodedImage.of, clip))), strict=True):
            boxes = [each.box for each in found.detections if each.label == "person"]
            self.people["clip"] += [_cut(pixels, box) for box in boxes if box[3] - box[1] > 0.7 * found.height]
        car_park = decode_image(next(read_frames(data / "video" / "car-detection.mp4")).image)
        self._backgrounds = [clip[0], car_park, np.full((9, 16, 3), 128, np.uint8)]
        for name, labelled in read_instances(data / "coco" / "instances.json").items():
            pixels = decode_image((data / "coco" / "images" / name).read_bytes())
            if not (boxes := [box for label, box in labelled if label == "person"]):
                self._backgrounds.append(pixels)
            upright = [box for box in boxes if box[3] - box[1] >= max(_LEAST_PHOTO_PX, 1.25 * (box[2] - box[0]))]
            self.people["photographs"] += [_cut(pixels, box) for box in upright]

    def compose(self, seed: int, layout: str, source: str) -> Composition:
        chance, people = random.Random(f"{seed} {layout} {source}"), self.people[source]
        background = np.asarray(cv2.resize(chance.choice(self._backgrounds), FRAME), np.uint8)
        large, small = list[Figure](), list[Figure]()
        if layout == "beside_large":
            pixels = _sized(
                chance.choice(people), round(_LARGE_PX[0] * (_LARGE_PX[1] / _LARGE_PX[0]) ** chance.random())
            )
            height, width, _ = pixels.shape
            large.append(Figure(pixels, chance.randint(200, WIDTH - width - 200), chance.randint(0, HEIGHT - height)))
        for tries in itertools.count():
            figure = Figure(_sized(chance.choice(people), PERSON_PX), 0, 0)
            figure = self._placed(figure, layout if tries < 100 else "scattered", small, large, chance)
            x1, y1, x2, y2 = figure.box
            gap_px = _CLEAR_PX if layout in ("scattered", "on_seams") else 0
            is_inside = x1 >= 0 and y1 >= 0 and x2 <= WIDTH and y2 <= HEIGHT
            if is_inside and not any(figure.is_near(other, gap_px) for other in (*large, *small)):
                small.append(figure)
            if len(small) == PEOPLE:
                break
        return Composition(background, small, large)

    def _placed(
        self, figure: Figure, layout: str, small: list[Figure], large: list[Figure], chance: random.Random
    ) -> Figure:
        height, width, _ = figure.pixels.shape
        left, top = chance.randrange(WIDTH), chance.randrange(HEIGHT)
        if layout == "close_together" and len(small) % 4:  # Two rows of four, which each start on a seam.
            left, top = round(small[-1].box[2]) + chance.randint(0, 15), small[-1].top + chance.randint(-20, 20)
        elif layout in ("on_seams", "close_together"):
            tile = chance.choice(tiles_of(FRAME, self._model_size, TileSettings()))
            corner = (
                chance.choice(tile[::2]) - chance.randrange(width),
                chance.choice(tile[1::2]) - chance.randrange(height),
            )
            left, top = chance.choice([corner, (corner[0], top), (left, corner[1])])
        elif layout == "beside_large":
            x1, y1, x2, y2 = map(round, large[0].box)
            left = chance.choice([x1 - width - chance.randint(0, 120), x2 + chance.randint(0, 120)])
            top = chance.randint(y1 - height, y2)
        return figure._replace(left=left, top=top)


def _cut(pixels: Pixels, box: Box) -> Pixels:
    return DecodedImage.of(pixels).part(box)[0]


def _sized(pixels: Pixels, height: int) -> Pixels:
    return resize(pixels, round(pixels.shape[1] * height / pixels.shape[0]), height)
