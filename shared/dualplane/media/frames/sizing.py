"""How large a frame has to be for what is done with it. Pure."""

import math

from dualplane.schemas.codec import Value
from dualplane.schemas.control.messages import StreamAssignment
from dualplane.schemas.records.cluster import ModelInput
from dualplane.schemas.site.cameras import CAMERA_MAX_SIDE, Polygon, is_camera

_ROUNDING = 1e-6


class FrameSizing(Value):
    """Shrinks frames as far as `side_px` and `model` allow. It keeps their aspect, and never enlarges."""

    side_px: int | None = None
    """The longest side that is wanted. None keeps a frame's own."""
    model: ModelInput | None = None
    has_still_background: bool = False
    """For moving tiles: where nothing has moved, a frame is sent with the pixels of the one before."""
    frozen_areas: tuple[Polygon, ...] = ()
    """There it keeps them even if something moves, since no object counts there."""

    def of(self, size: tuple[int, int]) -> tuple[int, int]:
        scale = 1.0 if self.side_px is None else self.side_px / max(size)
        rounded = round(size[0] * scale), round(size[1] * scale)
        if self.model:
            scales = self.model.width / size[0], self.model.height / size[1]
            if (needed := min(scales) if self.model.is_padded else max(scales)) >= scale:
                # Rounded as a letterbox is, so that the worker need not resize it again.
                rounded = math.floor(size[0] * needed + _ROUNDING), math.floor(size[1] * needed + _ROUNDING)
        return min(max(rounded[0], 1), size[0]), min(max(rounded[1], 1), size[1])


def sizing_for(assignment: StreamAssignment, preview_px: int = 0) -> FrameSizing:
    """`preview_px` is the longest side of the previews that someone watches."""
    spec = assignment.spec
    if spec.max_side or spec.tiles:  # Tiles are cut from all the pixels that there are.
        masks = spec.detection_masks.values() if spec.has_moving_tiles else ()
        frozen = tuple(mask.points for mask in masks if mask.hides_motion)
        return FrameSizing(side_px=spec.max_side, has_still_background=spec.has_moving_tiles, frozen_areas=frozen)
    model, is_live_source = assignment.models[spec.model].input, is_camera(spec.source or "")
    if model is None or spec.model_stages:  # Crops are cut from the frame as it was sent.
        return FrameSizing(side_px=CAMERA_MAX_SIDE if is_live_source else None, model=model)
    # A lossless recording gives the same results whoever watches.
    return FrameSizing(side_px=preview_px if is_live_source or spec.delivery == "live" else 0, model=model)
