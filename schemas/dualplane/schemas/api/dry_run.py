"""What a dry run says of the load that a site file would bring."""

from typing import Literal

from dualplane.schemas.codec import Value

Resource = Literal["compute", "network", "decoding", "gpu_memory"]


class LoadFit(Value):
    """Of all streams, those that the file does not name too."""

    fits: bool | None
    """None if the speed of a model is not known."""
    reason: str | None = None
    """Why not, as `cause; fix`."""
    use: dict[Resource, float] = {}
    """The share that would be taken of each resource whose size is known. It runs out at 1."""
    first_to_run_out: Resource | None = None
    survives_any_box: bool | None = None
    """None unless it fits. The brokers are not judged."""
    vital_boxes: dict[str, str] = {}
    """Those that the cluster could not do without, each with the reason."""
