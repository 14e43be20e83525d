import asyncio
import functools
import os
import subprocess
import sys

import pytest

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.streams import bookmarks
from dualplane.policy.streams.bookmarks import take_over
from dualplane.runtime.data.brokers import brokers_for
from dualplane.runtime.data.rabbit.pool import ConnectionPool
from dualplane.runtime.delivery import producer, subscriber
from dualplane.runtime.delivery.redelivery import Part
from dualplane.runtime.memory.data import MemoryQueue
from dualplane.schemas.records.cluster import DrainRecord
from dualplane.schemas.wire.checkpoint import RegionState
from dualplane.schemas.wire.results import Event
from dualplane.simulator.cluster import scenario
from dualplane.simulator.cluster.checker import FrameId, History, RecordingSpec, SeenResult, judge, occurrences
from dualplane.simulator.cluster.clients import RESULTS
from dualplane.simulator.cluster.data_plane import SimulatedDataPlane
from dualplane.simulator.cluster.engine import SimulatedEngine
from dualplane.simulator.cluster.faults import FaultInjector
from dualplane.simulator.cluster.scenario import simulate
from dualplane.vision.tracking.tracker import Tracker
from dualplane.worker.consumer import StreamConsumer
from dualplane.worker.stages.events import EventsStage
from dualplane.worker.streams.checkpointer import Checkpointer
from dualplane.worker.streams.publisher import ResultPublisher
from dualplane.worker.telemetry.monitors import LinkMonitor
from tests.support.clusters.seeds import assert_keeps_every_promise


@pytest.mark.parametrize("seed", range(40))  # tests/system/seeds has more.
def test_every_promise_is_kept(seed):
    assert_keeps_every_promise(seed)


def test_a_seed_replays_exactly_in_another_process():
    script = (
        "from dualplane.simulator.cluster.scenario import *\nfor o in map(simulate, range(8)): print(o.history.seen)"
    )
    first, second = (
        subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": salt}, capture_output=True)
        for salt in ("1", "2")
    )
    assert b"SeenResult(" in first.stdout
    assert (first.stdout, first.stderr) == (second.stdout, second.stderr)


def inject_only(monkeypatch, fault, delivery="lossless"):
    """The usual mix of faults can take over a hundred seeds to expose a mutant."""
    monkeypatch.setattr(FaultInjector, "all", lambda self: [functools.partial(fault, self)])
    monkeypatch.setattr(scenario, "_ODDS_OF_PLANNED_ONLY", 0)
    monkeypatch.setattr(scenario, "_ODDS_OF_LOSS", 0)
    monkeypatch.setattr(scenario, "_ODDS_OF_TWO_BROKERS", 0)
    monkeypatch.setattr(scenario, "_ODDS_OF_SLOW_LINKS", 0)
    monkeypatch.setattr(scenario, "_DELIVERIES", (delivery,))


