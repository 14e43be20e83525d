"""What the migrator does before a worker's measured load shows any trouble."""

import pytest

from dualplane.policy.migration.rebalancing import Rebalancer
from dualplane.schemas.control.heartbeat import LaneReport
from tests.support.fakes.cluster import FakeCluster


class Site:
    """Each worker can do 100 frames/s, and its link can carry 100."""

    def __init__(self, declared_fps=None, **streams_by_worker):
        self.fake, self.rebalancer = FakeCluster(), Rebalancer()
        self.fake.member("migrator", "m")
        for worker, count in streams_by_worker.items():
            names = [f"t/{worker}{number}" for number in range(count)]
            for name in names:
                self.fake.stream(name, fps=declared_fps)
            self.fake.worker(worker, 0.01, running=names)
            self.report(worker, lanes=[LaneReport(broker="b", address="b", capacity_bytes_per_s=1e6 / 0.94)])
        self.fake.schedule()

    def report(self, worker, **fields):
        self.fake.beating[worker] = self.fake.beating[worker].model_copy(update=fields)

    def send(self, fps_of):
        for worker, heartbeat in self.fake.beating.items():
            rates = ((each, fps_of(each.stream)) for each in heartbeat.streams)
            reports = [each.model_copy(update={"fps": fps, "bytes_per_s": 1e4 * fps}) for each, fps in rates]
            self.report(worker, streams=reports)

    def first_moves(self, within_s, step_s=0.5):
        for _ in range(round(within_s / step_s)):
            self.fake.wait(step_s)
            if moves := self.rebalancer.plan(self.fake.records, self.fake.membership, (), self.fake.now_s):
                return moves
        return []


def steady(fps=10, **streams_by_worker):
    site = Site(**streams_by_worker)
    site.send(lambda _: fps)
    assert site.first_moves(within_s=10) == []
    return site


@pytest.mark.parametrize(("awake", "is_parted"), [(("a0", "a1", "a2", "a3"), True), (("a0", "a1", "b0", "b1"), False)])
def test_streams_that_woke_together_on_one_worker_are_parted_while_they_sleep(awake, is_parted):
    site = Site(a=4, b=4)
    site.send(lambda stream: 24 * stream.endswith(awake))
    site.first_moves(within_s=0.5)
    site.send(lambda _: 0)
    moves = site.first_moves(within_s=10)
    assert bool(moves) == is_parted
    assert all(move.source == "a" and "when its streams wake together" in move.reason for move in moves)


def test_a_rising_rate_moves_a_stream_while_the_worker_still_has_room():
    site = steady(a=5, b=5)
    site.send(lambda stream: 14 if stream.startswith("t/a") else 10)
    assert {move.source for move in site.first_moves(within_s=0.5)} == {"a"}


def test_a_rate_is_not_expected_to_rise_past_what_the_stream_declares():
    site = steady(declared_fps=14, a=5, b=5)
    site.send(lambda stream: 14 if stream.startswith("t/a") else 10)
    assert site.first_moves(within_s=2) == []


@pytest.mark.parametrize(("waits_s", "resource"), [((0.4, 0.0), "compute"), ((0.0, 0.2), "link")])
def test_a_growing_delay_moves_a_stream_at_once_from_a_worker_that_seems_half_full(waits_s, resource):
    site = steady(a=5, b=5)
    site.report("a", waits_s=waits_s)
    assert f"a's {resource} was at 1" in site.first_moves(within_s=0.5)[0].reason


def test_a_long_delay_that_does_not_grow_moves_nothing():
    site = Site(a=5, b=5)
    site.send(lambda _: 10)
    site.report("a", waits_s=(0.6, 0.6))
    assert site.first_moves(within_s=10) == []


def test_a_delay_on_a_nearly_idle_worker_is_not_put_down_to_its_load():
    site = steady(fps=4, a=5, b=5)
    site.report("a", waits_s=(0.9, 0.9))
    assert site.first_moves(within_s=10) == []


def test_a_device_that_has_slowed_loses_streams_before_its_models_times_show_it():
    site = steady(a=5, b=5)
    site.report("a", slowdown=2.05)
    assert "a's compute was at 100%" in site.first_moves(within_s=0.5)[0].reason


def test_nothing_moves_onto_a_link_whose_frames_already_wait():
    site = steady(a=5, b=5)
    site.report("a", slowdown=2.05)
    site.report("b", lanes=[site.fake.beating["b"].lanes[0].model_copy(update={"delay_s": 0.5})])
    assert site.first_moves(within_s=10) == []


@pytest.mark.parametrize(("fps", "moves"), [(2, True), (7, False)])
def test_frames_that_are_long_on_their_way_keep_streams_off_a_worker_only_if_its_link_is_busy(fps, moves):
    site = Site(a=5, b=5)
    site.send(lambda stream: 19 if stream.startswith("t/a") else fps)
    site.report("b", waits_s=(0.0, 0.25))
    assert bool(site.first_moves(within_s=10)) == moves


def test_with_no_room_anywhere_only_a_wide_difference_moves_a_stream():
    site = Site(a=12, b=12)
    site.send(lambda stream: 11 if stream.startswith("t/a") else 9.5)
    assert site.first_moves(within_s=10) == []
    site.send(lambda stream: 20 if stream.startswith("t/a") else 9.5)
    assert site.first_moves(within_s=10)


def test_a_stream_that_is_still_behind_from_its_last_move_stays():
    site = steady(a=5, b=5)
    behind = [each.model_copy(update={"latency_ms": (3000, 4000)}) for each in site.fake.beating["a"].streams]
    site.report("a", slowdown=2.05, streams=behind)
    for report in behind[1:]:
        site.rebalancer.note_move(report.stream, site.fake.now_s - 10)
    assert [move.stream for move in site.first_moves(within_s=0.5)] == ["t/a0"]
