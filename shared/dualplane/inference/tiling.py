"""Runs a detector on a frame's tiles, and merges what it finds there with what it found in the whole frame."""

import math
import time
import zlib
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from dualplane.inference.model import Batch, DecodedBatch, Model
from dualplane.media.errors import BadFrame
from dualplane.media.images.codec import DecodedImage
from dualplane.policy.streams.tiles import Tile, tiles_of
from dualplane.schemas.site.spec import TileSettings
from dualplane.vision.decoders.base import Prediction
from dualplane.vision.detections import DetectionArrays
from dualplane.vision.preprocessing import Preprocessor, ResizedImage
from dualplane.vision.tile_merging import View, merge_views

TILE_SCORE = 0.1
"""Merging wants boxes down to this: a weak one of a whole object says where its surer pieces belong."""

TileCache = dict[Tile, tuple[int, DetectionArrays]]
"""For one stream and model: a checksum of each tile's pixels, and what was found in them. It only ever saves time."""


class Detector(Protocol):
    """What tiling uses of a `Model`."""

    max_batch: int

    def decode(self, images: Sequence[ResizedImage], keep: Container[int], extra_s: float) -> DecodedBatch: ...

    def infer(self, batch: DecodedBatch, min_score: float | None, least_shown: float) -> dict[int, Prediction]: ...


class TiledDetections(NamedTuple):
    """A frame's merged detections, weak ones included, and how many of its tiles had to be run."""

    detections: DetectionArrays
    tiles_run: int


def cut_tiles(pixels: DecodedImage, tiles: Iterable[Tile], preprocessor: Preprocessor) -> Iterator[ResizedImage]:
    return (preprocessor.fit_image(DecodedImage.of(pixels.part(tile)[0])) for tile in tiles)


def detect_in_tiles(
    model: Detector,
    whole: View,
    inputs: Iterable[tuple[Tile, ResizedImage]],
    min_score: float,
    least_shown: float,
    cache: TileCache | None = None,
) -> TiledDetections:
    """A tile whose pixels are those in the `cache` is not run again. Only one run's inputs are in memory at a time."""
    found: TileCache = {}
    waiting: dict[Tile, tuple[int, ResizedImage]] = {}
    known, tiles_run = dict(cache or {}), 0  # A copy: another slot may be at another of the stream's frames.

    def run_waiting() -> None:
        batch = model.decode([image for _, image in waiting.values()], (), math.inf)
        predictions = model.infer(batch, min_score, least_shown)
        for n, (tile, (checksum, _)) in enumerate(waiting.items()):
            found[tile] = checksum, DetectionArrays.of(predictions[n].detections).scaled(1, 1, tile[:2])
        waiting.clear()

    for tile, image in inputs:
        checksum = 0 if cache is None else zlib.crc32(image.pixels.data)
        if tile in known and known[tile][0] == checksum:
            found[tile] = known[tile]
            continue
        waiting[tile], tiles_run = (checksum, image), tiles_run + 1
        if len(waiting) == model.max_batch:
            run_waiting()
    if waiting:
        run_waiting()
    if cache is not None:
        cache.update(found)
        for tile in known.keys() - found.keys():  # Of frames of another size.
            cache.pop(tile, None)
    views = [View(tile, found[tile][1]) for tile in sorted(found)]
    return TiledDetections(merge_views([whole, *views]) if views else whole.detections, tiles_run)


def predict_with_tiles(model: Model, settings: TileSettings, threshold: float, images: Sequence[bytes]) -> Batch:
    """As `Model.predict`, with what a stream with these tiles would find."""
    items, least = list[Prediction | BadFrame](), min(threshold, TILE_SCORE)
    decode_s, started_s = 0.0, time.perf_counter()
    for image in images:
        batch = model.decode([image], keep={0})
        decode_s += batch.each_s[0]
        if batch.errors:
            items.append(batch.errors[0])
            continue
        pixels, prediction = batch.kept[0], model.infer(batch, least)[0]
        tiles = tiles_of(pixels.frame, model.preprocessor.size, settings)
        whole = View((0, 0, *pixels.frame), DetectionArrays.of(prediction.detections))
        inputs = zip(tiles, cut_tiles(pixels, tiles, model.preprocessor), strict=True)
        found = detect_in_tiles(model, whole, inputs, least, least).detections
        items.append(replace(prediction, detections=found.select(found.reaching(threshold))))
    return Batch(items, decode_s, time.perf_counter() - started_s - decode_s)
