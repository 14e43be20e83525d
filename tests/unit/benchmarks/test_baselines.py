"""Each baseline decides differently from the product, on a case that tells the two apart."""

import random

import pytest

from benchmarks import jobs
from benchmarks.placing.arms import ARMS
from benchmarks.sharing import arms as sharing
from dualplane.forecast.simple import simple_estimator
from dualplane.policy.batching.splitting import DeviceSpeed, Splitter
from dualplane.policy.jobs.facts import JobFacts
from dualplane.policy.migration.rebalancing import Rebalancer
from dualplane.policy.placement.assignment import plan_assignments
from dualplane.schemas.control.heartbeat import LaneReport
from dualplane.schemas.control.messages import COMPUTE, TenantQuota
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.records.profiles import Cost
from dualplane.simulator.replay.cluster import ReplayCluster, replay_jobs
from dualplane.simulator.replay.engine import simulate
from dualplane.simulator.replay.forecasts import Forecasts
from dualplane.worker.scheduling.batching import take_batch
from dualplane.worker.scheduling.rate_allocator import Headroom
from tests.support.fakes.cluster import FakeCluster, proposed_moves
from tests.support.services.reorder_buffers import buffer_of, deliver


@pytest.mark.parametrize(("arm", "workers"), [("dualplane", {"fast"}), ("round_robin", {"fast", "slow"})])
def test_round_robin_ignores_how_fast_a_worker_is(arm, workers):
    cluster = FakeCluster()
    cluster.worker("fast", 0.001)
    cluster.worker("slow", 0.08)
    for name in ("t/0", "t/1"):
        cluster.stream(name, fps=10)
    cluster.wait(1)
    plan = plan_assignments(cluster.records, cluster.membership, [], 0.0, ARMS[arm].new_policy())
    assert {assignment.worker for assignment in plan.write} == workers


@pytest.mark.parametrize(("arm", "sources"), [("dualplane", {"a"}), ("compute_only", set())])
def test_migration_by_compute_alone_leaves_a_full_link_as_it_is(arm, sources):
    cluster, rebalancer = FakeCluster(), Rebalancer(ARMS[arm].new_policy())
    for worker in "ab":
        names = [f"t/{worker}{number}" for number in range(4)]
        for name in names:
            cluster.stream(name)
        cluster.worker(worker, 0.001, running=names, fps=10, bytes_per_s=1e6)
    narrow = LaneReport(broker="b", address="a", capacity_bytes_per_s=4.2e6, capacity_from="set")
    cluster.beating["a"] = cluster.beating["a"].model_copy(update={"lanes": [narrow]})
    cluster.schedule()
    assert {move.source for move in proposed_moves(cluster, rebalancer)} == sources


class OneFrameAtATime:
    def __init__(self):
        self.speeds = {"cpu": DeviceSpeed(Cost(each_s=0.001), most=1)}


@pytest.mark.parametrize(("arm", "first"), [("dualplane", "owner/cam"), ("edf", "t/urgent"), ("fcfs", "t/oldest")])
def test_a_guarantee_a_deadline_or_the_arrival_decides_whose_frame_runs_first(arm, first):
    policy, model = sharing.ARMS[arm].scheduling, OneFrameAtATime()
    fair_queue = policy.fair_queue()
    fair_queue.set_quotas({"owner": TenantQuota(guaranteed={COMPUTE: 0.5}), "t": TenantQuota()})
    streams = {"owner/cam": (0.1, 2), "t/urgent": (0.2, 1), "t/oldest": (0.0, 3)}
    ready = {
        deliver(buffer_of(name, deadline=deadline_s), 0, sent_at=sent_s, now_s=sent_s).stream: model
        for name, (sent_s, deadline_s) in streams.items()
    }
    take_batch(ready, fair_queue, Splitter({"cpu": 1}), 0.5, bool, (), policy.due_s)
    assert [each.name for each in ready if not each.waiting] == [first]


@pytest.mark.parametrize(("arm", "stays_apart"), [("dualplane", False), ("partition", True)])
def test_only_a_partition_leaves_another_tenants_workers_idle(arm, stays_apart):
    cluster, policy = FakeCluster(), sharing.ARMS[arm].placement
    for name, fps in sharing.WORKERS_FPS.items():
        cluster.worker(name, 1 / fps)
    for number in range(4):
        cluster.stream(f"other/{number}", fps=8)
    cluster.wait(1)
    used = {each.worker for each in plan_assignments(cluster.records, cluster.membership, (), 0.0, policy).write}
    pool = policy(cluster.records, cluster.membership)
    demand = pool.demand(cluster.records.of(StreamRecord)["other/0"])
    assert (used == {"small", "medium"}) == stays_apart
    assert bool(pool.objection(demand, pool.workers["large"], admitted=True)) == stays_apart


@pytest.mark.parametrize(("arm", "is_slowed"), [("dualplane", True), ("edf", False), ("fcfs", False)])
def test_only_the_product_slows_a_tenant_down_to_its_ceiling(arm, is_slowed):
    camera = buffer_of("t/cam").stream
    camera.stats.start_at(50, 1000, 0.0)
    allocator = sharing.ARMS[arm].scheduling.rate_allocator()
    slowed = allocator.allocate({camera: 0.01}, {"t": TenantQuota(ceiling={COMPUTE: 0.1})}, Headroom(0.5, 1e9), 1.0)
    assert (camera in slowed) == is_slowed


@pytest.mark.parametrize("arm", sorted(jobs.ARMS.keys() - {"dualplane"}))
def test_each_rival_of_the_job_queue_gives_another_schedule(arm):
    rng, cluster = random.Random(0), ReplayCluster({"fast": 16, "slow": 16})
    speeds = {"eager": {"fast": 9.0, "slow": 1.0}, "indifferent": {"fast": 1.2, "slow": 1.0}}
    trace = [
        JobFacts(str(number), 60.0 * number, rng.lognormvariate(6, 1), f"user{number % 5}", "t", gpus=rng.randint(1, 4))
        for number in range(100)
    ]
    tasks = Forecasts(replay_jobs(trace, ["fast", "slow"], 8, speeds), 0).by(simple_estimator)
    assert simulate(tasks, cluster, jobs.ARMS[arm]) != simulate(tasks, cluster, jobs.ARMS["dualplane"])


def test_another_tenants_idle_worker_sets_off_no_moves_in_a_full_partition():
    fake = FakeCluster()
    fake.member("migrator", "m")
    for worker, fps in (("small", 12), ("medium", 13)):
        names = [f"other/{worker}{number}" for number in range(3)]
        for name in names:
            fake.stream(name)
        fake.worker(worker, 1 / sharing.WORKERS_FPS[worker], running=names, fps=fps)
    fake.worker("large", 1 / sharing.WORKERS_FPS["large"])
    fake.schedule()
    assert proposed_moves(fake, Rebalancer(sharing.FixedPartition)) == []
    assert "large" in {move.target for move in proposed_moves(fake)}
