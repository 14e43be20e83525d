"""From submission to the history, through cancellations, crashes and silence."""

import pytest

from dualplane.policy.cluster.records import Records
from dualplane.policy.jobs import planner
from dualplane.policy.jobs.planner import PATIENCE_S, JobPlanner
from dualplane.schemas.records.cluster import TenantRecord
from dualplane.schemas.records.jobs import LIVE_JOB_RECORDS, ImageRecord, JobForecast, JobProgress, JobRecord, PastJob
from tests.support.fakes.job_cluster import GIB, JobWorld

PATIENCE = int(PATIENCE_S)


@pytest.fixture
def world():
    """Job `j` runs on runner `r`."""
    world = JobWorld(lab={})
    world.runner("r", "T4")
    world.submit("j", "lab", gpus=1, run_s=100, env={"KEY": "secret"})
    assert world.run() == {"j"}
    return world


def live_records(world):
    return [name for kind in LIVE_JOB_RECORDS for name in world.records.of(kind)]


@pytest.mark.parametrize(("code", "state"), [(0, "succeeded"), (3, "failed"), (None, "failed")])
def test_an_ended_job_goes_into_the_history_with_its_own_times_and_without_its_variables(world, code, state):
    assignment, report = world.containers["r"]["j"]
    assert (assignment.work.env, assignment.attempt.gpus) == ({"KEY": "secret"}, ("cuda:0",))
    world.exit("j", code)
    ran_s = world.now_s - report.started_at
    world.run()
    past = world.past("j")
    assert (past.state, past.exit_code, past.duration_s, past.attempt.device) == (state, code, ran_s, "T4")
    assert "secret" not in past.model_dump_json()
    assert (live_records(world), world.containers["r"]) == ([], {})


@pytest.mark.parametrize("deletions", range(3))
def test_a_crash_while_a_job_is_cleared_away_never_starts_it_again(world, deletions):
    world.exit("j")
    world.decide()
    for kind, name in list(planner.records_to_delete(world.records))[:deletions]:
        world.delete(kind, name)
    world.planner, ended = JobPlanner(), world.past("j")
    assert world.run() == set()
    assert (world.past("j"), live_records(world), world.containers["r"]) == (ended, [], {})


def test_a_forecast_that_comes_too_late_is_deleted(world):
    world.exit("j")
    world.run()
    world.put(JobForecast(name="j", durations={}, method="late"))
    world.run(1)
    assert live_records(world) == []


def test_the_history_drops_the_oldest_of_the_tenant_with_the_most(world, monkeypatch):
    monkeypatch.setattr(planner, "MAX_HISTORY", 3)
    world.exit("j")
    world.run()
    for name in "cba":
        world.submit(name)
        world.cancel(name)
        world.run(1)
    assert set(world.records.of(PastJob)) == {"j", "a", "b"}


def test_a_cancelled_job_keeps_its_gpu_until_its_container_is_gone(world):
    world.submit("next", gpus=1)
    world.stubborn.add("j")
    world.cancel("j")
    world.run(1)
    world.exit("j", 0)  # As a program does that handles SIGTERM.
    assert world.run() == {"j"}
    world.stubborn.clear()
    assert world.run() == {"next"}
    assert world.past("j").state == "cancelled"


def test_the_jobs_of_a_removed_tenant_are_cancelled(world):
    world.submit("waits", "lab", gpus=1)
    world.delete(TenantRecord, "lab")
    assert world.run() == set()
    assert {(past.state, past.reason) for past in map(world.past, ("j", "waits"))} == {
        ("cancelled", "its tenant lab was removed")
    }


def test_a_runner_that_restarts_keeps_its_job(world):
    world.runner("other", "T4")
    world.membership.hear(world.beating.pop("r").model_copy(update={"gone": True}), world.now_s)
    world.run(PATIENCE - 5)
    assert "runner r is silent" in world.run_of("j").reason
    world.runner("r", "T4")
    world.run(10)
    assert (world.run_of("j").attempts, world.run_of("j").reason, world.containers["other"]) == (1, None, {})


def test_a_job_leaves_a_silent_runner_which_removes_it_before_it_gets_another(world):
    world.runner("other", "T4")
    del world.beating["r"]
    world.run(PATIENCE + 5)
    assert (world.run_of("j").attempt.runner, world.run_of("j").attempts) == ("other", 2)
    world.submit("next", gpus=1)
    world.runner("r", "T4")
    world.decide()
    assert world.running() == {"j"}
    assert world.run() == {"j", "next"}
    assert list(world.containers["r"]) == ["next"]


def test_our_own_outage_is_no_runners_silence(world):
    del world.beating["r"]
    world.run(10)
    world.now_s += 600
    assert world.run(PATIENCE - 5) == {"j"}


def test_a_job_that_loses_its_runner_again_and_again_fails(world):
    for _ in range(planner.MAX_LOSSES):
        del world.beating["r"]
        world.containers["r"].clear()
        world.run(PATIENCE + 5)
        world.runner("r", "T4")
        world.run(2)
    assert "fell silent 5 times" in world.past("j").reason


