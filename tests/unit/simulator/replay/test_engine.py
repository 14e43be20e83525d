"""The replay of a trace, and the command that shows it."""

import json
import random
from collections import Counter
from functools import partial

import pytest

from benchmarks.jobs import ARMS, told_the_truth
from dualplane.cli.commands.trace import replay
from dualplane.forecast.simple import simple_estimator
from dualplane.policy.jobs.facts import JobFacts
from dualplane.policy.jobs.queue import Rules
from dualplane.schemas.errors import InvalidInput
from dualplane.simulator.replay.baselines import FIFO
from dualplane.simulator.replay.cluster import ReplayCluster, replay_jobs, sized_for
from dualplane.simulator.replay.engine import GRACE_S, simulate
from dualplane.simulator.replay.forecasts import Forecasts
from dualplane.simulator.replay.metrics import metrics_of
from tests.support.fakes.job_cluster import FakeJobCluster

THROUGHPUTS = {"eager": {"fast": 9.0, "slow": 1.0}, "indifferent": {"fast": 1.0, "slow": 1.0}}
KINDS = ["fast", "slow"]
CLUSTER = ReplayCluster({"fast": 8, "slow": 8}, {"a": 1, "b": 1}, box_gpus=4)


def trace(count: int = 300) -> list[JobFacts]:
    """Each user's jobs are of about one length."""
    rng = random.Random(1)
    users = [("ann", "a", 60, 1), ("bob", "a", 3000, 2), ("cy", "b", 100, 1), ("di", "b", 1500, 4)]
    return [
        JobFacts(str(number), 200.0 * number, usual_s * rng.lognormvariate(0, 0.3), user, tenant, gpus=gpus)
        for number, (user, tenant, usual_s, gpus) in enumerate(rng.choices(users, k=count))
    ]


def submitted(jobs, kinds=KINDS, throughputs=THROUGHPUTS, first=0):
    return Forecasts(replay_jobs(jobs, kinds, 4, throughputs), first).by(simple_estimator)


def on_one_kind(jobs, gpus, rules, **cluster):
    return simulate(
        [*map(told_the_truth, submitted(jobs, ["gpu"], None))], ReplayCluster({"gpu": gpus}, **cluster), rules
    )


@pytest.fixture
def files(tmp_path):
    rows = (f"{job.id},{job.submit_s},{job.duration_s},{job.user},{job.tenant},{job.gpus}\n" for job in trace())
    (tmp_path / "trace.csv").write_text("job_id,submit_s,duration_s,user,tenant,gpus\n" + "".join(rows))
    (tmp_path / "tenants.csv").write_text("tenant,nodes,gpus_per_node\na,2,4\nb,2,4\n")
    by_kind = {kind: {name: rates[kind] for name, rates in THROUGHPUTS.items()} for kind in KINDS}
    (tmp_path / "speeds.json").write_text(json.dumps(by_kind))
    return tmp_path


def test_strict_order_gives_the_waits_worked_out_on_paper():
    jobs = [JobFacts("a", 0, 100, gpus=1), JobFacts("b", 10, 50, gpus=2), JobFacts("c", 20, 5, gpus=1)]
    assert {run.job.facts.id: run.wait_s for run in on_one_kind(jobs, 2, FIFO)} == {"a": 0, "b": 90, "c": 130}


def test_a_job_needs_its_gpus_in_one_box():
    jobs = [JobFacts("a", 0, 100, gpus=3), JobFacts("b", 0, 200, gpus=3), JobFacts("c", 10, 5, gpus=2)]
    assert {run.job.facts.id: run.wait_s for run in on_one_kind(jobs, 8, Rules(), box_gpus=4)}["c"] == 90


def test_a_borrower_is_preempted_and_its_lost_work_counts():
    jobs = [JobFacts("lent", 0, 1000, tenant="guest", gpus=1), JobFacts("own", 90, 50, tenant="owner", gpus=1)]
    runs = on_one_kind([*jobs, JobFacts("last", 1150, 1, tenant="owner", gpus=1)], 1, Rules(), quotas={"owner": 1})
    left_s = 90 + GRACE_S
    assert [(run.job.facts.id, run.start_s, run.end_s) for run in runs[:3]] == [
        ("lent", 0, left_s),
        ("own", left_s, left_s + 50),
        ("lent", left_s + 50, left_s + 1050),
    ]
    figures = metrics_of(runs)
    assert (figures.preemptions, figures.max_wait_s) == (1, left_s + 50)
    assert figures.work_per_gpu == pytest.approx(1050 / 1150)


@pytest.mark.parametrize("rules", ARMS.values(), ids=ARMS)
def test_every_job_ends_once_and_no_box_is_overfilled(rules):
    runs = simulate(submitted(trace()), CLUSTER, rules)
    assert sorted(run.job.facts.id for run in runs if not run.was_preempted) == sorted(job.id for job in trace())
    assert any(run.was_preempted for run in runs)
    held = Counter()
    changes = [(at_s, sign, run) for run in runs for at_s, sign in ((run.start_s, 1), (run.end_s, -1))]
    for _, sign, run in sorted(changes, key=lambda change: change[:2]):
        held[run.box] += sign * run.job.gpus
        assert held[run.box] <= 4


