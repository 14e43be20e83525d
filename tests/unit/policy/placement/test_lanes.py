from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualplane.policy.placement.lanes import (
    CapacityLearner,
    LaneBalancer,
    LaneCapacity,
    LaneConnection,
    nic_capacity,
    total_capacity,
)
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
    assert total_capacity([lane("eth1", 2, "learned"), lane("eth1", 3, "learned")]) == 5
    assert total_capacity([lane("eth1", 10), lane("lo", None, None)]) == float("inf")