def assert_caught(owner, name, mutant, words):
    """Some seed fails with the mutant, and passes without it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, mutant)
        seed = next((seed for seed in range(300) if any(words in fault for fault in simulate(seed).faults)), None)
    assert seed is not None, f"no seed fails with {words!r}"
    assert simulate(seed).faults == []


def test_without_the_lock_the_checker_fails(monkeypatch):
    inject_only(monkeypatch, FaultInjector.freeze)
    assert_caught(MemoryQueue, "is_locked", False, "lost")


def test_acknowledging_before_the_result_is_confirmed_makes_the_checker_fail(monkeypatch):
    publish = ResultPublisher._publish

    async def acknowledge_first(self, message):
        for results, taken in message.items():
            if taken and taken[-1].tag:
                await self._ready[results].consumer.ack(taken[-1].tag)
        await asyncio.sleep(0.2)  # Widens the window between the two.
        return await publish(self, message)

    inject_only(monkeypatch, FaultInjector.kill)
    assert_caught(ResultPublisher, "_publish", acknowledge_first, "lost")


def test_a_checkpoint_without_the_tracker_makes_the_checker_fail(monkeypatch):
    monkeypatch.setattr(scenario, "_ODDS_OF_PLANNED_ONLY", 1)
    assert_caught(Tracker, "state", lambda _: None, "changed a track id")


@pytest.mark.parametrize("delivery", ["lossless", "live"])
def test_a_checkpoint_without_the_visits_makes_the_checker_fail(monkeypatch, delivery):
    state = EventsStage.state
    inject_only(monkeypatch, FaultInjector.kill, delivery)
    assert_caught(EventsStage, "state", lambda self: state(self) | {"watching": RegionState()}, "events")


def test_a_checkpoint_that_is_saved_before_its_pictures_makes_the_checker_fail(monkeypatch):
    async def send_afterwards(self):
        if self._results.pictures.waiting and self._results.unsaved == 0:
            await self._send_pictures()
        return not self.consumer.lost.is_set()

    inject_only(monkeypatch, FaultInjector.kill)
    assert_caught(Checkpointer, "_publish_pictures", send_afterwards, "came after its event")


def test_recordings_that_start_over_make_the_checker_fail(monkeypatch):
    inject_only(monkeypatch, FaultInjector.kill)
    monkeypatch.setattr(scenario, "_ODDS_OF_RECORDING", 1)
    assert_caught(bookmarks, "take_over", lambda _, *rest: take_over(None, *rest), "started over")


def test_a_reader_that_takes_returned_results_as_they_come_makes_the_checker_fail(monkeypatch):
    inject_only(monkeypatch, FaultInjector.take_without_acknowledging)
    assert_caught(subscriber, "in_order", lambda returned, _: [Part(each, tag) for tag, each in returned], "lost")


@pytest.mark.parametrize(
    ("owner", "method"),
    [(Membership, "is_dead"), (StreamConsumer, "release"), (LinkMonitor, "run")],
    ids=["failover", "handover", "link"],
)
def test_without_a_way_for_streams_to_leave_a_worker_the_checker_fails(monkeypatch, owner, method):
    monkeypatch.setattr(scenario, "_ODDS_OF_LOSS", 1)
    monkeypatch.setattr(scenario, "_RECOVERY_LIMIT_S", 20)
    monkeypatch.setattr(FaultInjector, "all", FaultInjector.planned)
    if method == "run":  # Or the reports of its lanes would have it drained.
        monkeypatch.setattr(SimulatedDataPlane, "lanes", lambda _: [])
    assert_caught(owner, method, lambda *_: asyncio.sleep(0) if method == "run" else False, "is stuck on")


def test_a_change_of_lanes_that_does_not_finish_its_frames_makes_the_checker_fail(monkeypatch):
    finish = StreamConsumer._finish

    async def leave_at_once(self, buffer, checkpointer):
        if not checkpointer.consumer.misplaced.is_set():
            return await finish(self, buffer, checkpointer)
        for delivery in buffer._deliveries:
            await checkpointer.consumer.ack(delivery.tag)
        return True

    inject_only(monkeypatch, FaultInjector.change_lanes)
    monkeypatch.setattr(SimulatedEngine, "_time_s", lambda _, cost, frames: 0.1 * frames)  # So that it holds some.
    assert_caught(StreamConsumer, "_finish", leave_at_once, "lost")


def test_a_pool_that_keeps_to_its_first_lane_makes_the_checker_fail(monkeypatch):
    inject_only(monkeypatch, FaultInjector.degrade_link)
    monkeypatch.setattr(FaultInjector, "lose_a_worker", lambda _: asyncio.sleep(0))
    for name, value in {"_ODDS_OF_SLOW_LINKS": 1, "_ODDS_OF_LOSS": 1, "_RECOVERY_LIMIT_S": 20}.items():
        monkeypatch.setattr(scenario, name, value)
    first = lambda self, tenant, purpose, load=None: self._lanes[0].channel(tenant, purpose, 0)  # noqa: E731
    assert_caught(ConnectionPool, "channel", first, "never ran again")


def test_a_producer_that_keeps_to_its_broker_makes_the_checker_fail(monkeypatch):
    inject_only(monkeypatch, FaultInjector.throttle)
    odds = {"_ODDS_OF_TWO_BROKERS": 1, "_ODDS_OF_BROKER_ONLY": 0, "_ODDS_OF_LOSS": 1, "_RECOVERY_LIMIT_S": 20}
    for name, value in odds.items():
        monkeypatch.setattr(scenario, name, value)
    assert_caught(producer, "brokers_for", lambda stream, planes: brokers_for(stream, planes)[:1], "never ran again")


def test_a_stream_whose_results_are_held_back_moves_with_them(monkeypatch):
    async def hold_back_and_drain(faults):
        queue = faults._site.broker.find(RESULTS)
        queue.spec = RESULTS.model_copy(update={"max_bytes": -1})
        await faults._store.put(DrainRecord(name="worker-0"))
        await asyncio.sleep(14)
        queue.spec = RESULTS

    monkeypatch.setattr(scenario, "_ODDS_OF_PLANNED_ONLY", 1)
    monkeypatch.setattr(scenario, "_ODDS_OF_TWO_BROKERS", 0)
    monkeypatch.setattr(scenario, "_DELIVERIES", ("lossless",))
    monkeypatch.setattr(
        FaultInjector,
        "planned",
        lambda self: [functools.cache(lambda: asyncio.ensure_future(hold_back_and_drain(self)))],
    )
    assert [fault for seed in range(8) for fault in simulate(seed).faults] == []


@pytest.mark.parametrize(
    ("seen", "fault"),
    [
        ([0, 1, 2], None),
        ([0, 1], "1 lost"),
        ([0, 1, 1, 2], "1 repeated"),
        ([0, 2, 1], "1 reordered"),
        ([0, (1, "dropped", None), 2], "1 lost"),
        ([0, (1, "ok", 2), 2], "gave ('ok', 2)"),
        ([0, 1, 2, 3], "never sent"),
        ([(0, "ok", 0, (7,)), (1, "ok", 1, (8,)), (2, "ok", 2, (7,))], "track id twice"),
    ],
)
def test_the_checker_finds_each_kind_of_fault(seen, fault):
    sent = {FrameId("s", "r", seq): ("ok", seq) for seq in range(3)}
    outcomes = [each if isinstance(each, tuple) else (each, "ok", each) for each in seen]
    history = History(
        {"s"}, sent, set(sent), seen=[SeenResult(FrameId("s", "r", seq), *rest) for seq, *rest in outcomes]
    )
    faults = judge(history).faults
    assert [fault in each for each in faults] == ([True] if fault else [])


@pytest.mark.parametrize(
    ("lossless", "legs", "faults"), [({"s"}, (2, 0, 0), 0), ({"s"}, (0, 0, 0), 1), (set(), (2, 0, 0), 1)]
)
def test_only_a_lossless_run_that_changed_brokers_may_come_out_of_order(lossless, legs, faults):
    sent = {FrameId("s", "r", seq): ("ok", seq) for seq in (2, 0, 1)}
    seen = [SeenResult(name, "ok", name.seq, leg=leg) for name, leg in zip(sent, legs, strict=True)]
    assert len(judge(History(lossless, sent, set(sent), seen=seen, has_two_brokers=True)).faults) == faults


def frames_with(*kinds):
    """One event a frame, with an id of its own."""
    about = {"ltr": {"type": "cross", "line": "gate", "direction": "left_to_right"}}
    events = [Event(**about.get(kind, {"type": kind, "zone": "door"}), id=str(seq)) for seq, kind in enumerate(kinds)]
    return [SeenResult(FrameId("s", "r", seq), "ok", seq, events=(event,)) for seq, event in enumerate(events)]


@pytest.mark.parametrize(
    ("kinds", "lost", "repeated"),
    [
        (["enter", "dwell", "leave", "ltr", "enter", "leave"], 0, 0),
        (["enter", "dwell"], 1, 0),
        (["enter", "enter", "leave"], 0, 1),
        (["enter", "leave", "leave"], 0, 1),
        (["enter", "dwell", "dwell", "leave"], 0, 1),
        (["ltr", "ltr"], 0, 1),
    ],
)
def test_the_checker_pairs_each_enter_with_one_leave(kinds, lost, repeated):
    verdict = judge(History(seen=frames_with(*kinds), deleted={"s"}))
    assert (len(verdict.events_lost), len(verdict.events_repeated)) == (lost, repeated)


def test_the_checker_holds_events_against_those_of_an_undisturbed_run():
    undisturbed = {"s": occurrences(frames_with("enter", "dwell", "leave"))}
    verdict = judge(History(seen=frames_with("enter", "leave"), undisturbed=undisturbed))
    assert (len(verdict.events_lost), len(verdict.events_repeated)) == (2, 1)


@pytest.mark.parametrize(
    ("pictures", "faults"),
    [([0, 2, 3], []), ([0, 2, 2], ["s went from picture 2 to 2"]), ([0, 3], ["s went from picture 0 to 3"])],
)
def test_the_checker_finds_a_recordings_repeated_and_missing_pictures(pictures, faults):
    seen = [SeenResult(FrameId("s", "r", seq), "ok", picture) for seq, picture in enumerate(pictures)]
    assert judge(History(seen=seen, recordings={"s": RecordingSpec(4, longest_step=2)})).faults == faults


@pytest.mark.parametrize(("between", "faults"), [(29, 0), (30, 1)])
def test_a_live_streams_lost_track_may_be_found_again_only_while_the_tracker_keeps_it(between, faults):
    seen = [SeenResult(FrameId("s", "r", seq), "ok", None, (each,)) for seq, each in enumerate([7, *[8] * between, 7])]
    assert len(judge(History(seen=seen, recordings={"s": None})).faults) == faults
