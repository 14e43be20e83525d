"""How much slower one kind of device is than another."""

import numpy as np
from numpy.typing import NDArray

_MOST_DEVICES = 32
_DOUBT = 0.5
"""Draws the devices together: one run on each of two counts for two thirds of their difference."""


def device_slowness(
    requests: NDArray[np.int64], devices: NDArray[np.int64], durations_ln: NDArray[np.float64], kinds: int
) -> NDArray[np.float64]:
    """What each of the `kinds` adds to ln(duration).

    Only runs of the same request are compared, since a device that is given the long jobs is not slow for that.
    """
    slowness = np.zeros(kinds)
    runs = np.bincount(devices, minlength=kinds)
    common = np.argsort(-runs, kind="stable")[: min(np.count_nonzero(runs), _MOST_DEVICES)]
    if len(common) > 1:
        sizes = np.bincount(requests)[requests]
        columns = [devices == device for device in common]
        unusual = np.stack([on - np.bincount(requests, on)[requests] / sizes for on in columns], axis=1)
        slowness[common] = np.linalg.solve(unusual.T @ unusual + _DOUBT * np.eye(len(common)), unusual.T @ durations_ln)
    return slowness
