"""Tells movement from occlusion. A box that is cut short on one side is followed by its other side."""

import numpy as np

from dualplane.vision.tracking.boxes import Doubles, at_border, corners_of
from dualplane.vision.tracking.kalman import Innovation

_SIDE_NOISE = 0.3
"""As a share of the box's size. A side that is further from its prediction is believed less than the other."""
_OUTWARD_DOUBT = 0.7
"""Something in front moves a side inwards."""
_HIGH_SIDE_DOUBT = np.array([1.0, 1.1])
"""Feet are hidden more often than heads."""
_CUT_DOUBT, _CUT_BEFORE_DOUBT = 1e6, 1e3
_SUDDEN_SIGMAS = 2.5
_USUAL_SIZE_LOW, _USUAL_SIZE_HIGH = np.array([0.7, 0.75]), np.array([0.7, 0.85])
"""Of the track's width and height, and its inverse: if the left or the top has moved, and if the other side has."""


def compare(last: Doubles, predicted: Doubles, variance: Doubles, found: Doubles, frame_size: Doubles) -> Innovation:
    """Row by row: a track's box when it was last seen, its prediction with that one's variance, and a detection."""
    sizes, corners = predicted[:, 2:], corners_of(found)
    errors = corners - corners_of(predicted)
    low, high = errors[:, :2], errors[:, 2:]
    growth = high - low
    low_cut, high_cut = at_border(corners, frame_size)
    low_was_cut, high_was_cut = at_border(corners_of(last), frame_size)

    noise = np.square(sizes * _SIDE_NOISE)
    low_doubt = noise + np.square(low) * np.where(low < 0, _OUTWARD_DOUBT, 1.0)
    high_doubt = (noise + np.square(high) * np.where(high > 0, _OUTWARD_DOUBT, 1.0)) * _HIGH_SIDE_DOUBT
    low_doubt *= 1 + low_cut * _CUT_DOUBT + low_was_cut * _CUT_BEFORE_DOUBT
    high_doubt *= 1 + high_cut * _CUT_DOUBT + high_was_cut * _CUT_BEFORE_DOUBT
    pivot = low_doubt / (low_doubt + high_doubt)
    is_cut = np.where(growth < 0, low_cut | high_cut, low_was_cut | high_was_cut)

    # What only comes nearer or goes away changes its width and its height alike.
    ratio, only_high, only_low = found[:, 2:] / sizes, 2 * np.abs(low) < np.abs(high), 2 * np.abs(high) < np.abs(low)
    other_ratio, is_one_sided = ratio[:, ::-1], (only_high & ~high_cut) | (only_low & ~low_cut)
    # With its other side out of sight it may be leaving the frame, unless this is too sudden for that.
    is_sudden = np.square(growth) > _SUDDEN_SIGMAS * _SUDDEN_SIGMAS * variance[:, :2]
    usual = np.where(only_high, _USUAL_SIZE_HIGH, _USUAL_SIZE_LOW)
    is_short = (ratio < usual * np.minimum(other_ratio, 1)) & (is_sudden | ~(low_cut | high_cut))
    is_long = (ratio * usual > np.maximum(other_ratio, 1)) & ~is_cut
    is_odd = is_one_sided & (is_short | is_long)
    pivot = np.where(is_odd, only_low, pivot)
    return Innovation(low + pivot * growth, growth, pivot, is_cut & ~is_odd, is_odd)