def reboot(world):
    assignment, report = world.containers["r"]["j"]
    killed = {"state": "ended", "exit_code": 255, "interrupted": "restart"}
    world.containers["r"]["j"] = assignment, report.model_copy(update=killed)


def test_a_reboot_is_no_loss_however_long_it_takes(world):
    for _ in range(planner.MAX_LOSSES):
        del world.beating["r"]
        reboot(world)
        world.run(PATIENCE + 5)
        world.runner("r", "T4")
        assert world.run(3) == {"j"}
    assert (world.run_of("j").lost, world.run_of("j").preemptions) == ((), 0)


def test_a_job_that_takes_its_box_down_again_and_again_fails(world):
    for _ in range(planner.MAX_INTERRUPTIONS):
        assert world.run(3) == {"j"}
        reboot(world)
    world.run(1)
    assert (world.past("j").state, world.past("j").attempt.number) == ("failed", planner.MAX_INTERRUPTIONS)
    assert "check whether it takes its box down" in world.past("j").reason


def test_a_failure_while_its_runner_was_lost_does_not_end_the_next_run(world):
    world.runner("other", "T4")
    del world.beating["r"]
    world.exit("j", 1)
    world.run(PATIENCE + 5)
    world.runner("r", "T4")
    assert (world.run(), world.run_of("j").attempt.runner, world.containers["r"]) == ({"j"}, "other", {})


def test_a_lost_store_stops_no_container_and_gives_its_gpu_to_no_other(world):
    world.records = Records()
    world.put(ImageRecord(name="train"))
    world.submit("next", gpus=1)
    assert world.run() == set()
    assert list(world.containers["r"]) == ["j"]
    world.exit("j")
    assert world.run() == {"next"}


@pytest.mark.parametrize(
    ("asks", "words"),
    [
        ({"gpus": 2}, "2 GPUs of one kind, and the most on one runner is 1; ask for less"),
        ({"gpus": 1, "gpu_types": ["A100"]}, "no runner has a GPU of type A100; choose from T4"),
        ({"cpus": 9}, "9 cores, and the most on one runner is 8"),
        ({"memory": 65 * GIB}, "66560 MiB of memory"),
    ],
)
def test_a_job_that_no_runner_could_take_names_the_fix_and_holds_nobody_up(world, asks, words):
    world.submit("large", **asks)
    world.submit("small")
    assert world.run() == {"j", "small"}
    assert words in world.run_of("large").reason
    world.runner("large", "A100", "A100", cores=16, memory=128 * GIB)
    assert "large" in world.run()


def test_a_job_waits_for_a_runner_that_works_and_an_image_that_is_allowed():
    world = JobWorld()
    world.submit("j")
    world.run()
    assert world.run_of("j").reason == "no runner is running; start one"
    world.runner("r", link_down=True)
    world.run()
    assert "runner r cannot reach Docker" in world.run_of("j").reason
    world.runner("r")
    world.delete(ImageRecord, "train*")
    assert world.run() == set()
    assert "no longer allowed" in world.run_of("j").reason


def test_a_forecast_is_awaited_only_briefly(world):
    world.member("predictor", "p")
    world.submit("told", run_s=5)
    world.submit("untold")
    assert world.run(1) == {"j", "told"}
    assert world.run(2) == {"j", "told", "untold"}


def test_predictions_follow_the_queue_and_are_seldom_written(world):
    world.submit("second", gpus=1, run_s=50)
    world.submit("third", gpus=1, run_s=70)
    world.run(1)
    end, writes = world.run_of("j").predicted_end, world.writes
    assert end == world.run_of("j").attempt.started_at + 100
    assert (world.run_of("second").predicted_start, world.run_of("third").predicted_end) == (end, end + 120)
    world.run(90)
    assert world.writes == writes
    world.run(10)
    assert world.run_of("second").predicted_start == pytest.approx(end + 100)


def test_each_tenant_runs_two_videos_at_a_time_by_priority_and_then_age():
    world = JobWorld(lab={})
    for name in "dcba":
        world.video(name, priority=int(name == "a"))
    world.video("other", "lab")
    assert world.run(1) == {"a", "d", "other"}
    started_at = world.run_of("a").attempt.started_at
    world.put(JobProgress(name="a", frames_done=10, frames_expected=1000))
    world.run(1)
    assert world.run_of("c").predicted_start == pytest.approx(started_at + 100)
    assert world.run_of("b").predicted_start is None
    world.put(JobProgress(name="a", ending="failed", reason="it is damaged"))
    world.cancel("d")
    assert world.run(1) == {"b", "c", "other"}
    assert (world.past("a").reason, world.past("d").state) == ("it is damaged", "cancelled")
    assert set(world.records.of(JobRecord)) == {"b", "c", "other"}
