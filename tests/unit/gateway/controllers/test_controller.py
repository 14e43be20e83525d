"""A controller repeats its step, and a step that fails is a problem until it succeeds."""

import asyncio

import pytest

from dualplane.gateway.controllers.controller import Controller, controller_problems
from dualplane.runtime.service.pace import Pace
from dualplane.runtime.service.timing import first_to_end, now_s, until_next_tick_s
from dualplane.schemas.api import causes
from dualplane.schemas.errors import Unavailable
from dualplane.simulator.cluster.loop import VirtualLoop
from tests.support.waiting import eventually

NEVER_S = 1e9


def step_that_raises(*errors):
    """Each error once, and after them nothing."""
    left = list(errors)

    async def step():
        if left:
            raise left.pop(0)

    return step


async def test_a_failure_is_logged_once_and_is_a_problem_until_the_step_succeeds(caplog):
    controller = Controller("RabbitMQ", NEVER_S, step_that_raises(*[Unavailable("it is down; start it")] * 2))
    for _ in range(2):
        await controller.run_once()
        [problem] = controller_problems([controller])
        assert (str(problem), problem.cause) == ("RabbitMQ: it is down; start it", causes.UPKEEP)
    await controller.run_once()
    assert (controller_problems([controller]), caplog.messages) == ([], ["it is down; start it"])


async def test_controllers_that_fail_alike_or_for_want_of_the_store_are_one_problem():
    failures = [("down", causes.UPKEEP), ("down", causes.UPKEEP), ("full", causes.UPKEEP)]
    failures += [("cannot read", causes.STORE_DOWN), ("cannot write", causes.STORE_DOWN)]
    controllers = [Controller("c", NEVER_S, step_that_raises(Unavailable(line)), cause) for line, cause in failures]
    for controller in controllers:
        await controller.run_once()
    assert [each.message for each in controller_problems(controllers)] == ["down", "full", "cannot write"]


async def test_it_goes_on_after_an_expected_error_and_ends_with_a_bug():
    with pytest.raises(KeyError):
        await Controller("c", 0.01, step_that_raises(Unavailable("down"), KeyError())).run(Pace())


async def test_a_trigger_during_a_step_brings_one_more_step():
    trigger, steps = asyncio.Event(), []

    async def step():
        steps.append(trigger.is_set())
        if len(steps) == 1:
            trigger.set()

    task = asyncio.create_task(Controller("c", NEVER_S, step, trigger=trigger).run(Pace()))
    try:
        await eventually(lambda: len(steps) > 1)
    finally:
        task.cancel()
    assert steps == [False, False]


def starts_of(step_s, until_s, errors=(), **options):
    """When each step of a controller with a period of 5 s begins, on virtual time."""
    starts, fail = [], step_that_raises(*errors)

    async def step():
        starts.append(round(now_s() - began[0], 1))
        await asyncio.sleep(step_s)
        await fail()

    async def run():
        await asyncio.sleep(until_next_tick_s(20.0))
        began.append(now_s())
        await first_to_end(Controller("c", 5.0, step, **options).run(Pace()), asyncio.sleep(until_s))

    began = []
    VirtualLoop().finish(run())
    return starts


@pytest.mark.parametrize(("step_s", "next_s"), [(0.1, 5.0), (4.8, 9.6), (31.0, 36.0)])
def test_a_slow_step_is_followed_by_a_rest_though_the_next_tick_is_near(step_s, next_s):
    assert starts_of(step_s, 40)[:2] == [0, next_s]


def test_the_steady_period_holds_only_without_failures_and_without_work():
    assert starts_of(0, 41, steady_s=20.0) == [0, 20, 40]
    assert starts_of(0, 41, [Unavailable("down")] * 2, steady_s=20.0) == [0, 5, 10, 20, 40]
    assert starts_of(0, 11, steady_s=20.0, has_work=lambda: True) == [0, 5, 10]
