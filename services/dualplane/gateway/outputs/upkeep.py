"""Stores what has changed about outputs' queues."""

from dualplane.gateway.outputs.queues import OutputQueues
from dualplane.gateway.state.site_plan import Step
from dualplane.gateway.state.writer import StateWriter
from dualplane.schemas.records.cluster import OutputRecord


async def tidy_outputs(editor: StateWriter, queues: OutputQueues) -> None:
    if not any(map(_is_untidy, editor.records.of(OutputRecord).values())):
        return
    async with editor.editing():
        for output in list(filter(_is_untidy, editor.records.of(OutputRecord).values())):
            if (tidied := await queues.tidied(output)) != output:
                await editor.perform(Step(output, tidied))


def _is_untidy(output: OutputRecord) -> bool:
    return bool(output.earlier) or output.queue_number is None
