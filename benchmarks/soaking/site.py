"""The site that the soak runs: three tenants, each with pushed streams and a source that the ingest service reads."""

from pathlib import Path

import numpy as np

from dualplane.cli.site import LocalSite
from dualplane.media.files.reader import demo_clip
from dualplane.media.images.codec import encode_jpeg
from dualplane.schemas.site.spec import Site
from tests.support.samples.models import write_yolox

MODEL = "squares"
FPS = 4
GUARANTEES = {"security": "40%", "retail": "20%", "lab": "0%"}
TENANTS = list(GUARANTEES)
CAMERA_PREFIX = "camera-"
"""Starts the name of each stream that the ingest service feeds."""

_WATCHFUL = {
    "zones": {"left": {"points": [[0, 0], [0.4, 0], [0.4, 1], [0, 1]], "dwell": "1s"}},
    "lines": {"middle": {"points": [[0.5, 1], [0.5, 0]]}},
}
_KINDS = {"plain": {}, "zones": _WATCHFUL, "lossless": {"delivery": "lossless", "track": True}}
PUSHED = {f"{tenant}/{kind}": options for tenant in TENANTS for kind, options in _KINDS.items()}


def pictures() -> list[bytes]:
    """640x360, with a sensor's noise. A white square goes from side to side and back."""
    noise, images = np.random.default_rng(0), []
    for left in (*range(20, 500, 24), *range(500, 20, -24)):
        pixels = noise.integers(50, 62, (360, 640, 3), np.uint8)
        pixels[120:240, left : left + 120] = 255
        images.append(encode_jpeg(pixels))
    return images


def bare_site(folder: Path) -> LocalSite:
    """Without streams, so that a subscriber can be there before the first frame."""
    return _site(folder)


def whole_site(folder: Path, camera_url: str, webhook_url: str) -> LocalSite:
    from_cameras = {
        f"security/{CAMERA_PREFIX}mjpeg": {"source": camera_url} | _WATCHFUL,
        f"retail/{CAMERA_PREFIX}gated": {"source": camera_url, "motion": True},
        f"lab/{CAMERA_PREFIX}file": {"source": str(demo_clip()), "track": True},
    }
    streams = {name: {"model": MODEL, "fps": FPS} | options for name, options in (PUSHED | from_cameras).items()}
    return _site(folder, streams=streams, outputs={"security/alarm": {"url": webhook_url}})


def _site(folder: Path, **more: object) -> LocalSite:
    tenants = {name: {"guaranteed": share} for name, share in GUARANTEES.items()}
    models = {MODEL: {"source": str(write_yolox(folder / "squares.onnx"))}}
    return LocalSite(Site.model_validate({"tenants": tenants, "models": models} | more), folder)
