import socket
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.watching.arms import READERS
from benchmarks.watching.detector import OverlapTracker
from benchmarks.watching.events import certain
from benchmarks.watching.figures import FrameAnswer, Turn, describe, most_held, next_count, ratios
from benchmarks.watching.footage import BUSY, unread_s
from benchmarks.watching.pictures import Pair, picture_figures
from benchmarks.watching.plain_loop import LumaGate
from dualplane.schemas.wire.results import Event
from tests.support.waiting import until


@pytest.mark.parametrize("guess", [1, 5, 6, 30])
@pytest.mark.parametrize("limit", [0, 1, 5, 17])
def test_the_search_ends_at_the_most_cameras_that_are_held(limit, guess):
    shares = {}
    while count := next_count(shares, guess):
        assert count not in shares
        shares[count] = 0.98 if count <= limit else 0.97
    assert most_held(shares) == limit
    assert limit + 1 in shares
    assert len(shares) <= 10


def test_frames_that_are_late_or_never_sent_count_against_an_arm():
    too_many = [FrameAnswer(0, n / 10, True, 0) for n in range(20)]
    half_late = [FrameAnswer(1, n / 5, True, 0, delay_s=n % 2 * 3) for n in range(10)]
    turn = Turn(2.0, Counter(), too_many + half_late)
    assert turn.answered_share(cameras=4) == 0.5
    assert turn.answered_share(cameras=4, within_s=1) == 0.375


def test_the_cost_of_pictures_is_scaled_to_one_in_a_turn_and_does_not_depend_on_the_machines_speed():
    def turn(pictures, slowness):
        return Turn(10.0, Counter({READERS: 4.0 * slowness, "worker": (4.0 + 0.008 * pictures) * slowness}))

    figures = picture_figures([Pair(turn(1, 1.15), turn(0, 1), 1)], [Pair(turn(200, 0.9), turn(0, 1.1), 200)])
    assert figures["pictures_cost"] == 0.001
    assert [figures["pictures"][key]["value"] for key in ("scaled_percent", "direct_percent")] == [0.1, 0.1]
    assert figures["pictures"]["direct_percent_with_drift"]["value"] == 15.115
    assert figures["pictures"]["cpu_ms_a_picture"] == 8


def test_a_ratio_is_a_peers_time_over_that_of_all_the_clusters_processes():
    cluster = [Turn(10.0, Counter(worker=used_s, rabbitmq=1.0)) for used_s in (3.0, 5.0)]
    arms = {"dualplane_busy": describe(cluster, 4), "plain_loop_busy": describe([Turn(10.0, Counter(loop=4.0))], 4)}
    assert arms["dualplane_busy"]["cores_by_process"] == {"worker": 0.4, "rabbitmq": 0.1}
    assert ratios(arms) == {"vs_plain_loop_busy": 0.8}


def test_only_events_that_every_sampling_finds_are_asked_for():
    enter, leave = Event(type="enter", zone="door"), Event(type="leave", zone="door")
    samplings = [[(1.0, enter), (5.0, leave)], [(1.1, enter), (5.1, leave)], [(1.2, enter), (9.0, leave)]]
    assert certain(samplings) == [(1.0, enter)]


def test_the_plain_loops_gate_ignores_noise_and_light_but_not_a_small_object():
    gate, noise, passed = LumaGate(), np.random.default_rng(0), []
    for number in range(40):
        luma = noise.integers(50, 62, (234, 416), np.uint8) + np.uint8(20 * (number >= 10))
        luma[100:116, 200:210] += np.uint8(60 * (number >= 38))
        passed += [number] if gate.passes(luma, number / 5) else []
    assert passed == [0, 1, 2, 3, 28, 38, 39]


def test_the_peers_tracker_keeps_ids_through_a_missed_frame():
    tracker = OverlapTracker()
    assert tracker.update([(0, [0, 0, 10, 10]), (2, [50, 50, 10, 10])]) == [(0, 0), (1, 2)]
    assert tracker.update([]) == []
    assert tracker.update([(2, [52, 50, 10, 10]), (0, [200, 0, 10, 10])]) == [(1, 2), (2, 0)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_video_that_a_reader_has_not_taken_is_noticed():
    scene = BUSY._replace(kbit_s=8)
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        server = SimpleNamespace(port=listener.getsockname()[1])
        with listener.accept()[0] as camera:
            assert unread_s(server, scene) == [0]
            camera.sendall(bytes(3000))
            until(lambda: unread_s(server, scene) == [3])
