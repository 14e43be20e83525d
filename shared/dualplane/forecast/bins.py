"""The network answers with a probability for each bin of ln(duration)."""

import numpy as np

from dualplane.forecast.graph import Singles
from dualplane.forecast.simple import LEVELS
from dualplane.forecast.timeline import Floats

BINS = 80
BIN_LN = 0.2
"""The first bin is centred on a second, and the last on 84 days."""


def bin_quantiles(chances: Singles) -> Floats:
    below = chances.cumsum(axis=1, dtype=np.float64)
    places = np.minimum((below[:, None, :] < np.array(LEVELS)[:, None]).sum(axis=2), BINS - 1)
    beyond = (np.take_along_axis(below, places, axis=1) - LEVELS) / np.take_along_axis(chances, places, axis=1)
    quantiles: Floats = (places + 0.5 - beyond) * BIN_LN
    return np.maximum(quantiles, 0.0)
