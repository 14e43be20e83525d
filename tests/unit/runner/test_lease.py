"""On virtual time: a job never runs twice at once, nor again once it has finished, and no outage fails it."""

import asyncio

import pytest

from dualplane.policy.jobs.planner import PATIENCE_S
from dualplane.runner.log_sender import OUTAGE_LIMIT_S
from dualplane.schemas.control.jobs import KILL_AFTER_S, LEASE_S
from dualplane.schemas.errors import Refused
from dualplane.simulator.cluster.loop import VirtualLoop
from tests.support.services.runner import MemoryEngine
from tests.support.services.runner_cluster import RunnerCluster

FIRST = ("j", 1)
MENDS = {"cut_off": "reconnect", "unplug": "reconnect", "kill": "start", "stop": "start", "freeze": "thaw"}


class WatchedSite(RunnerCluster):
    def __init__(self, folder):
        super().__init__(folder, "train")
        self.most_at_once = 0

    async def wait(self, seconds):
        for _ in range(round(seconds * 4)):
            await asyncio.sleep(0.25)
            self.most_at_once = max(self.most_at_once, len(self.running()))

    def running(self):
        return [
            (box, number)
            for box, engine in self.engines.items()
            for (job, number), made in engine.made.items()
            if job == "j" and made.state == "running"
        ]

    def starts(self):
        return sum(count for engine in self.engines.values() for (job, _), count in engine.starts.items() if job == "j")


@pytest.fixture
def play(tmp_path):
    """When the story begins, the job `j` runs on the box `a`."""

    async def checked(story):
        await (site := WatchedSite(tmp_path)).start()
        runner = await site.add_box("a", engine := MemoryEngine())
        await site.submit("j")
        await site.wait(3)
        assert site.running() == [("a", 1)]
        await story(site, runner, engine)
        assert site.most_at_once == 1

    def play(story):
        (loop := VirtualLoop()).finish(checked(story))
        assert loop.errors == []

    return play


@pytest.mark.parametrize(
    ("fault", "state"),
    [("cut_off", "ended"), ("kill", "ended"), ("freeze", "ended"), ("unplug", "paused"), ("stop", "paused")],
)
def test_a_run_on_a_silent_runner_has_stopped_for_good_before_the_job_starts_elsewhere(play, fault, state):
    async def story(site, runner, engine):
        await site.add_box("b", MemoryEngine())
        await getattr(runner, fault)()
        await site.wait(PATIENCE_S)
        assert (site.running(), engine.made[FIRST].state) == ([], state)
        await site.wait(4)
        assert site.running() == [("b", 2)]
        await getattr(runner, MENDS[fault])()
        await site.wait(10)
        assert (site.running(), await site.ending(), engine.made) == ([("b", 2)], None, {})

    play(story)


@pytest.mark.parametrize("fault", ["cut_off", "kill", "freeze"])
def test_a_minute_s_silence_costs_a_job_none_of_its_work(play, fault):
    async def story(site, runner, engine):
        await getattr(runner, fault)()
        await site.wait(60)
        await getattr(runner, MENDS[fault])()
        await site.wait(20)
        assert (site.running(), site.starts(), engine.signals) == ([("a", 1)], 1, [])

    play(story)


def test_a_long_outage_of_nats_only_pauses_a_job(play):
    async def story(site, _, engine):
        await site.without_nats(site.wait(2 * PATIENCE_S))
        assert engine.made[FIRST].state == "paused"
        await site.wait(7)
        assert (site.running(), site.starts(), engine.signals) == ([("a", 1)], 1, [])

    play(story)


def test_a_job_needs_no_scheduler_and_outlasts_a_long_stop_of_the_whole_cluster(play):
    async def story(site, runner, engine):
        await site.scheduler.kill()
        await site.wait(PATIENCE_S)
        assert site.running() == [("a", 1)]
        await runner.stop()
        await asyncio.sleep(1800)
        await site.scheduler.start()
        await runner.start()
        await site.wait(7)
        assert (site.running(), site.starts(), engine.signals) == ([("a", 1)], 1, [])

    play(story)


def test_a_paused_job_goes_on_only_once_it_is_known_not_to_have_moved(play):
    async def story(site, runner, engine):
        await site.scheduler.kill()
        await site.without_nats(site.wait(LEASE_S + 5))
        await site.wait(10)
        assert engine.made[FIRST].state == "paused"
        await site.scheduler.start()
        await site.wait(15)
        assert (site.running(), site.starts()) == ([("a", 1)], 1)

    play(story)


def test_a_run_that_its_lease_ended_is_repeated_even_if_the_runner_is_back_in_time(play):
    async def story(site, runner, _):
        await runner.kill()
        await site.wait(KILL_AFTER_S + 1)
        await runner.start()
        await site.wait(8)
        assert (site.running(), await site.ending()) == ([("a", 2)], None)

    play(story)


