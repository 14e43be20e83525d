import asyncio
from unittest import mock

import pytest

from dualplane.gateway.jobs import files
from dualplane.runner.confinement import labels
from dualplane.runner.log_sender import OUTAGE_LIMIT_S
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.control.sealing import seal
from dualplane.schemas.control.jobs import KILL_AFTER_S
from dualplane.schemas.limits import MIB
from dualplane.schemas.records.jobs import JobRun
from tests.support.secrets import KEYS
from tests.support.services.runner import GRACE_S, MadeContainer, assignment, on_virtual_time

FIRST, SECOND = ("a", 1), ("a", 2)


@on_virtual_time
async def test_a_job_is_reported_until_it_is_removed_and_no_order_starts_it_twice(harness, engine):
    await harness.order(assignment(), assignment())
    await harness.order(assignment())
    assert harness.states() == {FIRST: "running"}
    engine.made[FIRST].end(3)
    await harness.order(assignment())
    assert (harness.report().state, harness.report().exit_code, harness.report().reason) == ("ended", 3, None)
    await harness.order(a=1)
    await harness.order(assignment())
    assert (harness.states(), engine.made, engine.starts) == ({}, {}, {FIRST: 1})


@on_virtual_time
async def test_a_removal_that_overtakes_its_start_prevents_it_but_spares_a_later_attempt(harness, engine):
    await harness.order(a=1)
    await harness.order(assignment())
    await harness.order(assignment(attempt=2), a=1)
    await harness.order(a=1)
    assert (harness.states(), engine.starts) == ({SECOND: "running"}, {SECOND: 1})


@on_virtual_time
async def test_a_start_whose_answer_is_lost_is_not_repeated(harness, engine):
    engine.loses_answers = True
    await harness.order(assignment())
    assert (harness.states(), engine.starts) == ({FIRST: "running"}, {FIRST: 1})


@on_virtual_time
async def test_a_start_may_take_longer_than_a_lease(harness, engine):
    engine.start_s = KILL_AFTER_S + 10
    await harness.order(assignment())
    await asyncio.sleep(engine.start_s)
    assert (harness.states(), engine.made[FIRST].state) == ({FIRST: "running"}, "running")


@on_virtual_time
async def test_one_that_ignores_sigterm_is_killed_and_the_next_attempt_waits_for_that(harness, engine):
    await harness.order(assignment())
    engine.made[FIRST].obeys = False
    await harness.order(assignment(attempt=2))
    await asyncio.sleep(GRACE_S - 3)
    assert (harness.states(), engine.signals) == ({FIRST: "stopping"}, ["SIGTERM"])
    await asyncio.sleep(3)
    await harness.order(assignment(attempt=2))
    assert (harness.states(), engine.signals) == ({SECOND: "running"}, ["SIGTERM", "SIGKILL"])


@on_virtual_time
async def test_a_stopped_job_s_last_words_are_sent_and_it_never_looks_as_if_it_had_ended(harness, engine):
    await harness.order(assignment())
    await harness.order(a=1)
    assert (harness.states(), harness.log()) == ({}, b"bye\n")
    assert "ended" not in {report.state for heartbeat in harness.heartbeats for report in heartbeat.jobs}


@on_virtual_time
async def test_a_restarted_runner_s_first_heartbeat_has_every_container(harness, engine):
    await harness.order(assignment("a"), assignment("b"))
    engine.made[FIRST].output = b"one\n"
    await asyncio.sleep(1)
    await harness.stop()
    engine.made[FIRST].output += b"two\n"
    engine.made["b", 1].output = b"done\n"
    engine.made["b", 1].end(0)
    engine.made["c", 1] = MadeContainer(assignment("c"))
    await harness.start()
    assert [report.job for report in harness.heartbeats[0].jobs] == ["a", "b", "c"]
    await harness.order(assignment("a"), assignment("b"), assignment("c"))
    assert list(harness.states().values()) == ["running", "ended", "running"]
    assert (harness.log("a"), harness.log("b")) == (b"one\ntwo\n", b"done\n")
    assert (set(engine.starts.values()), engine.signals) == ({1}, [])


@on_virtual_time
async def test_a_late_update_after_a_restart_does_not_bring_a_preempted_attempt_back(harness, engine):
    await harness.store.put(JobRun(name="a", attempts=1, preemptions=1))
    await harness.order(assignment())
    assert (harness.states(), engine.starts) == ({}, {})


@on_virtual_time
async def test_an_image_that_the_admin_has_not_allowed_is_not_even_pulled(harness, engine):
    engine.refusals["fetch"] = "it was pulled"
    await harness.order(assignment(image="other/train"))
    assert (harness.report().state, harness.report().exit_code, engine.made) == ("ended", None, {})
    assert "`images` in the site file" in harness.report().reason


@on_virtual_time
async def test_a_failed_pull_or_start_ends_the_job_with_its_reason(harness, engine):
    for call in ("fetch", "create", "start"):
        engine.refusals = {call: f"cannot {call}"}
        await harness.order(assignment(call))
        assert (harness.report().state, harness.report().exit_code, harness.report().reason) == (
            "ended",
            None,
            f"cannot {call}",
        )
        await harness.order(**{call: 1})
    assert engine.made == {}


