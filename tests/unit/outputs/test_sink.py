"""The pauses between tries."""

from dualplane.outputs import sink


def test_pauses_double_up_to_a_limit_with_jitter():
    assert [sink.retry_pause_s(failures, 1.0) for failures in (1, 2, 3, 10**6)] == [0.5, 1, 2, 30]
    assert sink.retry_pause_s(3, 0.0) == 1
