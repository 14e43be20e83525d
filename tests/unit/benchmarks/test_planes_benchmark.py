from benchmarks.flooding.bursts import Outcome, Trial, figures_of, is_shed, moved_s
from benchmarks.flooding.commands import p99_ratio
from dualplane.client import Result
from tests.support.clusters.traffic import Arrival


def arrival(sent_s, seen_s, worker="a", status="ok"):
    return Arrival(Result(stream="default/s", run="r", seq=0, status=status, worker=worker), sent_s, seen_s)


def test_a_frame_that_ran_after_its_deadline_counts_as_shed():
    arrivals = [arrival(0, 0.9), arrival(0, 1.1), arrival(0, 0.1, status="dropped")]
    assert [is_shed(each) for each in arrivals] == [False, True, True]


def test_a_worker_is_left_once_another_has_run_a_frame_of_each_of_its_streams():
    moved = [arrival(0, 1, "b"), arrival(10, 11), arrival(11, 12, "b", "late"), arrival(12, 13, "b")]
    assert moved_s([moved], "a", fault_s=10, until_s=30) == 3
    assert moved_s([moved, [arrival(10, 11)]], "a", fault_s=10, until_s=30) == 20


def test_the_arms_are_compared_seed_by_seed_and_a_trial_that_never_recovers_counts():
    def trial(shed, has_recovered=True):
        return Trial(Outcome(100, shed, 1.0, 2.0, True, 100), Outcome(100, shed, 1.0, 20.0, has_recovered, 100), 0, 0)

    figures = figures_of({1: [trial(10), trial(100, has_recovered=False)], 2: [trial(5), trial(95)]})
    assert (figures["shed_one_plane"]["value"], figures["shed_two_planes"]["value"]) == (110, 100)
    assert figures["shed_saved_by_second_plane"] == {"value": 10, "low": 10, "high": 10, "trials": 2}
    assert (figures["unrecovered_one_plane"], figures["unrecovered_two_planes"]) == (1, 0)


def test_one_round_with_a_stall_shows_in_the_p99_and_widens_its_interval():
    quiet, stalled = [1.0] * 100, [1.0] * 90 + [5.0] * 10
    assert p99_ratio([quiet] * 4, [quiet] * 3 + [stalled]) == {"value": 5, "low": 1, "high": 5, "trials": 4}
