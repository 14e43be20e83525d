"""What became of each output's messages: counted in memory, and saved to the database."""

import asyncio
import contextlib
import logging
import shlex
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, TypeVar

from dualplane.outputs.database import MAX_REMEMBERED, OutputsDatabase, StatsChange, Totals
from dualplane.outputs.messages import OutputMessage
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.errors import Unavailable, cause_and_fix
from dualplane.schemas.names import tenant_of

log = logging.getLogger(__name__)

T = TypeVar("T")
DropCause = Literal["backlog_full", "deleted"]
"""Why the service gave up messages that it had counted."""

OUTCOMES = ("sent", "rejected", "shed", "discarded")
_LOSS_SHOWN_S = 600.0
_LOSSES = {
    "backlog_full": "its backlog was full, and it has shed {shed} messages so far; make its endpoint work and keep up",
    "rejected_full": "it keeps no more rejected messages, and has shed {shed} so far; resend or discard those it has",
    "deleted": "it was deleted, and has discarded {discarded} messages unsent; let an output catch up before a prune",
    "overflow": "its queue filled while nobody read it, and RabbitMQ shed the oldest; keep an outputs service running",
    "queue_lost": "RabbitMQ lacked its queue, so it may have missed messages; check the broker's disk and log",
    "unreadable": "its queue held a batch that it could not read; run the same release on all services",
}


class OutputStats:
    """One output's counts and losses, and the ids of the messages that it has lately dealt with."""

    def __init__(self, output: str) -> None:
        self.output = output
        self.saved = Totals()
        self.unsaved = StatsChange()
        self.sending = asyncio.Lock()
        """Held while a message is under way."""
        self._handled: OrderedDict[str, None] = OrderedDict()

    @property
    def counts(self) -> Counter[str]:
        """By outcome, and `failures` and `gaps`."""
        return self.saved.counts + self.unsaved.counts

    def is_repeat(self, message: OutputMessage) -> bool:
        """By id alone, since results can come back in any order."""
        return message.id in self._handled

    def remember(self, ids: Iterable[str]) -> None:
        self._handled.update(dict.fromkeys(ids))
        while len(self._handled) > MAX_REMEMBERED:
            self._handled.popitem(last=False)

    def count_sent(self, message: OutputMessage) -> None:
        self._count(message, "sent")

    def count_failure(self) -> None:
        self.unsaved.counts["failures"] += 1

    def count_lost(self, messages: Iterable[OutputMessage], cause: DropCause) -> None:
        for message in messages:
            if not self.is_repeat(message):
                self._count(message, "shed" if cause == "backlog_full" else "discarded")
                self.note_loss(cause)

    def count_gap(self, cause: Literal["overflow", "unreadable"]) -> None:
        """A gap is a loss whose size nobody can know."""
        self.unsaved.counts["gaps"] += 1
        self.note_loss(cause)

    def note_loss(self, cause: str) -> None:
        if cause not in self.recent_losses():  # A flood must not fill the log.
            message = _LOSSES[cause].format_map(self.counts)
            log.warning("output %s: %s", self.output, message, extra={"tenant": tenant_of(self.output)})
        self.unsaved.losses[cause] = wall_s()

    def recent_losses(self) -> list[str]:
        losses = self.saved.losses | self.unsaved.losses
        return [cause for cause, at in losses.items() if wall_s() - at < _LOSS_SHOWN_S and cause in _LOSSES]

    def problems(self) -> list[str]:
        problems = [_LOSSES[cause].format_map(self.counts) for cause in self.recent_losses()]
        if self.saved.kept:
            cause, fix = cause_and_fix(self.saved.last_rejection, "see its log")
            problems.append(
                f"it keeps {self.saved.kept} rejected messages, the last because {cause}; "
                f"{fix}, then run `dualplane output resend {shlex.quote(self.output)}`"
            )
        return problems

    def _count(self, message: OutputMessage, outcome: str) -> None:
        self.remember([message.id])
        self.unsaved.counts[outcome] += 1
        self.unsaved.handled.append(message.id)
        if len(self.unsaved.handled) > 2 * MAX_REMEMBERED:
            del self.unsaved.handled[:MAX_REMEMBERED]


class StatsStore:
    """Every output's stats, and the thread in which the database is used."""

    def __init__(self, state_dir: Path) -> None:
        self.by_output: dict[str, OutputStats] = {}
        self.problem: str | None = None
        """Why the last save failed."""
        self._database = OutputsDatabase(state_dir)
        self._thread = ThreadPoolExecutor(1, "outputs")  # One, so that calls keep their order.
        self._saving = asyncio.Lock()

    def of(self, output: str) -> OutputStats:
        if output not in self.by_output:
            self.by_output[output] = OutputStats(output)
        return self.by_output[output]

    async def call(self, work: Callable[[OutputsDatabase], T]) -> T:
        """The work is done even if the caller is cancelled."""
        return await asyncio.shield(asyncio.get_running_loop().run_in_executor(self._thread, work, self._database))

    async def save(self) -> None:
        """Also reads the totals. Never raises: a broken disk must stop no alarm, and the counts wait in memory."""
        async with self._saving:
            changes = {name: each.unsaved for name, each in self.by_output.items() if each.unsaved != StatsChange()}
            for name, change in changes.items():
                stats = self.of(name)
                stats.saved.counts += change.counts  # At once, or a metric would dip meanwhile.
                stats.saved.losses |= change.losses
                stats.unsaved = StatsChange()
            try:
                totals = await self.call(lambda database: database.update(changes))
            except Unavailable as error:
                if str(error) != self.problem:
                    log.error("%s", error)
                self.problem = str(error)
                for name, change in changes.items():
                    stats = self.of(name)
                    stats.saved.counts -= change.counts
                    stats.unsaved.counts += change.counts
                    stats.unsaved.losses = change.losses | stats.unsaved.losses
            else:
                self.problem = None
                for name in {*totals, *self.by_output}:
                    self.of(name).saved = totals.get(name, Totals())

    async def load_handled(self, output: str) -> None:
        """Call on taking an output's lease, to learn what its last holder sent."""
        with contextlib.suppress(Unavailable):  # At worst a message is repeated.
            self.of(output).remember(await self.call(lambda database: database.handled_ids(output)))

    async def keep(self, output: str, message: OutputMessage, reason: str) -> None:
        """Returns once the rejected message is on disk."""
        at = wall_s()
        await self.call(lambda database: database.keep(output, message, reason, at))
        self.of(output).remember([message.id])
        await self.save()
