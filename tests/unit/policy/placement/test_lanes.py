from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualplane.policy.placement.lane_balancing import LaneBalancer, LaneConnection
from dualplane.policy.placement.lane_learning import ByteCounts, CapacityLearner, SpeedTest, read_speed_test
from dualplane.policy.placement.lanes import LaneCapacity, nic_capacity, slow_lanes, total_capacity
from dualplane.schemas.control.heartbeat import Bond, LaneReport, Nic

MB = 1e6


def placed(capacities, rates):
    carried = {}
    for key, rate in enumerate(rates):
        carried[key] = (LaneBalancer(capacities, carried).best(rate), rate)
    return carried


def even_out(capacities, carried):
    """Returns how many shifts it took."""
    for shifts in range(200):
        key = next(LaneBalancer(capacities, carried).misplaced(list(carried)), None)
        if key is None:
            return shifts
        rate = carried.pop(key)[1]
        carried[key] = (LaneBalancer(capacities, carried).best(rate), rate)
    raise AssertionError("it never settles")


def by_lane(carried):
    return [sum(rate for place, rate in carried.values() if place.lane == lane) for lane in (0, 1)]


def test_lanes_are_filled_by_bytes_in_proportion_to_their_capacity():
    assert by_lane(placed({0: LaneCapacity(None, 1), 1: LaneCapacity(None, 1)}, [3 * MB, MB, MB, MB])) == [
        3 * MB,
        3 * MB,
    ]
    assert by_lane(placed({0: LaneCapacity(30 * MB, 1), 1: LaneCapacity(10 * MB, 4)}, [MB] * 8)) == [6 * MB, 2 * MB]


def test_a_lanes_connections_are_used_alike():
    carried = placed({0: LaneCapacity(None, 4)}, [MB] * 8)
    assert Counter(place for place, _ in carried.values()) == {LaneConnection(0, number): 2 for number in range(4)}


def test_streams_return_to_a_lane_that_is_back_unless_they_are_trifles():
    both = {0: LaneCapacity(None, 1), 1: LaneCapacity(None, 1)}
    carried = placed({0: both[0]}, [MB] * 10)
    assert (even_out(both, carried), by_lane(carried)) == (5, [5 * MB, 5 * MB])
    assert even_out(both, placed({0: both[0]}, [1000] * 10)) == 0


def test_nothing_shifts_onto_a_full_lane_or_within_it():
    carried = placed({0: LaneCapacity(None, 1)}, [MB] * 10)
    assert even_out({0: LaneCapacity(None, 4, is_full=True), 1: LaneCapacity(None, 1, is_full=True)}, carried) == 0


@given(
    st.lists(st.builds(LaneCapacity, st.floats(MB, 100 * MB), st.integers(1, 4)), min_size=1, max_size=3),
    st.lists(st.floats(0, 10 * MB), max_size=20),
)
def test_evening_out_comes_to_rest(capacities, rates):
    assert even_out(dict(enumerate(capacities)), placed({0: capacities[0]}, rates)) <= 3 * len(rates)


@pytest.mark.parametrize(
    ("mode", "policy", "connections", "mbps"),
    [
        ("802.3ad", "layer2", 8, 1000),
        ("802.3ad", "layer3+4", 1, 1000),
        ("802.3ad", "layer3+4", 2, 1500),
        ("balance-rr", "layer2", 1, 2000),
    ],
)
def test_a_bond_counts_for_the_members_that_the_connections_reach(mode, policy, connections, mbps):
    nic = Nic(name="bond0", mbps=2000, bond=Bond(mode=mode, hash_policy=policy, members=("a", "b")))
    assert nic_capacity(nic, connections) == mbps * MB / 8


def test_a_capacity_is_learned_only_from_a_queue_and_is_raised_and_forgotten():
    learner = CapacityLearner()

    def after(times, delay_s=0.0, meanwhile=0.0, carried=0.0, now_s=0.0):
        for _ in range(times):
            learner.note(delay_s=delay_s, meanwhile_bytes_per_s=meanwhile, carried_bytes_per_s=carried, now_s=now_s)
        return learner.bytes_per_s

    assert after(9, delay_s=0.001, meanwhile=MB, carried=MB) is None
    assert after(1, delay_s=0.2, meanwhile=2 * MB) is None
    assert after(1, delay_s=0.2, meanwhile=2 * MB) == 2 * MB
    assert after(9, carried=MB) == 2 * MB
    assert after(3, carried=3 * MB) == 3 * MB
    assert after(1, now_s=601) is None


def test_lanes_through_one_interface_count_it_once():
    def lane(interface, capacity, source="nic", up=True):
        about = {"interface": interface, "capacity_bytes_per_s": capacity, "capacity_from": source, "up": up}
        return LaneReport(broker="b", address="a", **about)

    lanes = [lane("eth1", 100), lane("eth1", 100), lane("eth2", 100), lane("eth3", 100, up=False)]
    assert total_capacity(lanes) == 188
    learned = [lane("eth1", 2, "learned"), lane("eth1", 3, "learned")]
    assert total_capacity(learned) == 3
    assert total_capacity([each.model_copy(update={"received_bytes_per_s": 2}) for each in learned]) == 4
    assert total_capacity([lane("eth1", 10), lane("lo", None, None)]) == float("inf")


def test_a_lane_whose_word_is_untried_does_not_take_all_from_one_that_was_found_out():
    found_out, untried = LaneCapacity(100 * MB, 1, is_learned=True), LaneCapacity(1250 * MB, 1)
    assert by_lane(placed({0: found_out, 1: untried}, [MB] * 12)) == [6 * MB, 6 * MB]
    proven = untried._replace(shown_bytes_per_s=200 * MB)
    assert by_lane(placed({0: found_out, 1: proven}, [MB] * 12)) == [4 * MB, 8 * MB]