@pytest.mark.parametrize(("fault", "has_other_box"), [("unplug", True), ("kill", False), ("freeze", True)])
def test_a_run_that_finished_while_its_runner_was_silent_counts_with_all_its_output(play, fault, has_other_box):
    async def story(site, runner, engine):
        if has_other_box:
            await site.add_box("b", MemoryEngine())
        await getattr(runner, fault)()
        engine.made[FIRST].output = b"accuracy 0.93\n"
        engine.made[FIRST].end(0)
        await site.wait(max(PATIENCE_S, OUTAGE_LIMIT_S) + 5)
        await getattr(runner, MENDS[fault])()
        await site.wait(8)
        assert (await site.ending(), site.starts()) == (("succeeded", 0, "a", 1), 1 + has_other_box)
        assert site.log() == "accuracy 0.93\n" + "bye\n" * has_other_box
        assert not any(each.made for each in site.engines.values())

    play(story)


@pytest.mark.parametrize(("code", "state"), [(0, "succeeded"), (3, "failed")])
def test_a_job_that_ends_just_as_it_is_preempted_does_not_run_again(play, code, state):
    async def story(site, _, engine):
        engine.before_signal = lambda: engine.made[FIRST].end(code)
        await site.submit("owner", "lab")
        await site.wait(10)
        assert (await site.ending(), site.starts(), list(engine.made)) == ((state, code, "a", 1), 1, [("owner", 1)])

    play(story)


def test_a_job_that_is_preempted_while_its_last_output_is_on_its_way_keeps_that_too(play):
    async def story(site, runner, engine):
        runner.is_unplugged = True  # From the gateway alone.
        engine.made[FIRST].output = b"done\n"
        engine.made[FIRST].end(0)
        await site.submit("owner", "lab")
        await site.wait(15)
        runner.is_unplugged = False
        await site.wait(5)
        assert (await site.ending(), site.starts(), site.log()) == (("succeeded", 0, "a", 1), 1, "done\n")

    play(story)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_job_that_exits_with_0_because_it_was_told_to_stop_runs_again(play, restarts):
    async def story(site, runner, engine):
        engine.made[FIRST].obeys = False
        await site.submit("owner", "lab")
        await site.wait(5)
        assert engine.signals == ["SIGTERM"]
        engine.made[FIRST].end(0)
        if restarts:
            await runner.kill()
            await runner.start()
        await site.wait(5)
        engine.made["owner", 1].end(0)
        await site.wait(5)
        assert (site.running(), await site.ending()) == ([("a", 2)], None)

    play(story)


@pytest.mark.parametrize(("code", "down_s"), [(137, 5), (255, 5), (255, PATIENCE_S + 5)])
def test_a_job_is_queued_again_after_a_reboot(play, code, down_s):
    async def story(site, runner, engine):
        await runner.kill()
        engine.restart(code)
        await site.wait(down_s)
        await runner.start()
        await site.wait(6)
        engine.made["j", 2].end(0)
        await site.wait(3)
        assert await site.ending() == ("succeeded", 0, "a", 2)

    play(story)


@pytest.mark.parametrize(("code", "state"), [(0, "succeeded"), (3, "failed")])
def test_a_job_that_had_ended_before_a_reboot_keeps_its_ending(play, code, state):
    async def story(site, runner, engine):
        await runner.kill()
        engine.made[FIRST].end(code)
        engine.restart(255)
        await runner.start()
        await site.wait(5)
        assert (await site.ending(), site.starts()) == ((state, code, "a", 1), 1)

    play(story)


@pytest.mark.parametrize("code", [137, 255])
def test_a_job_s_own_exit_code_is_not_taken_for_a_reboot(play, code):
    async def story(site, _, engine):
        engine.made[FIRST].end(code)
        await site.wait(8)
        assert (await site.ending(), site.starts()) == (("failed", code, "a", 1), 1)

    play(story)


def test_a_runner_that_outlives_its_engine_waits_to_see_why_a_job_was_killed(play):
    async def story(site, _, engine):
        engine.made[FIRST].end(137)
        await site.wait(1)
        engine.restart(137)
        engine.is_up = False
        await site.wait(10)
        engine.is_up = True
        await site.wait(8)
        assert (site.running(), await site.ending()) == ([("a", 2)], None)

    play(story)


def test_a_pull_that_a_restart_of_docker_breaks_off_is_tried_again(play):
    async def story(site, _, engine):
        async def shut_down(image):
            del engine.fetch
            engine.is_up = False
            raise Refused("context canceled")

        engine.fetch = shut_down
        await site.submit("next")
        engine.made[FIRST].end(0)
        await site.wait(5)
        assert not engine.is_up
        engine.is_up = True
        await site.wait(3)
        assert engine.made["next", 1].state == "running"

    play(story)
