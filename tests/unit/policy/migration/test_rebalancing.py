from collections import Counter

import pytest

from dualplane.policy.migration.rebalancing import COOL_DOWN_S, MAX_MOVES, PATIENCE_S, Rebalancer
from dualplane.schemas.control.heartbeat import BACKLOG_FRAMES, LaneReport, StreamReport
from dualplane.schemas.control.messages import ProposeMove
from dualplane.schemas.records.cluster import Assignment, DrainRecord, Move
from tests.support.fakes.cluster import FakeCluster, proposed_moves

MOVE = Move(source="a", target="b", reason="why", at=0)


def cluster(service_s=0.01, **streams_by_worker):
    """Each worker runs so many streams, all at 10 frames/s."""
    fake = FakeCluster()
    fake.member("migrator", "m")
    for worker, count in streams_by_worker.items():
        names = [f"t/{worker}{number}" for number in range(count)]
        for name in names:
            fake.stream(name)
        fake.worker(worker, service_s, running=names, fps=10, bytes_per_s=1e6)
    fake.schedule()
    return fake


def directions(moves):
    return Counter(f"{move.source}>{move.target}" for move in moves)


def test_a_new_worker_attracts_load_until_it_is_even_and_says_why():
    moves = proposed_moves(cluster(a=6, b=6, new=0))
    assert directions(moves) == {"a>new": 2, "b>new": 2}
    assert "compute was at 60% and new's at 0%" in moves[0].reason


def test_a_new_worker_takes_its_share_of_streams_that_cost_next_to_nothing():
    assert directions(proposed_moves(cluster(service_s=1e-5, a=4, new=0))) == {"a>new": 2}


@pytest.mark.parametrize("streams", [{"a": 4, "b": 4}, {"a": 5, "b": 4}, {"a": 1, "b": 0}])
def test_nothing_moves_unless_it_helps(streams):
    assert proposed_moves(cluster(**streams)) == []


def test_a_spike_that_the_worker_can_take_moves_nothing():
    fake, rebalancer = cluster(a=4, b=0), Rebalancer()
    loaded = fake.beating["a"]
    for _ in range(5):
        for heartbeat in (loaded, loaded.model_copy(update={"streams": []})):
            fake.beating["a"] = heartbeat
            fake.wait(PATIENCE_S / 2)
            assert rebalancer.plan(fake.records, fake.membership, (), fake.now_s) == []


def test_moves_under_way_are_capped_and_a_moved_stream_cools_down():
    fake, rebalancer = cluster(service_s=0.004, a=20, b=0), Rebalancer()
    assert len(proposed_moves(fake)) == MAX_MOVES
    for number in range(20):
        rebalancer.note_move(f"t/a{number}", fake.now_s)
    assert proposed_moves(fake, rebalancer) == []
    fake.wait(COOL_DOWN_S)
    assert proposed_moves(fake, rebalancer)


@pytest.mark.parametrize("source", ["set", "learned"])
def test_a_full_link_sheds_streams_though_compute_is_even(source):
    fake = cluster(service_s=0.001, a=4, b=4)
    change = {"lanes": [LaneReport(broker="b", address="a", capacity_bytes_per_s=4.2e6, capacity_from=source)]}
    fake.beating["a"] = fake.beating["a"].model_copy(update=change)
    moves = proposed_moves(fake)
    assert set(directions(moves)) == {"a>b"}
    assert "a's link was at" in moves[0].reason


def test_a_drain_waits_for_nothing_and_the_drained_worker_gets_no_new_stream():
    fake = cluster(a=6, b=0)
    fake.put(DrainRecord(name="a"))
    assert directions(Rebalancer().plan(fake.records, fake.membership, (), fake.now_s)) == {"a>b": 6}
    fake.put(DrainRecord(name="b"))
    fake.stream("t/new")
    assert fake.schedule()["t/new"] is None


def reserved(fake):
    fake.schedule(requests=[ProposeMove(stream="t/a0", epoch=fake.records.epoch("t/a0"), move=MOVE)])
    assert fake.records.assignment("t/a0").move == MOVE
    return fake


def test_the_scheduler_commits_a_move_when_the_target_holds_the_stream_and_records_why():
    fake = reserved(cluster(a=1, b=0))
    assert [assignment.moving_to for name in "ab" for assignment in fake.orders()[name].start] == ["b", "b"]
    fake.member("worker", "a", {"t/a0": "starting"})
    fake.worker("b", 0.01, running=["t/a0"])
    assert fake.schedule() == {"t/a0": "b"}
    assert (fake.records.assignment("t/a0").moves, list(fake.orders()["a"].stop)) == ((MOVE,), ["t/a0"])


def test_a_stale_proposal_is_ignored():
    fake = cluster(a=1, b=0)
    fake.schedule(requests=[ProposeMove(stream="t/a0", epoch=fake.records.epoch("t/a0") - 1, move=MOVE)])
    assert fake.records.assignment("t/a0").move is None


@pytest.mark.parametrize(("dies", "owner"), [("a", "b"), ("b", "a"), ("m", "a")])
def test_a_death_in_mid_move_leaves_the_stream_with_one_owner(dies, owner):
    fake = reserved(cluster(a=1, b=0))
    del fake.beating[dies]
    assert (fake.schedule(after_s=5), fake.records.assignment("t/a0").move) == ({"t/a0": owner}, None)