def test_the_replay_starts_and_preempts_the_jobs_that_the_scheduler_does():
    jobs = [
        JobFacts(str(number), 20.0 * number, 1e6, tenant=tenant, gpus=gpus)
        for number, (tenant, gpus) in enumerate(zip("aaaaaabbb", (2, 1, 4, 2, 4, 1, 4, 2, 4), strict=True))
    ]
    submissions = [*map(told_the_truth, submitted(jobs))]
    runs = simulate(submissions, CLUSTER, Rules())
    live = FakeJobCluster(a={"guaranteed": 0.5}, b={"guaranteed": 0.5})
    for kind in KINDS:
        for first in (0, 4):
            live.runner(f"{kind}-{first:07}", *[kind] * 4)
    for job, queued in submissions:
        live.submit(job.facts.id, queued.tenant, gpus=job.gpus, run_s=dict(queued.run_s))
        live.run()
    assert any(live.run_of(job.id).preemptions for job in jobs)
    assert {name: live.run_of(name).attempt.runner for name in live.running()} == {
        run.job.facts.id: run.box for run in runs if run.start_s < 200 < run.end_s
    }


def test_changing_the_future_changes_no_earlier_start():
    jobs = trace()
    changed = [*jobs[:150], *(job._replace(duration_s=job.duration_s * 7) for job in jobs[150:])]
    one, other = (simulate(submitted(each), CLUSTER, Rules()) for each in (jobs, changed))
    early = [
        {(run.job.facts.id, run.box, run.start_s) for run in runs if run.start_s <= 30_000} for runs in (one, other)
    ]
    assert early[0] == early[1]
    assert one != other


def test_speeds_are_learnt_for_each_program_from_earlier_runs():
    ratios = {job.program: queued.run_s["slow"] / queued.run_s["fast"] for job, queued in submitted(trace())}
    assert ratios == pytest.approx({"eager": 9, "indifferent": 1}, rel=0.3)
    assert len(set(submitted(trace())[0].queued.run_s.values())) == 1


def test_a_forecast_does_not_know_the_duration_of_a_job_that_still_waits():
    jobs = [JobFacts("long", 0, 1000, "u", gpus=1), JobFacts("a", 1, 7, "v", gpus=1), JobFacts("b", 50, 9, "v", gpus=1)]
    forecasts = Forecasts(replay_jobs(jobs, ["gpu"], 1, None), 0)
    assert forecasts.by(simple_estimator)[2].queued.run_s["gpu"] == pytest.approx(7)
    forecasts.follow(simple_estimator, ReplayCluster({"gpu": 1}))
    _, second, third = forecasts.by(simple_estimator)
    assert third.queued.run_s == second.queued.run_s


def test_jobs_that_may_still_run_are_replayed_but_not_judged():
    jobs = [JobFacts("over", 0, 5, gpus=1), JobFacts("lasting", 0, 100, gpus=1), JobFacts("new", 40, 5, gpus=1)]
    runs = simulate(submitted(jobs, ["gpu"], None, first=2), ReplayCluster({"gpu": 1}), Rules())
    assert [run.job.facts.id for run in runs] == ["lasting", "new"]
    assert metrics_of(runs, 40).mean_wait_s == 60


def test_a_job_wider_than_a_box_keeps_its_gpu_time():
    [job] = replay_jobs([JobFacts("a", 0, 100, tenant="a", gpus=16)], KINDS, 4, None)
    assert (job.gpus, job.work_s, job.is_narrowed) == (4, 400, True)


def test_a_cluster_covers_all_but_the_busiest_tenth():
    asks = [("a", 0, 100, 8), ("b", 0, 25, 8), ("b", 0, 5, 8), ("a", 100, 1, 1)]
    jobs = [JobFacts("", submit_s, run_s, tenant=tenant, gpus=gpus) for tenant, submit_s, run_s, gpus in asks]
    assert sized_for(replay_jobs(jobs, ["gpu"], 8, None), ["gpu"], 0) == ReplayCluster(
        {"gpu": 16}, {"a": 800, "b": 240}
    )


def test_the_command_sizes_a_cluster_on_which_jobs_queue(files, capsys):
    replay(files / "trace.csv", simple=True, as_json=True)
    result = json.loads(capsys.readouterr().out)
    assert (result["jobs"], result["guarantees"], result["speeds"]) == (300, 2, "equal")
    assert result["policies"]["dualplane"]["waited"] > 0
    assert set(result["policies"]) == {"dualplane", "fifo", "fifo_backfill"}


def test_the_command_judges_only_jobs_that_a_network_has_not_learnt_from(files, capsys, monkeypatch):
    pytest.importorskip("torch")
    from dualplane.forecast import training

    monkeypatch.setattr(training, "TrainingConfig", partial(training.TrainingConfig, members=1, epochs=1))
    replay(files / "trace.csv", as_json=True)
    result = json.loads(capsys.readouterr().out)
    assert (result["method"], result["jobs"]) == ("network", 45)


def test_the_quotas_add_up_to_the_cluster(files, capsys):
    replay(files / "trace.csv", tenants=files / "tenants.csv", simple=True)
    assert "on 16 gpu, guaranteed to 2 tenants" in capsys.readouterr().out


def test_the_command_takes_a_cluster_and_draws(files, capsys):
    gpus, picture = ["fast=8", "slow=8"], files / "waits.png"
    replay(files / "trace.csv", gpus, files / "tenants.csv", files / "speeds.json", picture, simple=True)
    shown = capsys.readouterr().out
    assert "300 jobs on 8 fast, 8 slow, guaranteed to 2 tenants, speeds modelled" in shown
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
    [(["fast=0"], "write 1 to"), (["a100=4"], "no type 'a100'"), (["fast=1"] * 2, "twice")],
)
def test_a_wrong_cluster_is_explained(files, gpus, message):
    with pytest.raises(InvalidInput, match=message):
        replay(files / "trace.csv", gpus, files / "tenants.csv", files / "speeds.json")
