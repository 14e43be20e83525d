import pytest

from benchmarks.serving.figures import Memory, Record, Turn, agrees, headlines, rate_fps


@pytest.mark.parametrize("since_s", [1.0, 1.07, 1.19, 1.31])
def test_batches_that_straddle_the_window_do_not_bend_the_rate(since_s):
    two_executors = [phase_s + 0.35 * batch for phase_s in (0.0, 0.1) for batch in range(20) for _ in range(8)]
    assert rate_fps(two_executors, since_s, since_s + 3) == pytest.approx(2 * 8 / 0.35, rel=0.015)


def test_an_arm_that_stops_gets_no_credit_for_its_burst():
    assert rate_fps([number / 1000 for number in range(30)], 0, 3) == 10
    assert rate_fps([], 0, 3) == 0


def test_a_ratio_compares_within_rounds_and_only_arms_that_ran():
    def record(*rates_fps):
        return Record([Turn(fps, 0, Memory(0, 0)) for fps in rates_fps])

    records = {224: {"dualplane": record(45, 90, 20), "bare": record(50, 100, 80)}, 64: {"bare": record(400)}}
    assert headlines(records) == {"share_of_limit": 0.9}
    records = {224: {"tuned": record(90), "mosec": record(60)}, 64: {"dualplane": record(50), "ray": record(40)}}
    assert headlines(records) == {"vs_mosec_tuned": 1.5, "vs_ray_tiny": 1.25}


def test_an_answer_may_differ_only_in_the_order_of_ties():
    expected = [("cat", 0.6), ("dog", 0.2), ("fox", 0.199)]
    assert agrees([("cat", 0.6), ("fox", 0.2), ("dog", 0.199)], expected)
    assert not agrees([("dog", 0.6), ("cat", 0.2), ("fox", 0.199)], expected)
    assert not agrees([("cat", 0.5), ("dog", 0.2), ("fox", 0.199)], expected)
    assert not agrees(expected[:2], expected)
