"""How much slower one kind of device is than another, for each program.

Only runs of the same request are compared, since a device that is given the long jobs is not slow for that.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MOST_DEVICES = 32
_MOST_DEVICES_BY_IMAGE = 8
_DOUBT = 0.5
"""Draws the devices together: one run on each of two counts for two thirds of their difference."""
_SPREAD_LN = 0.3
"""How far an image's slowness on a device is expected to lie from that of all images."""

_Floats = NDArray[np.float64]
_Ints = NDArray[np.int64]


class Runs(NamedTuple):
    """Finished jobs, as columns. A request has one image."""

    images: _Ints
    requests: _Ints
    devices: _Ints
    durations_ln: _Floats

    def commonest_devices(self, most: int) -> _Ints:
        counts = np.bincount(self.devices)
        return np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), most)]

    def unusual(self, column: _Floats | NDArray[np.bool_]) -> _Floats:
        """Each value less the mean of its request."""
        means = np.bincount(self.requests, column)[self.requests] / np.bincount(self.requests)[self.requests]
        unusual: _Floats = column - means
        return unusual


def image_slowness(runs: Runs, images: int, devices: int) -> _Floats:
    """What each device adds to ln(duration), in a row for each image and a last one for an image that has not run.

    The more the runs scatter, the more of them it takes to tell an image from the rest.
    """
    overall = _device_slowness(runs, devices)
    slowness = np.tile(overall, (images + 1, 1))
    common = runs.commonest_devices(_MOST_DEVICES_BY_IMAGE)
    if len(common) < 2:
        return slowness
    unexplained_ln = runs.unusual(runs.durations_ln - overall[runs.devices])
    unusual = [runs.unusual(runs.devices == device) for device in common]
    scatter = unexplained_ln @ unexplained_ln / max(len(runs.requests) - len(np.unique(runs.requests)), 1)
    doubt = max(float(scatter) / _SPREAD_LN**2, _DOUBT) * np.eye(len(common))
    overlaps = np.array([[np.bincount(runs.images, a * b, images + 1) for a in unusual] for b in unusual]).T
    pulls = np.array([np.bincount(runs.images, each * unexplained_ln, images + 1) for each in unusual]).T
    slowness[:, common] += np.linalg.solve(overlaps + doubt, pulls[..., None])[..., 0]
    return slowness


def _device_slowness(runs: Runs, devices: int) -> _Floats:
    slowness = np.zeros(devices)
    common = runs.commonest_devices(_MOST_DEVICES)
    if len(common) > 1:
        unusual = np.stack([runs.unusual(runs.devices == device) for device in common], axis=1)
        overlaps = unusual.T @ unusual + _DOUBT * np.eye(len(common))
        slowness[common] = np.linalg.solve(overlaps, unusual.T @ runs.durations_ln)
    return slowness
