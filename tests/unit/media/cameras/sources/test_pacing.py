import math

import numpy as np
import pytest

from dualplane.media.cameras.sources.pacing import PlayoutClock


def play(arrivals_s, stamps_s=None, burst_s=0.0):
    """When each packet is handed out. They are a tenth of a second apart, unless their stamps are given."""
    clock, steps_s, played_s = PlayoutClock(burst_s), [], []
    stamps_s = np.arange(len(arrivals_s)) / 10 if stamps_s is None else stamps_s
    for number, arrived_s in enumerate(arrivals_s):
        while len(steps_s) < len(arrivals_s) and arrivals_s[len(steps_s)] <= max([arrived_s, *played_s[-1:]]):
            steps_s.append(clock.arrive(stamps_s[len(steps_s)], arrivals_s[len(steps_s)]))
        played_s.append(clock.due_s(steps_s[number], arrived_s))
    return np.array(played_s)


@pytest.mark.parametrize(("segment_s", "known_s"), [(2, 0), (4, 0), (10, 10)])
def test_segments_are_played_evenly(segment_s, known_s):
    arrivals_s = np.arange(600) // (10 * segment_s) * segment_s
    assert np.diff(play(arrivals_s, burst_s=known_s)) == pytest.approx(0.1)


@pytest.mark.parametrize("stamps_s", [None, [None] * 90, [7.0] * 90, [*np.arange(45) / 10, *np.arange(45) / 10 + 500]])
def test_a_steady_camera_is_not_delayed_whatever_its_stamps_do(stamps_s):
    arrivals_s = np.arange(90) / 10
    assert play(arrivals_s, stamps_s) == pytest.approx(arrivals_s)


def test_what_a_server_sends_from_before_the_connection_is_caught_up_with():
    arrivals_s = np.maximum(np.arange(400) / 10 - 6, 0)
    played_s = play(arrivals_s)
    assert np.diff(played_s).min() > 0.04
    assert played_s[-1] - arrivals_s[-1] < 0.5


def test_a_stall_loses_no_time_between_frames_and_leaves_no_delay():
    arrivals_s = np.arange(900) / 10
    arrivals_s[100:130] = 13
    played_s = play(arrivals_s)
    assert np.diff(played_s[100:200]) == pytest.approx(0.1)
    assert played_s[-1] - arrivals_s[-1] < 0.5


def test_stamps_that_run_fast_build_no_lasting_delay():
    arrivals_s = np.arange(900) / 15
    assert (play(arrivals_s) - arrivals_s).max() < 3


def test_a_recording_is_never_hurried():
    assert np.diff(play(np.zeros(300), burst_s=math.inf)) == pytest.approx(0.1)
