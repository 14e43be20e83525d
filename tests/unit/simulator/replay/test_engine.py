"""The replay of a trace, and the command that shows it."""

import json
import random
from collections import Counter

import pytest

from benchmarks.jobs import ARMS
from dualplane.cli.commands.trace import replay
from dualplane.policy.jobs.facts import JobFacts
from dualplane.schemas.errors import InvalidInput
from dualplane.simulator.replay import cluster
from dualplane.simulator.replay.cluster import replay_jobs
from dualplane.simulator.replay.engine import FIFO, LearnedRunTimes, Policy, simulate

THROUGHPUTS = {"eager": {"fast": 9.0, "slow": 1.0}, "indifferent": {"fast": 1.0, "slow": 1.0}}
POOLS = {"a": {"fast": 4, "slow": 4}, "b": {"fast": 2, "slow": 4}}


def trace(count: int = 600) -> list[JobFacts]:
    """Each user's jobs are of about one length."""
    rng = random.Random(1)
    users = [("ann", "a", 60, 1), ("bob", "a", 3000, 2), ("cy", "b", 100, 1), ("di", "b", 1500, 4)]
    return [
        JobFacts(str(number), 200.0 * number, usual_s * rng.lognormvariate(0, 0.3), user, tenant, gpus=gpus)
        for number, (user, tenant, usual_s, gpus) in enumerate(rng.choices(users, k=count))
    ]


@pytest.fixture
def files(tmp_path):
    rows = (f"{job.id},{job.submit_s},{job.duration_s},{job.user},{job.tenant},{job.gpus}\n" for job in trace())
    (tmp_path / "trace.csv").write_text("job_id,submit_s,duration_s,user,tenant,gpus\n" + "".join(rows))
    (tmp_path / "tenants.csv").write_text("tenant,nodes,gpus_per_node\na,2,4\nb,2,4\n")
    by_kind = {kind: {name: rates[kind] for name, rates in THROUGHPUTS.items()} for kind in ("fast", "slow")}
    (tmp_path / "speeds.json").write_text(json.dumps(by_kind))
    return tmp_path


def test_strict_order_gives_the_waits_worked_out_on_paper():
    jobs = [JobFacts("a", 0, 100, gpus=1), JobFacts("b", 10, 50, gpus=2), JobFacts("c", 20, 5, gpus=1)]
    pools = {cluster.EVERYONE: {"gpu": 2}}
    runs = simulate(replay_jobs(jobs, pools, None), pools, FIFO)
    assert {run.job.facts.id: run.wait_s for run in runs} == {"a": 0, "b": 90, "c": 130}


@pytest.mark.parametrize("policy", ARMS.values(), ids=ARMS)
def test_every_job_runs_once_and_within_its_quota(policy):
    runs = simulate(replay_jobs(trace(), POOLS, THROUGHPUTS), POOLS, policy)
    assert sorted(run.job.facts.id for run in runs) == sorted(job.id for job in trace())
    assert min(run.wait_s for run in runs) == 0
    held = Counter()
    changes = [(at_s, sign, run) for run in runs for at_s, sign in ((run.start_s, 1), (run.end_s, -1))]
    for _, sign, run in sorted(changes, key=lambda change: change[:2]):
        held[run.job.facts.tenant, run.kind] += sign * run.job.gpus
        assert held[run.job.facts.tenant, run.kind] <= POOLS[run.job.facts.tenant][run.kind]


def test_changing_the_future_changes_no_earlier_start():
    jobs = trace()
    changed = [*jobs[:300], *(job._replace(duration_s=job.duration_s * 7) for job in jobs[300:])]
    one, other = (
        [run[1:] for run in simulate(replay_jobs(each, POOLS, THROUGHPUTS), POOLS, Policy())]
        for each in (jobs, changed)
    )
    earlier = sum(start_s <= jobs[300].submit_s for _, start_s, _ in one)
    assert [run[:2] for run in one[:earlier]] == [run[:2] for run in other[:earlier]]
    assert one != other


