"""From submission to the history, through cancellations, crashes and silence."""

import pytest

from dualplane.policy.cluster.records import Records
from dualplane.policy.jobs import planner
from dualplane.policy.jobs.planner import PATIENCE_S, JobPlanner
from dualplane.schemas.records.cluster import TenantRecord
from dualplane.schemas.records.jobs import LIVE_JOB_RECORDS, ImageRecord, JobForecast, JobProgress, JobRecord, PastJob
from tests.support.fakes.job_cluster import GIB, FakeJobCluster

PATIENCE = int(PATIENCE_S)


@pytest.fixture
def cluster():
    """Job `j` runs on runner `r`."""
    cluster = FakeJobCluster(lab={})
    cluster.runner("r", "T4")
    cluster.submit("j", "lab", gpus=1, run_s=100, env={"KEY": "secret"})
    assert cluster.run() == {"j"}
    return cluster


def live_records(cluster):
    return [name for kind in LIVE_JOB_RECORDS for name in cluster.records.of(kind)]


@pytest.mark.parametrize(("code", "state"), [(0, "succeeded"), (3, "failed"), (None, "failed")])
def test_an_ended_job_goes_into_the_history_with_its_own_times_and_without_its_variables(cluster, code, state):
    assignment, report = cluster.containers["r"]["j"]
    assert (assignment.work.env, assignment.attempt.gpus) == ({"KEY": "secret"}, ("cuda:0",))
    cluster.exit("j", code)
    ran_s = cluster.now_s - report.started_at
    cluster.run()
    past = cluster.past("j")
    assert (past.state, past.exit_code, past.duration_s, past.attempt.device) == (state, code, ran_s, "T4")
    assert "secret" not in past.model_dump_json()
    assert (live_records(cluster), cluster.containers["r"]) == ([], {})


@pytest.mark.parametrize("deletions", range(3))
def test_a_crash_while_a_job_is_cleared_away_never_starts_it_again(cluster, deletions):
    cluster.exit("j")
    cluster.decide()
    for kind, name in list(planner.records_to_delete(cluster.records))[:deletions]:
        cluster.delete(kind, name)
    cluster.planner, ended = JobPlanner(), cluster.past("j")
    assert cluster.run() == set()
    assert (cluster.past("j"), live_records(cluster), cluster.containers["r"]) == (ended, [], {})


def test_a_forecast_that_comes_too_late_is_deleted(cluster):
    cluster.exit("j")
    cluster.run()
    cluster.put(JobForecast(name="j", durations={}, method="late"))
    cluster.run(1)
    assert live_records(cluster) == []


def test_the_history_drops_the_oldest_of_the_tenant_with_the_most(cluster, monkeypatch):
    monkeypatch.setattr(planner, "MAX_HISTORY", 3)
    cluster.exit("j")
    cluster.run()
    for name in "cba":
        cluster.submit(name)
        cluster.cancel(name)
        cluster.run(1)
    assert set(cluster.records.of(PastJob)) == {"j", "a", "b"}


def test_a_cancelled_job_keeps_its_gpu_until_its_container_is_gone(cluster):
    cluster.submit("next", gpus=1)
    cluster.stubborn.add("j")
    cluster.cancel("j")
    cluster.run(1)
    cluster.exit("j", 0)  # As a program does that handles SIGTERM.
    assert cluster.run() == {"j"}
    cluster.stubborn.clear()
    assert cluster.run() == {"next"}
    assert cluster.past("j").state == "cancelled"


def test_the_jobs_of_a_removed_tenant_are_cancelled(cluster):
    cluster.submit("waits", "lab", gpus=1)
    cluster.delete(TenantRecord, "lab")
    assert cluster.run() == set()
    assert {(past.state, past.reason) for past in map(cluster.past, ("j", "waits"))} == {
        ("cancelled", "its tenant lab was removed")
    }


def test_a_runner_that_restarts_keeps_its_job(cluster):
    cluster.runner("other", "T4")
    cluster.membership.hear(cluster.beating.pop("r").model_copy(update={"gone": True}), cluster.now_s)
    cluster.run(PATIENCE - 5)
    assert "runner r is silent" in cluster.run_of("j").reason
    cluster.runner("r", "T4")
    cluster.run(10)
    assert (cluster.run_of("j").attempts, cluster.run_of("j").reason, cluster.containers["other"]) == (1, None, {})


def test_a_job_leaves_a_silent_runner_which_removes_it_before_it_gets_another(cluster):
    cluster.runner("other", "T4")
    del cluster.beating["r"]
    cluster.run(PATIENCE + 5)
    assert (cluster.run_of("j").attempt.runner, cluster.run_of("j").attempts) == ("other", 2)
    cluster.submit("next", gpus=1)
    cluster.runner("r", "T4")
    cluster.decide()
    assert cluster.running() == {"j"}
    assert cluster.run() == {"j", "next"}
    assert list(cluster.containers["r"]) == ["next"]


def test_our_own_outage_is_no_runners_silence(cluster):
    del cluster.beating["r"]
    cluster.run(10)
    cluster.now_s += 600
    assert cluster.run(PATIENCE - 5) == {"j"}


def test_a_job_that_loses_its_runner_again_and_again_fails(cluster):
    for _ in range(planner.MAX_LOSSES):
        del cluster.beating["r"]
        cluster.containers["r"].clear()
        cluster.run(PATIENCE + 5)
        cluster.runner("r", "T4")
        cluster.run(2)
    assert "fell silent 5 times" in cluster.past("j").reason


