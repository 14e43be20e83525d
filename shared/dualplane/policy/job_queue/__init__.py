"""Which waiting job starts next, and on which kind of GPU. The scheduler and the replay both decide by this.

floor = Floor(hosts)
for job, host, started_s in running:
    floor.occupy(job, host, started_s)
queue = in_order(waiting)
for slot in starts(floor, queue, now_s, may_use):
    ...  # It is on the floor already. Count it here, and `may_use` judges the next job by that.
later = forecast(floor, queue, now_s)
"""

from dualplane.policy.job_queue.floor import Floor
from dualplane.policy.job_queue.order import in_order, is_overdue, rank
from dualplane.policy.job_queue.rounds import MayUse, Rules, forecast, starts
from dualplane.policy.job_queue.terms import CPU, Host, QueuedJob, Slot, expected_end_s

__all__ = [
    "CPU",
    "Floor",
    "Host",
    "MayUse",
    "QueuedJob",
    "Rules",
    "Slot",
    "expected_end_s",
    "forecast",
    "in_order",
    "is_overdue",
    "rank",
    "starts",
]
