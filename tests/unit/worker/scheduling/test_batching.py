import pytest

from dualplane.policy.batching.fair_queue import FairQueue
from dualplane.policy.batching.splitting import DeviceSpeed, Splitter
from dualplane.schemas.records.profiles import Cost
from dualplane.worker.scheduling.batching import Backlogs, DecodeSpacing, shed_late, take_batch
from tests.support.services.reorder_buffers import buffer_of, deliver


class Model:
    def __init__(self, most=32, **each_s):
        self.speeds = {device: DeviceSpeed(Cost(each_s=s), most) for device, s in (each_s or {"cpu": 0.001}).items()}


def streams(ready):
    return {buffer.stream: model for buffer, model in ready.items()}


def take(ready, splitter, now_s=0.0):
    """Starts the next batch, and names its device and its frames."""
    if taken := take_batch(streams(ready), FairQueue(), splitter, now_s, lambda frame: True):
        _, offer, batch = taken
        splitter.start(offer, len(batch))
        for buffer in [buffer for buffer in ready if not buffer.stream.waiting]:
            del ready[buffer]
        return offer.device, [f"{frame.stream.name}{frame.message.seq}" for frame in batch]
    return None


def test_a_batch_takes_the_earliest_deadlines_across_the_streams_of_one_model():
    shared, other = Model(most=3), Model()
    ready = {
        deliver(buffer_of("relaxed", deadline=2), 0, 1): shared,
        deliver(buffer_of("apart", deadline=1), 0): other,
        deliver(buffer_of("urgent", deadline=0.5), 0, 1): shared,
    }
    assert take(ready, Splitter({"cpu": 1})) == ("cpu", ["urgent0", "urgent1", "relaxed0"])


@pytest.mark.parametrize(
    ("each_s", "deadline", "slots", "size"),
    [(0.001, 1, 1, 20), (0.001, 1, 4, 5), (0.012, 1, 1, 4), (0.012, 0.04, 1, 2), (5, 1, 1, 1)],
)
def test_a_batch_stops_at_its_share_the_quantum_or_a_deadline(each_s, deadline, slots, size):
    ready = {deliver(buffer_of(deadline=deadline), *range(20)): Model(cpu=each_s)}
    assert len(take(ready, Splitter({"cpu": slots}))[1]) == size


def test_an_old_lossless_backlog_takes_turns_with_a_live_stream():
    model = Model(most=1)
    backlog = deliver(buffer_of("backlog", delivery="lossless"), *range(20))
    ready = {backlog: model, deliver(buffer_of("live"), 0, sent_at=60, now_s=60): model}
    turns = [take(ready, Splitter({"cpu": 1}), now_s)[1] for now_s in (60.01, 60.02)]
    assert turns == [["backlog0"], ["live0"]]


def test_a_device_that_would_miss_a_deadline_takes_only_frames_that_can_wait():
    model, splitter = Model(most=2, gpu=0.01, cpu=0.15), Splitter({"gpu": 1, "cpu": 2})
    ready = {deliver(buffer_of("tight", deadline=0.1), *range(30)): model}
    assert [take(ready, splitter), take(ready, splitter)] == [("gpu", ["tight0", "tight1"]), None]
    ready[deliver(buffer_of("lax", deadline=1), 0)] = model
    assert take(ready, splitter) == ("cpu", ["lax0"])


@pytest.mark.parametrize(("deadline", "taken"), [(0.16, None), (0.18, None), (0.2, ("cpu", ["t/cam2"]))])
def test_a_slow_device_leaves_a_frame_that_it_would_finish_only_just_in_time(deadline, taken):
    model, splitter = Model(most=2, gpu=0.01, cpu=0.15), Splitter({"gpu": 1, "cpu": 1})
    ready = {deliver(buffer_of(deadline=deadline), *range(30)): model}
    assert [take(ready, splitter), take(ready, splitter)] == [("gpu", ["t/cam0", "t/cam1"]), taken]