def reboot(cluster):
    assignment, report = cluster.containers["r"]["j"]
    killed = {"state": "ended", "exit_code": 255, "interrupted": "restart"}
    cluster.containers["r"]["j"] = assignment, report.model_copy(update=killed)


def test_a_reboot_is_no_loss_however_long_it_takes(cluster):
    for _ in range(planner.MAX_LOSSES):
        del cluster.beating["r"]
        reboot(cluster)
        cluster.run(PATIENCE + 5)
        cluster.runner("r", "T4")
        assert cluster.run(3) == {"j"}
    assert (cluster.run_of("j").lost, cluster.run_of("j").preemptions) == ((), 0)


def test_a_job_that_takes_its_box_down_again_and_again_fails(cluster):
    for _ in range(planner.MAX_INTERRUPTIONS):
        assert cluster.run(3) == {"j"}
        reboot(cluster)
    cluster.run(1)
    assert (cluster.past("j").state, cluster.past("j").attempt.number) == ("failed", planner.MAX_INTERRUPTIONS)
    assert "check whether it takes its box down" in cluster.past("j").reason


def test_a_failure_while_its_runner_was_lost_does_not_end_the_next_run(cluster):
    cluster.runner("other", "T4")
    del cluster.beating["r"]
    cluster.exit("j", 1)
    cluster.run(PATIENCE + 5)
    cluster.runner("r", "T4")
    assert (cluster.run(), cluster.run_of("j").attempt.runner, cluster.containers["r"]) == ({"j"}, "other", {})


def test_a_lost_store_stops_no_container_and_gives_its_gpu_to_no_other(cluster):
    cluster.records = Records()
    cluster.put(ImageRecord(name="train"))
    cluster.submit("next", gpus=1)
    assert cluster.run() == set()
    assert list(cluster.containers["r"]) == ["j"]
    cluster.exit("j")
    assert cluster.run() == {"next"}


@pytest.mark.parametrize(
    ("asks", "words"),
    [
        ({"gpus": 2}, "2 GPUs of one kind, and the most on one runner is 1; ask for less"),
        ({"gpus": 1, "gpu_types": ["A100"]}, "no runner has a GPU of type A100; choose from T4"),
        ({"cpus": 9}, "9 cores, and the most on one runner is 8"),
        ({"memory": 65 * GIB}, "66560 MiB of memory"),
    ],
)
def test_a_job_that_no_runner_could_take_names_the_fix_and_holds_nobody_up(cluster, asks, words):
    cluster.submit("large", **asks)
    cluster.submit("small")
    assert cluster.run() == {"j", "small"}
    assert words in cluster.run_of("large").reason
    cluster.runner("large", "A100", "A100", cores=16, memory=128 * GIB)
    assert "large" in cluster.run()


def test_a_job_waits_for_a_runner_that_works_and_an_image_that_is_allowed():
    cluster = FakeJobCluster()
    cluster.submit("j")
    cluster.run()
    assert cluster.run_of("j").reason == "no runner is running; start one"
    cluster.runner("r", link_down=True)
    cluster.run()
    assert "runner r cannot reach Docker" in cluster.run_of("j").reason
    cluster.runner("r")
    cluster.delete(ImageRecord, "train*")
    assert cluster.run() == set()
    assert "no longer allowed" in cluster.run_of("j").reason


def test_a_forecast_is_awaited_only_briefly(cluster):
    cluster.member("predictor", "p")
    cluster.submit("told", run_s=5)
    cluster.submit("untold")
    assert cluster.run(1) == {"j", "told"}
    assert cluster.run(2) == {"j", "told", "untold"}


def test_predictions_follow_the_queue_and_are_seldom_written(cluster):
    cluster.submit("second", gpus=1, run_s=50)
    cluster.submit("third", gpus=1, run_s=70)
    cluster.run(1)
    end, writes = cluster.run_of("j").predicted_end, cluster.writes
    assert end == cluster.run_of("j").attempt.started_at + 100
    assert (cluster.run_of("second").predicted_start, cluster.run_of("third").predicted_end) == (end, end + 120)
    cluster.run(90)
    assert cluster.writes == writes
    cluster.run(10)
    assert cluster.run_of("second").predicted_start == pytest.approx(end + 100)


def test_each_tenant_runs_two_videos_at_a_time_by_priority_and_then_age():
    cluster = FakeJobCluster(lab={})
    for name in "dcba":
        cluster.video(name, priority=int(name == "a"))
    cluster.video("other", "lab")
    assert cluster.run(1) == {"a", "d", "other"}
    started_at = cluster.run_of("a").attempt.started_at
    cluster.put(JobProgress(name="a", frames_done=10, frames_expected=1000))
    cluster.run(1)
    assert cluster.run_of("c").predicted_start == pytest.approx(started_at + 100)
    assert cluster.run_of("b").predicted_start is None
    cluster.put(JobProgress(name="a", ending="failed", reason="it is damaged"))
    cluster.cancel("d")
    assert cluster.run(1) == {"b", "c", "other"}
    assert (cluster.past("a").reason, cluster.past("d").state) == ("it is damaged", "cancelled")
    assert set(cluster.records.of(JobRecord)) == {"b", "c", "other"}
