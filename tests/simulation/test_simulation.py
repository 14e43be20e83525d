import asyncio
import os
import subprocess
import sys

import pytest

from dualplane.runtime.memory.broker import MemoryQueue
from dualplane.simulator.checker import History, Name, Seen, judge
from dualplane.simulator.scenario import simulate
from dualplane.worker.outbox import Outbox
from dualplane.worker.progress import Progress


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_every_promise_is_kept(first):
    for seed in range(first, first + 50):
        outcome = simulate(seed)
        assert outcome.faults == [], f"replay with: python -m dualplane.simulator {seed}"
        assert len(outcome.history.accepted) > 5


def test_a_seed_replays_exactly_in_another_process():
    script = "from dualplane.simulator.scenario import *\nfor o in map(simulate, range(8)): print(o.history.seen)"
    first, second = (
        subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": salt}, capture_output=True)
        for salt in ("1", "2")
    )
    assert b"Seen(" in first.stdout
    assert (first.stdout, first.stderr) == (second.stdout, second.stderr)


def some_seed_fails_with(words):
    return any(words in fault for seed in range(300) for fault in simulate(seed).faults)


def test_without_the_lock_the_checker_fails(monkeypatch):
    monkeypatch.setattr(MemoryQueue, "is_locked", False)
    assert some_seed_fails_with("lost")


def test_acknowledging_before_the_result_is_confirmed_makes_the_checker_fail(monkeypatch):
    publish = Outbox._publish

    async def acknowledge_first(self, load):
        await asyncio.gather(*(self._ready[flow].ack(slots[-1].tag) for flow, slots in load.items()))
        return await publish(self, load)

    monkeypatch.setattr(Outbox, "_publish", acknowledge_first)
    assert some_seed_fails_with("lost")


def test_a_baton_without_the_tracker_makes_the_checker_fail(monkeypatch):
    baton = Progress.baton
    monkeypatch.setattr(Progress, "baton", lambda *given: baton(*given).model_copy(update={"tracker": None}))
    assert some_seed_fails_with("changed a track id")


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
    sent = {Name("s", "r", seq): ("ok", seq) for seq in range(3)}
    outcomes = [each if isinstance(each, tuple) else (each, "ok", each) for each in seen]
    history = History({"s"}, sent, set(sent), seen=[Seen(Name("s", "r", seq), *rest) for seq, *rest in outcomes])
    faults = judge(history).faults
    assert [fault in each for each in faults] == ([True] if fault else [])
