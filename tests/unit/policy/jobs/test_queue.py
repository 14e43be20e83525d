"""The job queue: its order, its choice of GPU, and backfill."""

import random
from collections import Counter
from collections.abc import Iterator

import pytest

from dualplane.policy.jobs.backfill import Booking, QueuePass
from dualplane.policy.jobs.hosts import ClusterState, Host
from dualplane.policy.jobs.queue import PATIENCE_S, Needs, QueuedJob, Rules, expected_end_s, in_order
from dualplane.policy.tenancy.guarantees import CPU

HOUR_S = 3600.0
FAST, SLOW = Host("fast", "fast", 4), Host("slow", "slow", 4)
SEEDS = range(40)


def job(name: str, gpus: int, hours: float, slow_hours: float | None = None, **rest: object) -> QueuedJob:
    run_s = {"fast": hours * HOUR_S} | ({} if slow_hours is None else {"slow": slow_hours * HOUR_S})
    return QueuedJob(name, 0.0, run_s, Needs(gpus))._replace(**rest)


def cluster_with(hosts: list[Host], **running: list[QueuedJob]) -> ClusterState:
    cluster = ClusterState(hosts)
    for host, jobs in running.items():
        for each in jobs:
            cluster.occupy(each, host, 0.0)
    return cluster


def starts(cluster: ClusterState, queue: list[QueuedJob], now_s: float, **rules: int) -> list[Booking]:
    return list(QueuePass(cluster, now_s, Rules(**rules)).starts(queue))


def forecast(cluster: ClusterState, queue: list[QueuedJob], now_s: float) -> dict[str, Booking]:
    return QueuePass(cluster, now_s, Rules()).forecast(queue)


def started(cluster: ClusterState, queue: list[QueuedJob], now_s: float = 0.0, **rules: int) -> dict[str, str]:
    return {booking.job.id: booking.host.name for booking in starts(cluster, queue, now_s, **rules)}


def test_less_gpu_time_goes_first_until_the_other_has_waited_long_enough():
    large = job("large", 4, 1000)
    queue = [large, job("soon", 1, 1, submit_s=HOUR_S), job("late", 1, 0.001, submit_s=PATIENCE_S)]
    assert [each.id for each in in_order(queue)] == ["soon", "large", "late"]


def test_priority_moves_a_job_only_among_its_tenants_places():
    queue = [job("a1", 1, 1, tenant="a"), job("b", 1, 2, tenant="b"), job("a2", 1, 3, tenant="a", priority=9)]
    assert [each.id for each in in_order(queue)] == ["a2", "b", "a1"]


def test_a_job_waits_briefly_for_a_fast_gpu_but_not_for_long():
    queue = [job("new", 4, 10, 50)]
    assert started(cluster_with([FAST, SLOW], fast=[job("old", 4, 0.1)]), queue) == {}
    assert started(cluster_with([FAST, SLOW], fast=[job("old", 4, 500)]), queue) == {"new": "slow"}


def test_a_job_waits_for_a_fast_gpu_only_if_its_interval_says_that_it_may_run_long():
    def starts_now(**interval: float) -> bool:
        cluster = cluster_with([FAST, SLOW], fast=[job("old", 4, 3)])
        return bool(started(cluster, [job("new", 4, 1, 5, **interval)]))

    assert starts_now(low=0.9, high=1.1)
    assert not starts_now(low=0.9, high=30)


def test_a_job_never_waits_for_longer_than_the_fast_gpu_is_likely_to_save():
    assert started(cluster_with([FAST, SLOW], fast=[job("old", 4, 4.1)]), [job("new", 4, 1, 5, high=1e6)])


def test_a_job_stops_waiting_for_a_gpu_that_always_seems_about_to_be_free():
    queue = [job("new", 4, 1, 5)]
    for now_h, placed in ((0, {}), (4, {"new": "slow"})):
        assert started(cluster_with([FAST, SLOW], fast=[job("old", 4, now_h + 0.01)]), queue, now_h * HOUR_S) == placed


def test_a_job_that_may_run_long_goes_behind_one_that_is_sure_to_be_short():
    assert [each.id for each in in_order([job("unsure", 1, 1, high=50), job("sure", 1, 2)])] == ["sure", "unsure"]