def test_a_worker_without_its_data_link_loses_its_streams_and_gets_none_unless_all_are_as_badly_off():
    fake = cluster(a=1, b=0)
    healthy = fake.beating["b"]
    fake.member("worker", "a", {"t/a0": "starting"}, link_down=True)
    fake.beating["b"] = healthy.model_copy(update={"link_down": True})
    assert fake.schedule() == {"t/a0": "a"}
    fake.beating["b"] = healthy
    fake.stream("t/new")
    assert fake.schedule() == {"t/a0": "b", "t/new": "b"}
    assert fake.records.assignment("t/a0").moves[-1].reason == "a cannot reach RabbitMQ"


def with_lanes(fake, worker, capacity=None, **up):
    lanes = [
        LaneReport(broker=broker, address=broker, up=is_up, capacity_bytes_per_s=capacity)
        for broker, is_up in (up or {"one": True}).items()
    ]
    fake.beating[worker] = fake.beating[worker].model_copy(update={"lanes": lanes})


def test_a_full_link_and_full_devices_swap_streams():
    fake = cluster(a=9, b=9)
    for worker, fps, bytes_per_s in (("a", 10, 1e4), ("b", 1, 1e6)):
        fake.worker(worker, 0.01, running=[f"t/{worker}{n}" for n in range(9)], fps=fps, bytes_per_s=bytes_per_s)
        with_lanes(fake, worker, 10e6)
    assert set(directions(proposed_moves(fake))) == {"a>b", "b>a"}


def test_a_worker_near_its_limit_is_relieved_sooner():
    def moves_after_two_seconds(streams):
        fake, rebalancer = cluster(a=streams, b=0), Rebalancer()
        rebalancer.plan(fake.records, fake.membership, (), fake.now_s)
        fake.wait(2)
        return bool(rebalancer.plan(fake.records, fake.membership, (), fake.now_s))

    assert (moves_after_two_seconds(6), moves_after_two_seconds(9)) == (False, True)


def test_a_new_stream_is_expected_to_have_frames_like_its_models_others():
    fake = cluster(service_s=1e-4, a=2, b=3)
    with_lanes(fake, "a", 2.5e6)
    with_lanes(fake, "b", 10e6)
    fake.stream("t/new", fps=10)
    assert fake.schedule()["t/new"] == "b"


@pytest.mark.parametrize(("b_reaches_two", "moves"), [(True, {"a>b": 2}), (False, {})])
def test_streams_leave_a_worker_that_lacks_a_broker_which_others_reach(b_reaches_two, moves):
    fake = cluster(a=2, b=2)
    with_lanes(fake, "a", one=True, two=False)
    with_lanes(fake, "b", one=True, two=b_reaches_two)
    rebalancer = Rebalancer()
    assert proposed_moves(fake, rebalancer) == []
    assert directions(proposed_moves(fake, rebalancer)) == moves


def test_where_no_single_move_fits_two_streams_swap_places():
    fake = cluster(a=2, b=2)
    for worker, fps, bytes_per_s in (("a", 49, 1e6), ("b", 12, 4.6e6)):
        fake.worker(worker, 0.01, running=[f"t/{worker}{n}" for n in range(2)], fps=fps, bytes_per_s=bytes_per_s)
        with_lanes(fake, worker, 10e6)
    moves = proposed_moves(fake)
    assert directions(moves) == {"a>b": 1, "b>a": 1}
    assert "made room" in moves[1].reason


def test_a_workers_own_event_loop_counts_as_load():
    fake = cluster(a=4, b=4)
    fake.beating["a"] = fake.beating["a"].model_copy(update={"chores": 0.3})
    assert directions(proposed_moves(fake)) == {"a>b": 1}


def test_a_camera_whose_gate_is_shut_counts_on_the_link_for_what_it_declares():
    fake = FakeCluster()
    for worker, frame_bytes in (("a", 200_000), ("b", 10_000)):
        fake.stream(f"t/{worker}", fps=5)
        fake.worker(worker, 1e-4, running=[f"t/{worker}"], fps=0.2, bytes_per_s=0.2 * frame_bytes)
        with_lanes(fake, worker, 2e6)
    fake.schedule()
    fake.stream("t/new", fps=1)
    assert fake.schedule()["t/new"] == "b"


def with_backlogs(**workers):
    """Each worker is given as the frames a second that it can do, and those that it takes of each lossless stream."""
    fake = FakeCluster()
    fake.member("migrator", "m")
    for worker, (speed_fps, rates) in workers.items():
        reports = []
        for number, fps in enumerate(rates):
            fake.stream(name := f"t/{worker}{number}", delivery="lossless")
            fake.put(Assignment(name=name, worker=worker))
            epoch = fake.records.epoch(name)
            reports.append(StreamReport(stream=name, epoch=epoch, state="running", fps=fps, held=BACKLOG_FRAMES))
        fake.worker(worker, 1 / speed_fps)
        fake.beating[worker] = fake.beating[worker].model_copy(update={"streams": reports})
    fake.schedule()
    return fake


@pytest.mark.parametrize("source", [(50, (36, 22)), (20, (13, 8, 2))], ids=["a swap", "a move"])
def test_a_stream_with_a_backlog_would_fill_any_worker_so_it_moves_only_to_one_with_room(source):
    assert proposed_moves(with_backlogs(a=source, b=(50, (28, 14)))) == []
    assert directions(proposed_moves(with_backlogs(a=source, b=(50, ())))).keys() == {"a>b"}
