"""A controller repeats its step, and a step that fails is a problem until it succeeds."""

import asyncio

import pytest

from dualplane.gateway.controllers import controller as module
from dualplane.gateway.controllers.controller import Controller, controller_problems
from dualplane.schemas.api import causes
from dualplane.schemas.errors import Unavailable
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
        await Controller("c", 0.01, step_that_raises(Unavailable("down"), KeyError())).run()


async def test_a_trigger_during_a_step_brings_one_more_step():
    trigger, steps = asyncio.Event(), []

    async def step():
        steps.append(trigger.is_set())
        if len(steps) == 1:
            trigger.set()

    task = asyncio.create_task(Controller("c", NEVER_S, step, trigger=trigger).run())
    try:
        await eventually(lambda: len(steps) > 1)
    finally:
        task.cancel()
    assert steps == [False, False]


@pytest.mark.parametrize(("step_s", "pause_s"), [(0.1, 0.2), (4.8, 4.8), (30.0, 5.0)])
async def test_a_slow_step_is_followed_by_a_rest_though_the_next_tick_is_near(monkeypatch, step_s, pause_s):
    async def pause(_trigger, timeout_s):
        raise KeyError(timeout_s)

    monkeypatch.setattr(module, "now_s", iter([0.0, step_s]).__next__)
    monkeypatch.setattr(module, "until_next_tick_s", lambda _: 0.2)
    monkeypatch.setattr(module, "wait_for_any", pause)
    with pytest.raises(KeyError) as ended:
        await Controller("c", 5.0, step_that_raises()).run()
    assert ended.value.args == (pause_s,)