def test_a_scarce_fast_gpu_is_left_to_the_job_that_gains_most():
    indifferent, eager = job("indifferent", 1, 1, 1.3), job("eager", 1, 1, 8)
    wide = [Host("fast", "fast", 100), Host("slow", "slow", 100)]
    assert started(ClusterState(wide), [indifferent]) == {"indifferent": "fast"}
    busy = cluster_with(wide, fast=[job("x", 98, 99, 400)], slow=[job("y", 98, 99, 400)])
    assert started(busy, [indifferent, eager]) == {"indifferent": "slow", "eager": "fast"}


def test_backfill_takes_what_ends_in_time_or_is_spare():
    cluster = cluster_with([Host("fast", "fast", 8)], fast=[job("old", 4, 2)])
    queue = [job("wide", 7, 1), job("spare", 1, 9), job("too-long", 1, 9), job("short", 3, 1)]
    assert set(started(cluster, queue)) == {"spare", "short"}


def test_backfill_looks_only_so_deep():
    queue = [job("wide-1", 4, 1), job("wide-2", 4, 1), job("short", 1, 1)]
    assert started(cluster_with([FAST], fast=[job("old", 1, 2)]), queue, depth=2) == {}
    assert started(cluster_with([FAST], fast=[job("old", 1, 2)]), queue, depth=3) == {"short": "fast"}


def test_a_job_that_the_caller_holds_back_reserves_nothing():
    held = Counter[str]()
    queue = [*(job(f"a{number}", 2, 1, tenant="a") for number in range(100)), job("b", 2, 9, tenant="b")]
    names = []
    pass_ = QueuePass(ClusterState([FAST]), 0.0, Rules(), lambda job, _: held[job.tenant] + job.needs.gpus <= 2)
    for booking in pass_.starts(queue):
        held[booking.job.tenant] += booking.job.needs.gpus
        names.append(booking.job.id)
    assert names == ["a0", "b"]


def test_a_job_without_gpus_runs_on_any_host_with_cores_to_spare():
    cluster = ClusterState([Host("fast", "fast", 4, millicores=2000), Host("plain", CPU, 0, millicores=2000)])
    queue = [QueuedJob(name, 0.0, {CPU: HOUR_S}, Needs(millicores=1500)) for name in "abc"]
    assert started(cluster, queue) == {"a": "plain", "b": "fast"}
    assert forecast(cluster, queue[2:], 0.0)["c"].start_s == HOUR_S


def test_a_job_predicted_to_take_no_time_still_holds_its_gpus():
    assert list(started(ClusterState([FAST]), [job("a", 3, 0), job("b", 3, 0), job("c", 1, 0), job("d", 1, 0)])) == [
        "a",
        "c",
    ]


def test_waiting_jobs_are_forecast_one_behind_the_other():
    queue = [job("a", 4, 1), job("too-wide", 5, 1), job("b", 2, 3), job("c", 2, 1)]
    bookings = forecast(cluster_with([FAST], fast=[job("old", 4, 2)]), queue, 0.0)
    hours = {name: (booking.start_s / HOUR_S, booking.end_s / HOUR_S) for name, booking in bookings.items()}
    assert hours == {"a": (2, 3), "b": (3, 6), "c": (3, 4)}


@pytest.mark.parametrize(("now_s", "end_s"), [(5, 10), (10, 20), (19, 20), (20, 40), (100, 160)])
def test_a_prediction_doubles_when_it_is_outlived(now_s, end_s):
    assert expected_end_s(0, 10, now_s) == end_s


def test_an_outlived_prediction_ends_in_the_future_however_it_is_rounded():
    rng = random.Random(0)
    for _ in range(200):
        started_s, run_s = rng.uniform(0, 2e9), rng.uniform(1, 1e4)
        for now_s in (started_s + run_s, started_s + 2 * run_s):
            assert expected_end_s(started_s, run_s, now_s) > now_s


