"""The stage `tiles`: runs the stream's detector on overlapping parts of the frame, to find small objects."""

from collections.abc import Sequence

from dualplane.inference.decoding_process import DecodeReply, DecodeRequest
from dualplane.inference.tiling import cut_tiles, detect_in_tiles
from dualplane.policy.streams.tiles import Tile, tiles_of
from dualplane.vision.detections import DetectionArrays
from dualplane.vision.tile_merging import View
from dualplane.worker.models.registry import Replica
from dualplane.worker.stages.base import BatchFrame, BatchStage


class TileStage(BatchStage):
    """A result depends on its frame alone. Tiles in which nothing moved are those whose pixels have not changed."""

    name = setting = "tiles"
    needs_pixels = True

    def run(self, frames: Sequence[BatchFrame], replica: Replica) -> None:
        for frame in frames:
            assert frame.pixels is not None
            plan, tiles, model = frame.plan, _tiles(frame), replica.model
            inputs = frame.tile_inputs if frame.resized else cut_tiles(frame.pixels, tiles, model.preprocessor)
            whole = View((0, 0, *frame.pixels.frame), DetectionArrays.of(frame.detections))
            pairs = zip(tiles, inputs, strict=True)
            found = detect_in_tiles(model, whole, pairs, plan.least_score, plan.least_shown, plan.tile_cache)
            frame.detections, frame.tiles_run, frame.tile_inputs = plan.kept(found.detections), found.tiles_run, []

    def weight(self, frame: BatchFrame) -> float:
        """All its tiles, for the watchdog, until it is known how many were run."""
        return len(_tiles(frame)) if frame.tiles_run is None else frame.tiles_run

    def child_request(self, frame: BatchFrame, replica: Replica) -> DecodeRequest:
        return DecodeRequest(b"", replica.model.preprocessor, _tiles(frame))

    def take_reply(self, frame: BatchFrame, reply: DecodeReply) -> None:
        frame.tile_inputs = [each for each in reply.inputs if each]


def _tiles(frame: BatchFrame) -> tuple[Tile, ...]:
    settings, replica = frame.plan.spec.tile_settings, next(iter(frame.plan.model.replicas.values()))
    assert settings is not None
    assert frame.pixels is not None
    return tiles_of(frame.pixels.frame, replica.model.preprocessor.size, settings)