def test_speeds_are_learnt_for_each_program_from_runs_that_ended():
    replayed, estimator = replay_jobs(trace(), POOLS, THROUGHPUTS), LearnedRunTimes(["fast", "slow"])
    eager, indifferent = (next(job for job in replayed if job.program == program) for program in (0, 1))
    assert len(set(estimator.run_s(eager).values())) == 1
    for job, kind in zip(replayed, ["fast", "slow"] * 300, strict=True):
        estimator.run_s(job)
        estimator.note_end(job, kind, job.work_s / job.speeds[kind])
    ratios = [(run_s := estimator.run_s(job))["slow"] / run_s["fast"] for job in (eager, indifferent)]
    assert ratios == pytest.approx([9, 1], rel=0.3)


def test_a_forecast_knows_no_duration_before_the_job_has_ended_in_the_replay():
    first, second = replay_jobs([JobFacts("a", 0, 7, gpus=1), JobFacts("b", 10, 99, gpus=1)], {"": {"gpu": 1}}, None)
    estimator = LearnedRunTimes(["gpu"])
    assert estimator.run_s(second) == estimator.run_s(first)
    estimator.note_end(first, "gpu", 7)
    assert estimator.run_s(second) == {"gpu": 7}


def test_a_job_wider_than_its_pool_keeps_its_gpu_time():
    [job] = replay_jobs([JobFacts("a", 0, 100, tenant="a", gpus=16)], POOLS, None)
    assert (job.gpus, job.work_s, job.is_narrowed) == (4, 400, True)


def test_a_quota_covers_all_but_the_busiest_tenth():
    jobs = [JobFacts("a", 0, 100, gpus=2), JobFacts("b", 0, 20, gpus=1), JobFacts("c", 0, 5, gpus=8)]
    assert cluster.quotas_from_demand(jobs) == {"": 3}


def test_gpus_are_dealt_out_in_proportion_and_none_is_lost():
    pools = cluster.in_proportion({"a": 2, "b": 1, "c": 1}, {"fast": 5, "slow": 3})
    assert {tenant: sum(pool.values()) for tenant, pool in pools.items()} == {"a": 4, "b": 2, "c": 2}
    assert cluster.pooled(pools) == {cluster.EVERYONE: {"fast": 5, "slow": 3}}


def test_the_command_sizes_a_cluster_on_which_jobs_queue(files, capsys):
    replay(files / "trace.csv", as_json=True)
    result = json.loads(capsys.readouterr().out)
    assert (result["jobs"], result["pools"], result["speeds"]) == (600, 2, "equal")
    assert result["wait_cut_vs_fifo"] > 0
    assert set(result["policies"]) == {"dualplane", "fifo", "lending"}


def test_the_command_takes_a_cluster_and_draws(files, capsys):
    gpus, picture = ["fast=8", "slow=8"], files / "waits.png"
    replay(files / "trace.csv", gpus, files / "tenants.csv", files / "speeds.json", picture)
    shown = capsys.readouterr().out
    assert "600 jobs on 8 fast, 8 slow, in 2 fixed quotas, speeds modelled" in shown
    assert "type_blind" in shown
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("option", "text", "message"),
    [
        ("tenants", "tenant,gpus\na,8\n", "lacks 'b'"),
        ("tenants", "tenant,gpus\na,8\nb,many\n", "line 3: gpus is 'many'"),
        ("tenants", "tenant,gpus\na,8\nb,0\n", "line 3: this makes 0 GPUs"),
        ("tenants", "tenant,gpus\na,8\na,8\n", "line 3: 'a' is listed twice"),
        ("tenants", "", "line 1: this lists no tenants"),
        ("speeds", "[1]", "no table of throughputs"),
        ("speeds", '{"fast": {"x": 0}}', "no program with a throughput above 0"),
    ],
)
def test_a_wrong_file_is_explained(files, option, text, message):
    (files / "wrong").write_text(text)
    with pytest.raises(InvalidInput, match=message):
        replay(files / "trace.csv", **{option: files / "wrong"})


@pytest.mark.parametrize(
    ("gpus", "message"),
    [(["fast=0"], "write 1 to"), (["a100=4"], "no type 'a100'"), (["fast=1"] * 2, "twice"), (["fast=1"], "one GPU")],
)
def test_a_wrong_cluster_is_explained(files, gpus, message):
    with pytest.raises(InvalidInput, match=message):
        replay(files / "trace.csv", gpus, files / "tenants.csv", files / "speeds.json")
