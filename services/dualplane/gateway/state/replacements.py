"""Has workers time the models that would replace those of running streams, and refuses a change that does not fit."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from dualplane.gateway.state.site_plan import Step
from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.replacement import ReplacementVerdict, has_tried, judge_replacements, replaces_models
from dualplane.runtime.control.plane import ControlPlane, worker_requests
from dualplane.runtime.service.timing import now_s, wait_until
from dualplane.schemas.codec import encode
from dualplane.schemas.control.messages import WarmRequest
from dualplane.schemas.errors import KeyPath, Refused, Unavailable
from dualplane.schemas.records.cluster import ModelRecord, StreamRecord

_LOAD_TIMEOUT_S = 120.0
_REPEAT_S = 5.0


def records_after(records: Records, steps: Iterable[Step]) -> Records:
    after = records.copy()
    for step in steps:
        if step.new:
            after.assume(step.new)
        elif step.old:
            after.forget(type(step.old), step.old.name)
    return after


def refusal(verdict: ReplacementVerdict) -> str | None:
    if not verdict.refusals:
        return None
    (stream, reason), *others = verdict.refusals.items()
    return f"the change to {stream}{f' and {len(others)} more' if others else ''} was not admitted: {reason}"


@dataclass
class ReplacementService:
    """Admits changes to the models of running streams, which keep their present models meanwhile."""

    _control: ControlPlane
    _records: Records
    _membership: Membership

    async def admit(self, steps: list[Step]) -> None:
        """It can take minutes, so call it before taking the writer's lock. A second call, inside, is quick."""
        verdict = await self.judge(steps)
        if reason := refusal(verdict):
            raise Refused(reason, _place_in_site(next(iter(verdict.refusals)), steps, self._records))

    async def judge(self, steps: list[Step]) -> ReplacementVerdict:
        give_up_s = now_s() + _LOAD_TIMEOUT_S
        while any(isinstance(step.old, ModelRecord | StreamRecord) and step.new for step in steps):
            state = self._records.copy(), records_after(self._records, steps), self._membership.copy()
            if not replaces_models(*state):
                break
            verdict = await asyncio.to_thread(judge_replacements, *state)
            if not verdict.to_load:
                return verdict
            if now_s() > give_up_s:
                worker, [model, *_] = next(iter(verdict.to_load.items()))
                raise Unavailable(f"{worker} is still loading model {model.name}, so nothing was changed; try again")
            for worker, models in verdict.to_load.items():
                for model in models:
                    await self._control.publish(worker_requests(worker), encode(WarmRequest(model=model)))
            await wait_until(partial(self._have_tried, verdict.to_load), _REPEAT_S)
        return ReplacementVerdict()

    def _have_tried(self, to_load: Mapping[str, list[ModelRecord]]) -> bool:
        workers = self._membership.alive("worker")
        return all(has_tried(worker, model) for worker in workers for model in to_load.get(worker.name, ()))


def _place_in_site(stream: str, steps: list[Step], records: Records) -> KeyPath:
    """A model of the stream that changes, or else the stream."""
    changed = {step.old.name for step in steps if isinstance(step.old, ModelRecord)}
    known = records.of(StreamRecord).get(stream)
    return next(
        (("models", name) for name in (known.spec.models if known else ()) if name in changed), ("streams", stream)
    )
