"""A constant-velocity Kalman filter for many boxes at once.

The four axes (centre x, centre y, width, height) are independent, so each has a 2x2 covariance and no matrix is
inverted. Time is in frames. The frame rate is unknown, so the noise grows with an object's own speed: what moves far
in one frame can also change course by much in one frame.
"""

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]
Estimates = NDArray[np.float64]
"""[5, boxes, 4]: position, velocity, position variance, covariance and velocity variance, for each axis."""

# Standard deviations, as shares of the box's size.
_DETECTOR_NOISE = np.array([0.05, 0.05, 0.08, 0.08])
_FIRST_SPEED = np.array([0.6, 0.4, 0.0, 0.0])
_DRIFT = np.array([0.01, 0.01, 0.03, 0.03])
_ACCELERATION = np.array([0.004, 0.003, 0.0, 0.0])
# Standard deviations, as shares of the object's speed.
_DRIFT_BY_SPEED = np.array([0.1, 0.1, 0.1, 0.1])
_ACCELERATION_BY_SPEED = np.array([0.15, 0.1, 0.0, 0.0])

_SIDE_OF_AXIS = np.array([2, 3, 2, 3])


def start(boxes: Doubles) -> Estimates:
    estimates = np.zeros((5, len(boxes), 4))
    estimates[0] = boxes
    estimates[2] = detector_variance(boxes)
    estimates[4] = _areas(boxes) * np.square(_FIRST_SPEED)
    return estimates


def predict(estimates: Estimates, frames: Doubles) -> Estimates:
    """Moves each estimate on by its own number of frames, in one step."""
    position, velocity, position_variance, covariance, velocity_variance = estimates
    steps = frames[:, None]
    speed_squared = np.square(velocity[:, :1]) + np.square(velocity[:, 1:2])
    drift = np.square(position.take(_SIDE_OF_AXIS, 1) * _DRIFT) + speed_squared * np.square(_DRIFT_BY_SPEED)
    turning = steps * (_areas(position) * np.square(_ACCELERATION) + speed_squared * np.square(_ACCELERATION_BY_SPEED))
    return np.array(
        [
            position + steps * velocity,
            velocity,
            position_variance + steps * (drift + 2 * covariance + steps * (velocity_variance + turning / 3)),
            covariance + steps * (velocity_variance + turning / 2),
            velocity_variance + turning,
        ]
    )


def correct(estimates: Estimates, boxes: Doubles, noise: Doubles) -> Estimates:
    """`noise` is the variance of each of the measured `boxes`."""
    position, velocity, position_variance, covariance, velocity_variance = estimates
    total = position_variance + noise
    position_gain, velocity_gain, surprise = position_variance / total, covariance / total, boxes - position
    return np.array(
        [
            position + position_gain * surprise,
            velocity + velocity_gain * surprise,
            position_gain * noise,
            velocity_gain * noise,
            velocity_variance - velocity_gain * covariance,
        ]
    )


def detector_variance(boxes: Doubles) -> Doubles:
    variance: Doubles = np.square(boxes.take(_SIDE_OF_AXIS, 1) * _DETECTOR_NOISE)
    return variance


def _areas(boxes: Doubles) -> Doubles:
    return boxes[:, 2:3] * boxes[:, 3:]
