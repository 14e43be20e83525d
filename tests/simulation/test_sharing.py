"""Tenants on the real scheduler, migrator and workers, on virtual time. Shares are of what the workers can do."""

import pytest

from tests.support.clusters.virtual import WORKER_FPS, Camera, play

HALVES = {"owner": {"guaranteed": 0.5}, "other": {"guaranteed": 0.5}}


def cameras(tenant, count, rate, options=None, **more):
    return [Camera(f"{tenant}/{number}", rate, options or {}, **more) for number in range(count)]


@pytest.mark.parametrize("obeys", [True, False])
def test_a_flood_with_the_earliest_deadlines_delays_only_itself(obeys):
    flood = cameras("other", 4, 80, {"fps": 7, "deadline": 0.2}, obeys=obeys)
    played = play(cameras("owner", 4, 7, {"fps": 7}) + flood, HALVES, end_s=20)
    assert played.statuses("owner") == {"ok"}
    assert played.share("other", 8, 20) > 0.5
    assert played.unanswered == {}


@pytest.mark.parametrize(
    ("owner", "borrower"),
    [
        (cameras("owner", 4, lambda at_s: 7 * (at_s > 15), {"fps": 7}), cameras("other", 4, 30)),
        (cameras("owner", 4, 7, {"fps": 7}, added_s=15), cameras("other", 4, 14, {"fps": 14})),
    ],
    ids=["from a flood", "from declared rates"],
)
def test_an_idle_share_is_lent_and_taken_back_without_costing_its_owner_a_frame(owner, borrower):
    played = play(owner + borrower, HALVES, end_s=26)
    assert played.share("other", 7, 15) > 0.8
    assert played.statuses("owner") == {"ok"}
    assert played.share("other", 18, 26) == pytest.approx(0.56, abs=0.05)


def test_a_lossless_borrower_is_slowed_and_loses_nothing():
    backlog = cameras("other", 2, 60, {"delivery": "lossless"}, stops_s=12)
    played = play(cameras("owner", 4, lambda at_s: 7 * (at_s > 8), {"fps": 7}) + backlog, HALVES, end_s=20, drain_s=8)
    assert played.share("other", 4, 8) > 0.9
    assert (played.statuses("owner"), played.statuses("other"), played.unanswered) == ({"ok"}, {"ok"}, {})


@pytest.mark.parametrize("delivery", ["live", "lossless"])
def test_a_ceiling_holds_on_an_idle_pool(delivery):
    played = play(cameras("capped", 2, 30, {"delivery": delivery}), {"capped": {"ceiling": 0.3}}, end_s=18)
    assert played.share("capped", 6, 18) == pytest.approx(0.3, abs=0.04)


def test_a_few_lossless_frames_get_their_turn_while_a_flood_elsewhere_fills_the_ceiling():
    few = Camera("capped/few", lambda at_s: 10 * (8 < at_s < 8.3), {"delivery": "lossless"})
    played = play([Camera("capped/flood", 40), few], {"capped": {"ceiling": 0.15}}, workers=2, end_s=22)
    assert (played.statuses("capped/few"), played.unanswered) == ({"ok"}, {})


def test_a_bandwidth_limit_holds():
    played = play(cameras("capped", 2, 20), {"capped": {"max_bandwidth": 12}}, end_s=18)  # A frame is one byte.
    assert played.rates("capped", 8, 18)["ok"] == pytest.approx(12, abs=1.5)


def test_weights_count_and_the_number_of_streams_does_not():
    streams = cameras("a", 2, 50) + cameras("b", 2, 50) + cameras("c", 4, 25)
    played = play(streams, {"a": {"weight": 3}, "b": {"weight": 2}, "c": {}}, workers=2, end_s=20)
    assert [played.share(tenant, 6, 20, workers=2) for tenant in "abc"] == pytest.approx(
        [3 / 6, 2 / 6, 1 / 6], abs=0.03
    )


def test_streams_move_aside_to_gather_the_room_that_a_guarantee_needs():
    others = cameras("other", 4, 15, {"fps": 15, "min_fps": 15})
    played = play([Camera("owner/big", 50, {"fps": 50}, added_s=6), *others], HALVES, workers=2, end_s=20)
    last = played.assignments[-1]
    assert [name for name, each in last.items() if each.worker == last["owner/big"].worker] == ["owner/big"]
    assert (played.statuses("owner", 11), played.statuses("other", 11), played.unanswered) == ({"ok"}, {"ok"}, {})


@pytest.mark.parametrize("delivery", ["live", "lossless"])
def test_a_borrower_that_cannot_slow_or_move_is_paused_until_there_is_room(delivery):
    borrowers = cameras("other", 4, 14, {"fps": 14, "min_fps": 14, "delivery": delivery}, stops_s=36)
    played = play(cameras("owner", 4, 7, {"fps": 7}, added_s=6, stops_s=20) + borrowers, HALVES, end_s=48)
    paused = [each for each in played.assignments[19].values() if each.paused]
    assert [each.name.split("/")[0] for each in paused] in (["other"], ["other", "other"])
    assert "another tenant needs the capacity that it borrowed" in paused[0].reason
    assert all(each.worker for each in played.assignments[-1].values())
    assert (played.statuses("owner"), played.unanswered) == ({"ok"}, {})
    assert delivery == "live" or played.statuses("other") == {"ok"}


UNEQUAL = (0.3, 0.45, 0.75)
"""Together they do 100 frames a second."""


def mixed(tenant, count, fps, options=None, **more):
    """Half of them have a deadline of 0.5 s."""
    deadlines = [{"deadline": (0.5, 1)[number % 2]} for number in range(count)]
    return [Camera(f"{tenant}/{n}", fps / count, own | (options or {}), **more) for n, own in enumerate(deadlines)]


def missed_since(played, owner, since_s):
    deadlines_s = {camera.name: camera.options["deadline"] for camera in owner}
    own = [each for each in played.outcomes if each.stream in deadlines_s and each.sent_s >= since_s]
    assert {each.stream for each in own} == set(deadlines_s)
    return [each for each in own if each.status != "ok" or each.seen_s - each.sent_s > deadlines_s[each.stream]]


def test_after_a_stall_an_owner_beside_a_live_borrower_is_soon_at_its_full_rate():
    owner = mixed("owner", 4, 0.4 * WORKER_FPS, {"fps": 0.1 * WORKER_FPS}, added_s=5)
    borrower = mixed("other", 4, 1.5 * WORKER_FPS, {"fps": 0.175 * WORKER_FPS})
    played = play(owner + borrower, HALVES, workers=[lambda at_s: 0.25 if at_s in (6, 7) else 1], end_s=13)
    assert "dropped" in played.statuses("owner")
    assert missed_since(played, owner, 10) == []


@pytest.mark.parametrize("declared", [{"fps": 10}, {}], ids=["declared", "undeclared"])
def test_on_unequal_workers_an_owner_is_admitted_and_on_time_at_once(declared):
    owner = mixed("owner", 4, 40, declared, added_s=7)
    played = play(owner + mixed("other", 6, 130, {"fps": 11.5}), HALVES, workers=UNEQUAL, end_s=13)
    assert missed_since(played, owner, 9) == []
