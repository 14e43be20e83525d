from dualplane.media.frames.lag import LagDetector


def verdicts(video_s_each_second, unread):
    detector, stamp_s, found = LagDetector(), 1000.0, []
    assert not detector.is_behind(lambda: True)
    for now_s, (step_s, has_unread) in enumerate(zip(video_s_each_second, unread, strict=True)):
        stamp_s += step_s
        detector.note_packet(stamp_s, now_s)
        found.append(detector.is_behind(lambda has_unread=has_unread: has_unread))
    return found


def test_a_reader_at_half_speed_is_behind_until_it_has_caught_up():
    assert verdicts([0.5] * 9 + [4, 1], [True] * 11) == [False] * 7 + [True] * 2 + [False] * 2


def test_a_camera_whose_clock_is_slow_or_jumps_back_is_not_behind():
    assert not any(verdicts([0.5] * 60, [True, False] * 30))
    assert not any(verdicts([1, -900, 1, 1, 1, 1], [True, True, False, True, True, True]))