@pytest.mark.parametrize(
    ("options", "waited_s", "is_backlogged", "is_shed"),
    [
        ({"deadline": 0.1}, 0.05, True, True),
        ({"deadline": 0.1}, 0.05, False, False),
        ({"deadline": 0.1}, 0.03, True, False),
        ({"deadline": 0.05}, 0.03, True, False),
        ({"deadline": 0.1, "min_fps": 5}, 0.05, True, False),
    ],
    ids=["would be late", "no backlog", "in time", "never in time", "below its minimum"],
)
def test_under_a_backlog_a_frame_that_would_be_late_gives_way(options, waited_s, is_backlogged, is_shed):
    stream = deliver(buffer_of(**options), 0, sent_at=10, now_s=10).stream
    stream.served_s = 9.7
    assert bool(list(shed_late(stream, 0.045, 10 + waited_s, is_backlogged=is_backlogged))) == is_shed


def test_a_backlog_is_a_tenants_own_live_frames_waiting_for_a_second_without_a_break():
    backlogs, busy = Backlogs(), [deliver(buffer_of(f"busy/{name}"), 0).stream for name in "ab"]
    others = [deliver(buffer_of("calm/a"), 0).stream, deliver(buffer_of("calm/b", delivery="lossless"), 0, 1).stream]
    assert [backlogs.lasting(busy + others, now_s) for now_s in (0, 0.9, 1.1)] == [set(), set(), {"busy"}]
    assert [backlogs.lasting(others, 1.2), backlogs.lasting(busy + others, 1.3)] == [set(), set()]


def test_a_slow_device_helps_when_the_backlog_is_spread_over_many_models():
    splitter = Splitter({"gpu": 1, "cpu": 1})
    ready = {deliver(buffer_of(name), 0): Model(gpu=0.01, cpu=0.045) for name in "abcdefg"}
    assert [take(ready, splitter), take(ready, splitter)] == [("gpu", ["a0"]), ("cpu", ["e0"])]


def test_a_slow_image_shares_no_batch():
    model = Model()
    slow = deliver(buffer_of("slow"), 0, 1, image=b"GIF89a", sent_at=0.1, now_s=0.1)
    ready = {deliver(deliver(buffer_of("cam"), 0), 1, sent_at=0.2, now_s=0.2): model, slow: model}
    assert [take(ready, Splitter({"cpu": 1}), 0.2)[1] for _ in range(3)] == [["cam0", "cam1"], ["slow0"], ["slow1"]]


@pytest.mark.parametrize(("now_s", "first"), [(0.09, "quiet/cam"), (0.11, "noisy/cam")])
def test_after_expensive_decoding_a_tenant_lets_others_go_first_for_a_while(now_s, first):
    spacing = DecodeSpacing()
    spacing.note("noisy", 0.05, 0.0)
    ready = {deliver(buffer_of("noisy/cam", deadline=0.2), 0): Model(), deliver(buffer_of("quiet/cam"), 0): Model()}
    _, _, (frame,) = take_batch(streams(ready), FairQueue(), Splitter({"cpu": 1}), now_s, bool, spacing.yielding(now_s))
    assert frame.stream.name == first


def test_a_frame_that_is_deferred_counts_once_towards_its_streams_rate():
    buffer, model = deliver(buffer_of(delivery="lossless"), 0, 1), Model(most=1)
    buffer.stream.token_bucket.fps, first = 1.0, buffer.stream.waiting[0]
    assert take({buffer: model}, Splitter({"cpu": 1}), now_s=1.0)[1] == ["t/cam0"]
    buffer.put_back(first)
    assert take({buffer: model}, Splitter({"cpu": 1}), now_s=1.0)[1] == ["t/cam0"]
    assert take({buffer: model}, Splitter({"cpu": 1}), now_s=1.0) is None
    assert take({buffer: model}, Splitter({"cpu": 1}), now_s=2.0)[1] == ["t/cam1"]


@pytest.mark.parametrize(("tile_runs", "size"), [(None, 1), (9, 3), (0, 4)])
def test_a_frame_with_tiles_counts_for_all_its_runs_in_a_batch(tile_runs, size):
    buffer = deliver(buffer_of(tiles=True), *range(4))
    buffer.stream.stats.tile_runs = tile_runs
    assert len(take({buffer: Model()}, Splitter({"cpu": 1}))[1]) == size


@pytest.mark.parametrize(("tiles", "shed"), [(True, 1), (False, 0)])
def test_a_frame_whose_tiles_would_make_it_late_gives_way_to_a_newer_one(tiles, shed):
    assert len(list(shed_late(deliver(buffer_of(tiles=tiles), 0, 1).stream, 0.03, now_s=0))) == shed
