"""Which waiting job starts next, and on which kind of GPU. The scheduler and the replay both decide by this.

floor = ClusterState(hosts)
for job, host, started_s in running:
    floor.occupy(job, host, started_s)
queue = in_order(waiting)
for slot in starts(floor, queue, now_s, may_use):
    ...  # It is on the floor already. Count it here, and `may_use` judges the next job by that.
later = forecast(floor, queue, now_s)
"""

from dualplane.policy.jobs.queue.floor import ClusterState
from dualplane.policy.jobs.queue.order import in_order, is_overdue, rank
from dualplane.policy.jobs.queue.rounds import MayUse, Rules, forecast, starts
from dualplane.policy.jobs.queue.terms import CPU, Booking, Host, QueuedJob, expected_end_s

__all__ = [
    "CPU",
    "Booking",
    "ClusterState",
    "Host",
    "MayUse",
    "QueuedJob",
    "Rules",
    "expected_end_s",
    "forecast",
    "in_order",
    "is_overdue",
    "rank",
    "starts",
]
