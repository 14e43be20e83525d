import random

from dualplane.media.frames.sampling import ArrivalSampler, TimestampNormalizer


def test_sampling_keeps_the_rate_and_loses_nothing_to_jitter():
    fast, matched, chance = ArrivalSampler(5), ArrivalSampler(5), random.Random(0)
    assert sum(fast.keeps(number / 25) for number in range(2500)) == 501
    assert all(matched.keeps(number / 5 + chance.uniform(0, 0.1)) for number in range(500))


def test_offsets_rise_through_missing_and_restarting_timestamps():
    timeline = TimestampNormalizer(frame_s=1)
    assert [timeline.offset_s(time_s) for time_s in (50, 51, None, 53, 0, 1, 4)] == [0, 1, 2, 3, 4, 5, 8]
