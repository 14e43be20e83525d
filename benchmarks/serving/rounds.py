"""Gives the arms their turns, and observes each turn. Every arm but one is paused at any time."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from benchmarks.serving.arm import PATIENCE_S, Arm, ArmFailed
from benchmarks.serving.figures import Memory, Record, Turn, rate_fps
from benchmarks.serving.processes import cpu_s, family, memory, paused
from dualplane.cli.terminal import say

_WARM_UP_S = 1.5
_RAMP_S = 0.6
"""The start of each turn, while the pipeline fills, is not counted."""
_LATENCY_ROUNDS = 2


class Plan(NamedTuple):
    rounds: int
    seconds: float
    latency_seconds: float


class _Bench:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._arms: dict[str, tuple[Arm, contextlib.ExitStack]] = {}

    async def add(self, name: str, arm: Arm) -> None:
        self._stack.callback(arm.stop)
        await arm.start()
        await _at_full_load(arm, _WARM_UP_S)
        pause = self._stack.enter_context(contextlib.ExitStack())
        pause.enter_context(paused(arm.pids))
        self._arms[name] = (arm, pause)

    def turns(self, rounds: int) -> Iterator[tuple[str, Arm]]:
        """Every other round runs backwards, so that a steady drift favours no arm."""
        for number in range(rounds):
            for name, (arm, pause) in list(self._arms.items())[:: -1 if number % 2 else 1]:
                pause.close()
                yield name, arm
                pause.enter_context(paused(arm.pids))


async def measure(arms: Mapping[str, Arm], plan: Plan) -> tuple[dict[str, Record], float]:
    """Also returns the rate that was offered as half load: half of the fastest arm's in float32."""
    records = {name: Record() for name in arms}
    with contextlib.ExitStack() as stack:
        bench = _Bench(stack)
        for name, arm in arms.items():
            say(f"starting {name} at {arm.setup.size} px")
            await bench.add(name, arm)
        for name, arm in bench.turns(plan.rounds):
            turn = await _at_full_load(arm, plan.seconds)
            records[name].turns.append(turn)
            say(f"{name}: {turn.fps:.1f} frames/s, {turn.cpu_ms:.2f} ms of CPU for each")
        offered_fps = max(record.fps for name, record in records.items() if name != "tuned" or len(records) == 1) / 2
        for name, arm in bench.turns(_LATENCY_ROUNDS if plan.latency_seconds else 0):
            say(f"{name}: half load")
            records[name].latencies_s += await _at_rate(arm, offered_fps, plan.latency_seconds / _LATENCY_ROUNDS)
    return records, offered_fps


async def _at_full_load(arm: Arm, seconds: float) -> Turn:
    async with asyncio.timeout(seconds + PATIENCE_S), arm.turn():
        since_s = time.monotonic() + _RAMP_S
        until_s = since_s + seconds
        answered_s, (cores, held) = await asyncio.gather(arm.saturate(until_s), _observe(arm, since_s, until_s))
    if not (fps := rate_fps(answered_s, since_s, until_s)):
        raise ArmFailed(f"{arm.children[0].name} answered no frame in {seconds:g} s; is the machine busy?")
    return Turn(fps, cores / fps * 1000, held)


async def _observe(arm: Arm, since_s: float, until_s: float) -> tuple[float, Memory]:
    """The cores that the arm and its client keep busy in the window, and the arm's memory as it closes."""
    processes = family(arm.pids)
    await asyncio.sleep(since_s - time.monotonic())
    before_s = cpu_s(processes) + time.process_time()
    await asyncio.sleep(until_s - time.monotonic())
    return (cpu_s(processes) + time.process_time() - before_s) / (until_s - since_s), memory(processes)


async def _at_rate(arm: Arm, fps: float, seconds: float) -> list[float]:
    async with asyncio.timeout(seconds + PATIENCE_S), arm.turn():
        began_s = time.monotonic()
        latencies_s = await arm.pace([began_s + number / fps for number in range(round(fps * (_RAMP_S + seconds)))])
    return latencies_s[round(fps * _RAMP_S) :]
