import pytest

from dualplane.gateway.health.disks import disk_problems, merge_reports
from dualplane.schemas.api.causes import DISK_FILLING, DISK_FULL
from dualplane.schemas.control.heartbeat import RABBITMQ, DiskReport

MB, GB, TB = 2**20, 2**30, 2**40


def report(free, total=200 * MB, *, id="a", user="gateway"):
    return DiskReport(id=id, user=user, path=f"/{user}", free_bytes=free, total_bytes=total)


def node(free, reserve=2 * GB, name="rabbit@one"):
    return DiskReport(id=name, user=RABBITMQ, path=name, free_bytes=free, reserve_bytes=reserve)


def problems(reports, nodes=()):
    return disk_problems(merge_reports([("box", each) for each in reports], nodes))


@pytest.mark.parametrize(
    ("total", "free", "causes"),
    [
        (200 * MB, 190 * MB, []),
        (200 * MB, 20 * MB, [DISK_FILLING]),
        (200 * MB, 10 * MB, [DISK_FULL]),
        (16 * GB, 2 * GB, []),
        (250 * GB, 30 * GB, []),
        (250 * GB, 4 * GB, [DISK_FILLING]),
        (250 * GB, 200 * MB, [DISK_FULL]),
        (20 * TB, 1 * TB, []),
        (20 * TB, 300 * GB, [DISK_FILLING]),
        (20 * TB, 0, [DISK_FULL]),
    ],
)
def test_the_thresholds_suit_the_size(total, free, causes):
    assert [each.cause for each in problems([report(free, total)])] == causes


def test_a_disk_is_one_problem_however_many_use_it_and_the_first_reading_counts():
    shared = [report(0), report(90 * MB, user="worker"), report(0, user="worker"), report(0, user=RABBITMQ)]
    full, filling = problems([*shared, report(30 * MB, id="b", user="ingest")], [node(150 * MB, 16 * MB)])
    assert str(full) == (
        "disk of /gateway on box: the disk is full, with 0 MiB free of 200 MiB, which stops the writes of gateway, "
        "RabbitMQ and worker; make room on it until 50 MiB are free, and the cluster goes on by itself"
    )
    assert (filling.subject, filling.cause) == ("disk of /ingest on box", DISK_FILLING)


@pytest.mark.parametrize(("free", "causes"), [(5 * GB, []), (3 * GB, [DISK_FILLING]), (GB, [DISK_FULL])])
def test_the_reserve_of_rabbitmq_counts_on_a_shared_disk_and_on_its_own(free, causes):
    shared = problems([report(free, 100 * GB)], [node(free + MB)])
    own = problems([report(50 * GB, 100 * GB)], [node(free), node(20 * GB, name="rabbit@two")])
    assert [(each.subject, each.cause) for each in shared] == [("disk of /gateway on box", each) for each in causes]
    assert [(each.subject, each.cause) for each in own] == [("disk of rabbit@one on RabbitMQ", each) for each in causes]


def test_the_full_disk_of_a_worker_stops_no_change():
    disks = merge_reports([("box", report(0)), ("other", report(0, id="b", user="worker"))])
    assert [each.stops_changes for each in disks] == [True, False]
