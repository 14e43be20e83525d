"""The real worker and producers under overload, on virtual time."""

from tests.support.clusters.virtual import Camera, play

OPTIONS = {"door": {"priority": 1}, "yard": {}, "lane": {}, "shed": {"priority": -1, "min_fps": 2}}
OVERLOAD_S, END_S = 40, 60


def test_streams_slow_down_by_priority_instead_of_all_being_late_and_then_recover():
    def rate(at_s):
        return 30 if at_s < OVERLOAD_S else 10

    played = play([Camera(f"default/{name}", rate, options) for name, options in OPTIONS.items()], end_s=END_S)
    during = {name: played.rates(f"default/{name}", 10, OVERLOAD_S) for name in OPTIONS}
    assert set(during["door"]) == {"ok"}
    assert 1.8 < during["shed"]["ok"] < 2.2
    assert 12 < during["yard"]["ok"] < 20
    assert sum(each["late"] for each in during.values()) < 0.5
    assert played.statuses("default", OVERLOAD_S + 10) == {"ok"}
    assert played.unanswered == {}


def test_a_stream_with_a_hopeless_deadline_slows_no_other():
    others = [Camera(f"default/other-{number}", 12) for number in range(3)]
    played = play([*others, Camera("default/hasty", 12, {"deadline": 0.002})], end_s=OVERLOAD_S)
    assert played.statuses("default/other") == {"ok"}
    assert "late" in played.statuses("default/hasty")
    assert played.unanswered == {}