SIZE = 128_000


def counts(arrived_by, *, every_s=0.002, others_bytes_per_s=0.0):
    times = [step * every_s for step in range(500)]
    return [ByteCounts(at, own := min(SIZE, arrived_by(at)), own + others_bytes_per_s * at) for at in times]


def test_a_message_that_trickles_shows_the_links_speed_however_late_it_starts():
    trickling = counts(lambda at: max(at - 0.3, 0) * MB, others_bytes_per_s=MB)
    assert read_speed_test(trickling, SIZE, 0.001) == (pytest.approx(2 * MB), True)


@pytest.mark.parametrize(
    ("read", "round_trip_s"),
    [
        pytest.param(counts(lambda at: at * 100 * MB), 0.001, id="a fast link"),
        pytest.param(counts(lambda at: at // 0.1 * 60_000), 0.001, id="a busy broker"),
        pytest.param(counts(lambda at: at * MB, every_s=0.06), 0.001, id="a stalled reader"),
        pytest.param(counts(lambda at: 14_000 * (2 ** (at / 0.05) - 1)), 0.05, id="slow start"),
    ],
)
def test_nothing_else_that_delays_a_message_is_taken_for_the_links_limit(read, round_trip_s):
    assert not read_speed_test(read, SIZE, round_trip_s).is_limit


class Link:
    """Drives a learner second by second."""

    def __init__(self, stated, real):
        self.learner, self.real, self.now_s, self.tests = CapacityLearner(stated), real, 0, 0

    def after(self, seconds, offered=0.0, stall_s=0.0):
        for _ in range(seconds):
            self.now_s += 1
            delay_s, carried = 1.0 if offered > self.real else stall_s, min(offered, self.real)
            rates = {"meanwhile_bytes_per_s": carried, "carried_bytes_per_s": carried}
            self.learner.note(delay_s=delay_s, now_s=self.now_s, **rates)
            if self.learner.is_test_due(self.now_s):
                self.tests += 1
                self.learner.note_test(SpeedTest(min(self.real, 50 * MB), self.real < 20 * MB), self.now_s)
        return self.learner.bytes_per_s


@pytest.mark.parametrize("stated", [None, 12 * MB, 1250 * MB])
def test_a_slow_lane_is_found_out_before_it_carries_anything(stated):
    assert Link(stated, real=MB).after(2) == MB


@pytest.mark.parametrize(("offered", "within_s"), [(3 * MB, 4), (MB / 2, 35)])
def test_a_link_that_degrades_is_found_out_and_believed_again_even_if_it_is_left_idle(offered, within_s):
    link = Link(stated=125 * MB, real=118 * MB)
    assert link.after(100, offered) is None
    link.real = MB
    assert link.after(within_s, offered) == MB
    link.real = 118 * MB
    assert link.after(60) is None


def test_a_link_too_fast_to_test_is_learned_when_it_is_full_and_later_tests_leave_that():
    link = Link(stated=1250 * MB, real=118 * MB)
    assert (link.after(10), link.after(3, offered=200 * MB), link.after(300, offered=MB)) == (None, 118 * MB, 118 * MB)


def test_a_lane_counts_for_more_than_it_states_only_once_it_has_carried_more():
    link = Link(stated=MB, real=10 * MB)
    assert (link.after(100), link.after(5, offered=3 * MB)) == (None, 3 * MB)


def test_pings_that_wait_for_a_processor_change_no_capacity_and_are_hardly_a_delay():
    link = Link(stated=125 * MB, real=118 * MB)
    link.after(1)
    assert link.after(100, offered=MB, stall_s=0.5) is None
    assert link.learner.delay_s < 0.02
    assert link.tests <= 21


def test_the_queue_in_a_switch_counts_as_delay_though_it_holds_up_both_pings():
    learner = CapacityLearner(stated=MB)
    learner.note(delay_s=0.0, waited_s=0.2, meanwhile_bytes_per_s=0.95 * MB, carried_bytes_per_s=0.95 * MB, now_s=0)
    assert (learner.delay_s, learner.is_full(1)) == (0.2, True)


@pytest.mark.parametrize(("stated", "real"), [(125 * MB, 118 * MB), (10 * MB, 9.5 * MB)])
def test_an_idle_lane_that_is_as_fast_as_it_states_is_tested_once(stated, real):
    link = Link(stated, real)
    assert (link.after(1000), link.tests) == (None, 1)


@pytest.mark.parametrize("unclear", [None, SpeedTest(MB, is_limit=False)])
def test_tests_that_show_nothing_are_repeated_ever_more_rarely(unclear):
    learner, tested_s = CapacityLearner(stated=1250 * MB), []
    for now_s in range(200):
        if learner.is_test_due(now_s):
            tested_s.append(now_s)
            learner.note_test(unclear, now_s)
    assert (tested_s, learner.bytes_per_s) == ([0, 1, 2, 3, 5, 9, 17, 33, 65, 129], None)


def test_only_a_lane_far_below_what_it_states_is_a_problem():
    def problems(found, stated):
        about = {"capacity_bytes_per_s": found, "capacity_from": "learned", "stated_bytes_per_s": stated}
        return list(slow_lanes([LaneReport(broker="b", address="a", **about)]))

    [problem] = problems(11.8 * MB, 125 * MB)
    assert problem.startswith("the lane to a carries about 94 Mbit/s of the 1000 that it states; check the link")
    assert problems(80 * MB, 125 * MB) == problems(MB, None) == []
