import pytest

from dualplane.policy.cluster.diagnosis import problems_of, warnings_of
from dualplane.schemas.control.checkup import DeviceCheck, LaneCheck, ServiceCheck
from dualplane.schemas.control.heartbeat import Bond, Nic


def worker(nic=None, lane=None, **fields):
    lanes = [LaneCheck(broker="b", address="amqp://b:5672", nic=nic or Nic(name="eth1"), **(lane or {}))]
    return ServiceCheck(role="worker", name="w", host="box", management=Nic(name="eth0"), lanes=lanes, **fields)


def bond(mode, policy="layer2"):
    return Nic(name="bond0", bond=Bond(mode=mode, hash_policy=policy, members=("eth1", "eth2")))


@pytest.mark.parametrize(
    ("check", "words"),
    [
        (worker(), None),
        (worker(Nic(name="eth0")), "both planes use eth0"),
        (worker(Nic(name="vlan7", rides_on=("eth0",))), "both planes use eth0"),
        (worker(bond("802.3ad")), "set xmit_hash_policy layer3+4"),
        (worker(bond("802.3ad", "layer3+4")), "connections=8"),
        (worker(bond("802.3ad", "layer3+4"), {"connections": 8}), None),
        (worker(bond("active-backup")), "adds no bandwidth"),
        (worker(skew_s=-2.0, round_trip_s=0.001), "2.0 s behind"),
        (worker(skew_s=0.3, round_trip_s=0.6), None),
        (worker(lane={"capacity_bytes_per_s": 125e6, "tested_receive_bytes_per_s": 12e6}), "1000 Mbit/s, but got"),
        (worker(lane={"capacity_bytes_per_s": 1250e6, "tested_receive_bytes_per_s": 100e6}), None),
    ],
)
def test_warnings(check, words):
    assert [words in str(each) for each in warnings_of([check, check])] == ([True] if words else [])
    assert problems_of([check]) == []


@pytest.mark.parametrize(
    ("check", "words"),
    [
        (worker(answered=False), "did not answer"),
        (worker(lane={"up": False, "reason": "no route"}), "is down: no route"),
        (worker(devices=[DeviceCheck(id="cuda:0", name="card", failure="gone")]), "cuda:0 cannot run a model: gone"),
    ],
)
def test_problems(check, words):
    [problem] = problems_of([check])
    assert (problem.subject, words in problem.message) == ("worker w", True)
