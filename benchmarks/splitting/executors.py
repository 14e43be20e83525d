"""Real devices of unequal speed: threads on a core each, which the kernel holds to a CPU quota."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from dualplane.inference.devices import Device
from tests.support.testbed.quotas import Quota, cpu_quota

_PERIOD_US = 6000


class Executor:
    def __init__(self, name: str, device: Device) -> None:
        self.name = name
        self.device = device
        self.share = 1.0
        self.thread = ThreadPoolExecutor(1, thread_name_prefix=name)
        self._quota: Quota | None = None

    def confine(self, core: int, quota: Quota) -> None:
        thread_id = self.thread.submit(threading.get_native_id).result()
        os.sched_setaffinity(thread_id, {core})
        quota.add_thread(thread_id)
        self._quota = quota

    def throttle(self, share: float) -> None:
        """To this share of its core."""
        assert self._quota
        self.share = share
        self._quota.limit(share if share < 1 else None)


@contextlib.contextmanager
def executors(devices: dict[str, Device]) -> Iterator[list[Executor]]:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < len(devices):
        sys.exit(f"this benchmark needs {len(devices)} cores")
    with contextlib.ExitStack() as stack:
        made = [Executor(name, device) for name, device in devices.items()]
        for executor, core in zip(made, cores, strict=False):
            stack.callback(executor.thread.shutdown)
            try:
                executor.confine(core, stack.enter_context(cpu_quota(executor.name, _PERIOD_US)))
            except OSError as error:
                sys.exit(f"cannot set a CPU quota ({error}); run as root, or in a cgroup that is delegated to you")
        yield made
