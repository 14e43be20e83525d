"""Which queues an output has, through its edits. Pure."""

import itertools

from dualplane.schemas.records.cluster import OutputRecord


def with_queues(new: OutputRecord, old: OutputRecord | None) -> OutputRecord:
    """`new` as it is to be stored in place of `old`, whose queue it keeps unless it selects something else."""
    if old is None:
        return new.model_copy(update={"queue_number": 0})
    kept = new.model_copy(update={"queue_number": old.queue_number, "earlier": old.earlier})
    return kept if kept.selection == old.selection else with_new_queue(new, old)


def with_new_queue(new: OutputRecord, old: OutputRecord) -> OutputRecord:
    """With the lowest free number, so that a site file applied to a store that was lost finds its queue again."""
    update = {"earlier": old.selections}
    numbered = (new.model_copy(update={**update, "queue_number": number}) for number in itertools.count())
    return next(each for each in numbered if each.selection not in old.selections)