@on_virtual_time
async def test_a_long_pull_holds_up_neither_other_jobs_nor_its_own_removal(harness, engine):
    engine.pull_s = 1000
    await harness.order(assignment("a"))
    engine.pull_s = 0
    await harness.order(assignment("b"))
    assert harness.states() == {FIRST: "starting", ("b", 1): "running"}
    await harness.order(a=1)
    assert harness.states() == {("b", 1): "running"}


@on_virtual_time
async def test_a_lack_of_memory_and_a_container_removed_by_hand_are_explained(harness, engine):
    await harness.order(assignment("a", memory="64MiB"), assignment("b"))
    engine.made[FIRST].end(137, ran_out_of_memory=True)
    del engine.made["b", 1]
    await harness.order(assignment("b"))
    starved, removed = harness.heartbeats[-1].jobs
    assert "ran out of its 64 MiB" in starved.reason
    assert ("was removed" in removed.reason, removed.exit_code, engine.starts["b", 1]) == (True, None, 1)


@on_virtual_time
async def test_output_arrives_whole_and_once_through_outages_and_before_the_end_is_reported(harness, engine):
    await harness.order(assignment())
    harness.gateway_answers = [502, 200, 502]
    engine.made[FIRST].output = text = b"".join(b"%99d\n" % number for number in range(25_000))
    await asyncio.sleep(5)
    assert harness.log() == text
    harness.gateway_is_up = False
    engine.made[FIRST].output += b"end"
    engine.made[FIRST].end(0)
    await asyncio.sleep(OUTAGE_LIMIT_S - 5)
    assert harness.states() == {FIRST: "running"}
    assert "cannot send jobs' output (refused)" in harness.heartbeats[-1].problems[0]
    harness.gateway_is_up = True
    await asyncio.sleep(4)
    assert (harness.states(), harness.log(), harness.heartbeats[-1].problems) == ({FIRST: "ended"}, text + b"end", [])


@on_virtual_time
async def test_a_gateway_that_stays_away_delays_an_end_and_a_removal_only_for_a_while(harness, engine):
    harness.gateway_is_up = False
    await harness.order(assignment("a"), assignment("b"))
    engine.made[FIRST].end(0)
    await harness.order(b=1)
    await asyncio.sleep(5)
    assert harness.states() == {FIRST: "running"}
    await asyncio.sleep(OUTAGE_LIMIT_S + 1)
    assert harness.states() == {FIRST: "ended"}


@on_virtual_time
async def test_a_full_log_does_not_keep_a_job_from_ending(harness, engine):
    with mock.patch.object(files, "MAX_CONTAINER_LOG_BYTES", 10):
        await harness.order(assignment())
        engine.made[FIRST].output = bytes(3 * MIB)
        engine.made[FIRST].end(0)
        await asyncio.sleep(2)
    assert (harness.states(), harness.log()) == ({FIRST: "ended"}, bytes(10))


@on_virtual_time
async def test_an_outage_of_docker_is_a_problem_and_fails_no_job(harness, engine):
    await harness.order(assignment("a"))
    engine.is_up = False
    await harness.order(assignment("b"))
    await asyncio.sleep(5)
    assert harness.heartbeats[-1].problems == ["cannot reach Docker"]
    engine.is_up = True
    await asyncio.sleep(3)
    assert (list(harness.states().values()), harness.heartbeats[-1].problems) == (["running", "running"], [])


@on_virtual_time
async def test_usage_is_what_a_job_holds_and_a_restart_counts_nothing_twice(harness, engine):
    await harness.order(assignment(cpus=0.5, gpus=("cuda:0", "cuda:1")))
    await asyncio.sleep(18)
    await harness.stop()
    before = harness.heartbeats[-1]
    await harness.start()
    await asyncio.sleep(9)
    engine.made[FIRST].end(0)
    await asyncio.sleep(10)
    assert before.used["shop"].device_s == pytest.approx({"cpu": 10, "T4": 40}, rel=0.05)
    assert harness.heartbeats[-1].used["shop"].device_s == pytest.approx({"cpu": 5, "T4": 20}, rel=0.05)
    assert harness.heartbeats[-1].started_at > before.started_at


@on_virtual_time
async def test_a_job_gets_its_sealed_variables_or_fails_for_want_of_the_key(harness, engine):
    fits = seal(assignment("a", env={"TOKEN": "hunter2"}), KEYS)
    await harness.order(fits, seal(assignment("b", env={"TOKEN": "hunter2"}), Keys({"jobs": "another"})))
    assert {key: made.assignment.work.env for key, made in engine.made.items()} == {FIRST: {"TOKEN": "hunter2"}}
    [failed] = [report for report in harness.heartbeats[-1].jobs if report.state == "ended"]
    assert (failed.job, "submit the job again" in failed.reason) == ("b", True)
    assert labels("box", fits) == labels("box", assignment("a"))