class RandomCluster:
    """Random hosts and jobs, in a cluster state that is built anew for each round, as the scheduler builds it."""

    def __init__(self, seed: int, error: float, step_s: float = HOUR_S) -> None:
        self.rng = rng = random.Random(seed)
        self.hosts = [Host(f"box-{n}", rng.choice("ab"), 4, 8000, 8) for n in range(rng.randint(1, 3))]
        self.error, self.step_s = error, step_s
        self.now_s = 0.0
        self.running: list[Booking] = []
        self.waiting: list[QueuedJob] = []

    def submit(self, name: str, gpus: int, steps: float) -> None:
        rng = self.rng
        run_s = {kind: steps * self.step_s * rng.uniform(1, 4) for kind in (("a", "b") if gpus else (CPU,))}
        needs = Needs(gpus, rng.randint(1, 4000), rng.randint(1, 4))
        self.waiting.append(QueuedJob(name, self.now_s, run_s, needs))

    def cluster(self) -> ClusterState:
        cluster = ClusterState(self.hosts)
        for booking in self.running:
            cluster.occupy(booking.job, booking.host.name, booking.start_s)
        return cluster

    def hold_round(self, cluster: ClusterState) -> list[Booking]:
        bookings = starts(cluster, in_order(self.waiting), self.now_s)
        for booking in bookings:
            self.waiting.remove(booking.job)
            true_s = (booking.end_s - booking.start_s) * self.rng.lognormvariate(0, self.error)
            self.running.append(booking._replace(end_s=booking.start_s + true_s) if self.error else booking)
        return bookings

    def steps(self, count: int) -> Iterator[int]:
        for step in range(count):
            self.now_s += self.step_s
            self.running = [booking for booking in self.running if booking.end_s > self.now_s]
            yield step

    def crowd(self, count: int) -> Iterator[None]:
        for step in self.steps(count):
            self.submit(str(step), self.rng.choice((0, 1, 1, 2, 3, 4)), self.rng.lognormvariate(0, 1))
            yield


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_given_twice_however_wrong_the_predictions(seed):
    fake = RandomCluster(seed, error=1.5)
    for _ in fake.crowd(50):
        fake.hold_round(fake.cluster())
        for host in fake.hosts:
            for need in ("gpus", "millicores", "memory_bytes"):
                assert sum(
                    getattr(booking.job.needs, need) for booking in fake.running if booking.host == host
                ) <= getattr(host, need)
    assert len(fake.waiting) < 50


@pytest.mark.parametrize("seed", SEEDS)
def test_backfill_never_delays_the_reserved_job(seed):
    fake = RandomCluster(seed, error=0)
    for _ in fake.crowd(50):
        before, queue = fake.cluster(), in_order(fake.waiting)
        bookings = fake.hold_round(fake.cluster())
        if not (first := next((each for each in queue if each in fake.waiting), None)):
            continue
        for booking in bookings[: queue.index(first)]:
            before.occupy(booking.job, booking.host.name, fake.now_s)
        promised = forecast(before, [first], fake.now_s)[first.id]
        there = [
            booking.job
            for booking in fake.running
            if booking.host == promised.host and booking.end_s > promised.start_s
        ]
        for need in ("gpus", "millicores", "memory_bytes"):
            assert sum(getattr(each.needs, need) for each in (first, *there)) <= getattr(promised.host, need)


@pytest.mark.parametrize("seed", SEEDS[:12])
@pytest.mark.parametrize("error", [0, 1.5])
def test_a_wide_job_starts_under_an_endless_stream_of_short_ones(seed, error):
    fake = RandomCluster(seed, error, step_s=PATIENCE_S / 20)
    for step in fake.steps(150):
        while len(fake.waiting) < 6:
            fake.submit(f"{step}-{len(fake.waiting)}", 1, 1)
        if step == 10:
            fake.submit("wide", 4, 100)
        if any(booking.job.id == "wide" for booking in fake.hold_round(fake.cluster())):
            return
    pytest.fail("it starved")


def test_jobs_that_claim_to_be_short_cannot_hold_off_an_overdue_job():
    cluster = cluster_with([FAST], fast=[job("old", 1, 1000)])
    queue = [job("wide", 4, 1), job("short", 1, 0.01, submit_s=PATIENCE_S)]
    assert started(cluster, queue, PATIENCE_S + 1) == {}
    assert started(cluster, queue, PATIENCE_S) == {"short": "fast"}


@pytest.mark.parametrize("seed", SEEDS[:12])
def test_a_kept_cluster_state_decides_as_a_new_one_does(seed):
    fake = RandomCluster(seed, error=1.5)
    kept, held = fake.cluster(), set()
    for _ in fake.crowd(50):
        for ended in held - {booking.job.id for booking in fake.running}:
            kept.release(ended)
        assert starts(kept, in_order(fake.waiting), fake.now_s) == fake.hold_round(fake.cluster())
        held = {booking.job.id for booking in fake.running}
