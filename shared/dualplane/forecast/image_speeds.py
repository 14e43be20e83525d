"""Programs differ in how much they gain from a fast device. The queue's price can use that only if forecasts say so."""

import numpy as np
from numpy.typing import NDArray

from dualplane.forecast.speeds import device_slowness

_MOST_DEVICES = 8
_SPREAD_LN = 0.3
"""How far an image's slowness on a device is expected to lie from that of all images."""
_LEAST_DOUBT = 0.5


def image_slowness(
    images: NDArray[np.int64],
    requests: NDArray[np.int64],
    devices: NDArray[np.int64],
    durations_ln: NDArray[np.float64],
    kinds: int,
    image_count: int = 0,
) -> NDArray[np.float64]:
    """`device_slowness` with a row for each image, and a last one for an image that has not run.

    A request has one image. The more its runs scatter, the more of them it takes to tell the image from the rest.
    """
    overall = device_slowness(requests, devices, durations_ln, kinds)
    rows = max(image_count, int(images.max(initial=-1)) + 1) + 1
    slowness = np.tile(overall, (rows, 1))
    runs = np.bincount(devices, minlength=kinds)
    common = np.argsort(-runs, kind="stable")[: min(np.count_nonzero(runs), _MOST_DEVICES)]
    if len(common) < 2:
        return slowness
    sizes = np.bincount(requests)[requests]
    unexplained_ln, *unusual = (
        column - np.bincount(requests, column)[requests] / sizes
        for column in (durations_ln - overall[devices], *(devices == device for device in common))
    )
    scatter = unexplained_ln @ unexplained_ln / max(len(requests) - len(np.unique(requests)), 1)
    doubt = max(scatter / _SPREAD_LN**2, _LEAST_DOUBT) * np.eye(len(common))
    overlaps = np.array([[np.bincount(images, one * other, rows) for one in unusual] for other in unusual]).T
    pulls = np.array([np.bincount(images, each * unexplained_ln, rows) for each in unusual]).T
    slowness[:, common] += np.linalg.solve(overlaps + doubt, pulls[..., None])[..., 0]
    return slowness
