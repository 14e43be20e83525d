"""The runner's decisions: which attempts it holds, what comes next for each, and what they have used."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from dualplane.runner.engine import Container
from dualplane.schemas.api.usage import ResourceUsage
from dualplane.schemas.control.jobs import HeldAttempt, Interruption, JobAssignment, JobAssignmentUpdate, JobReport
from dualplane.schemas.limits import MIB

Step = Literal["create", "start", "watch", "terminate", "kill", "finish"]

_REMEMBERED_JOBS = 10_000
_SIGKILLED, _SIGTERMED, _FOUND_DEAD = 137, 143, 255
_SAME_MOMENT_S = 1.0
_EXIT_REASONS = {
    126: "its command cannot be run; check that any user may execute it",
    127: "its command was not found; check that the image has it",
}


@dataclass
class LocalAttempt:
    """One attempt of a job on this runner, and the state of its container."""

    assignment: JobAssignment
    container: Container | None = None
    """As last seen."""
    told_to_stop: bool = False
    released: bool = False
    """The scheduler no longer wants to hear how it ended."""
    terminated_s: float | None = None
    failure: str | None = None
    """Why it never started, or why it is gone."""
    finished_at: float | None = None
    """When the last of its output was sent."""
    metered_until: float = 0.0

    @property
    def summary(self) -> HeldAttempt:
        assignment = self.assignment
        return HeldAttempt(job=assignment.job, number=assignment.attempt.number, image=assignment.work.image)

    @property
    def has_started(self) -> bool:
        return self.container is not None and self.container.started_at is not None

    @property
    def interruption(self) -> Interruption | None:
        seen = self.container
        if seen is None or seen.state == "running":
            return None
        if seen.was_signalled:
            return "stopped"
        if seen.guard == "alive" or not _ended_with_guard(seen):
            return None
        return "lease" if seen.guard == "expired" else "restart"

    @property
    def may_have_been_interrupted(self) -> bool:
        """Docker can report a job's death a moment before that of its guard."""
        if (seen := self.container) is None or seen.was_signalled or seen.ran_out_of_memory:
            return False
        return seen.guard == "alive" and seen.exit_code in (_SIGKILLED, _SIGTERMED)

    @property
    def has_succeeded(self) -> bool:
        return self.container is not None and self.container.exit_code == 0 and self.interruption is None

    @property
    def is_removable(self) -> bool:
        """One that has finished by itself stays until the scheduler has stored that."""
        seen = self.container
        has_finished = seen is not None and seen.state == "ended" and seen.exit_code is not None
        return self.told_to_stop and (self.released or not has_finished or self.interruption is not None)

    def next_step(self, now_s: float, grace_s: float) -> Step:
        if self.container and self.container.state == "running":
            if self.terminated_s is not None:
                return "kill" if now_s - self.terminated_s >= grace_s else "watch"
            return "terminate" if self.told_to_stop else "watch"
        has_ended = self.container is not None and self.container.state == "ended"
        if self.told_to_stop or self.failure or self.interruption or has_ended:
            return "finish"
        return "start" if self.container else "create"

    def report(self) -> JobReport:
        seen = self.container or Container("created")
        about = JobReport(
            job=self.assignment.job,
            attempt=self.assignment.attempt.number,
            state="starting",
            started_at=seen.started_at,
            interrupted=self.interruption,
        )
        if self.finished_at is None:
            state = "stopping" if self.told_to_stop else "starting" if seen.state == "created" else "running"
            return about.model_copy(update={"state": state})
        ending = {"exit_code": seen.exit_code, "reason": self._reason(), "ended_at": seen.ended_at or self.finished_at}
        return about.model_copy(update={"state": "ended", **ending})

    def _reason(self) -> str | None:
        if not (self.container and self.container.exit_code):
            return self.failure
        if self.container.ran_out_of_memory:
            return f"it ran out of its {self.assignment.work.memory // MIB} MiB of memory; submit it with more"
        return _EXIT_REASONS.get(self.container.exit_code, self.failure)


def _ended_with_guard(seen: Container) -> bool:
    """Or else by itself, some time before."""
    if seen.state == "created":
        return True
    if seen.guard == "terminated" and seen.ended_at and seen.guard_ended_at:
        # The job got the same SIGTERM, and may have answered with any code.
        return seen.ended_at >= seen.guard_ended_at - _SAME_MOMENT_S
    codes = (_SIGKILLED,) if seen.guard == "expired" else (_SIGKILLED, _FOUND_DEAD)
    return seen.exit_code in codes and not seen.ran_out_of_memory


class LocalAttempts:
    """All attempts on this runner, and the device time that they have used."""

    def __init__(self, started_at: float) -> None:
        self.started_at = started_at
        self.held: dict[tuple[str, int], LocalAttempt] = {}
        self._over: dict[str, int] = {}
        self._device_s = defaultdict[str, defaultdict[str, float]](lambda: defaultdict(float))

    def adopt(self, assignment: JobAssignment) -> LocalAttempt:
        """The time before this process started is not metered, since the last one may have reported it."""
        held = LocalAttempt(assignment, metered_until=self.started_at)
        self.held[assignment.job, assignment.attempt.number] = held
        return held

    def apply(self, update: JobAssignmentUpdate) -> list[LocalAttempt]:
        """Returns the new ones. An attempt waits for a later update until the one before it has gone."""
        for job, number in (*update.remove.items(), *((each.job, each.attempt.number - 1) for each in update.start)):
            self._over[job] = max(self._over.pop(job, 0), number)
        for (job, number), held in self.held.items():
            held.told_to_stop |= number <= self._over.get(job, 0)
            held.released |= number <= update.remove.get(job, 0) and job not in update.keep_finished
        new = [self.adopt(assignment) for assignment in update.start if self._may_start(assignment)]
        while len(self._over) > _REMEMBERED_JOBS:
            del self._over[next(iter(self._over))]
        return new

    def observe(self, held: LocalAttempt, container: Container | None, now: float) -> None:
        if container is None and held.container is not None:
            if held.container.state != "ended":
                held.failure = "its container was removed, but not by the runner; submit it again"
            container = held.container._replace(state="ended", ended_at=held.container.ended_at or now)
        held.container = container
        if container and container.started_at is not None:
            until = container.ended_at or now
            if (seconds := until - max(held.metered_until, container.started_at)) > 0:
                self._meter(held.assignment, seconds)
                held.metered_until = until

    def forget(self, held: LocalAttempt) -> None:
        del self.held[held.assignment.job, held.assignment.attempt.number]

    def reports(self) -> list[JobReport]:
        return [self.held[key].report() for key in sorted(self.held)]

    def used(self) -> dict[str, ResourceUsage]:
        return {tenant: ResourceUsage(device_s=dict(seconds)) for tenant, seconds in self._device_s.items()}

    def _may_start(self, assignment: JobAssignment) -> bool:
        is_running = any(job == assignment.job for job, _ in self.held)
        return assignment.attempt.number > self._over[assignment.job] and not is_running

    def _meter(self, assignment: JobAssignment, seconds: float) -> None:
        """What it holds, busy or not."""
        self._device_s[assignment.tenant]["cpu"] += seconds * assignment.work.cpus
        if assignment.attempt.gpus:
            self._device_s[assignment.tenant][assignment.attempt.device] += seconds * len(assignment.attempt.gpus)
