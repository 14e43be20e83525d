from concurrent.futures import ThreadPoolExecutor

import pytest

from dualplane.inference.gpu.timing import GpuTimer, thread_gpu_s


def test_runs_that_overlap_share_the_time_and_each_thread_has_its_own_total():
    timer = GpuTimer(iter([0.0, 2.0, 6.0, 7.0, 100.0, 101.0]).__next__)
    ours, theirs, before_s = timer.running(), timer.running(), thread_gpu_s()
    with ThreadPoolExecutor(1) as other:
        with ours:
            other.submit(theirs.__enter__).result()
        other.submit(theirs.__exit__, None, None, None).result()
        assert other.submit(thread_gpu_s).result() == 4 / 2 + 1
    assert thread_gpu_s() - before_s == pytest.approx(2 + 4 / 2)
    with timer.running():  # The idle time since is nobody's.
        pass
    assert thread_gpu_s() - before_s == pytest.approx(5)
