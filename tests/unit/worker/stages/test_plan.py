"""A stream's stages in the real pipeline, on ONNX Runtime. Only the broker is a stand-in."""

import asyncio
import gc
import io
import weakref
from types import SimpleNamespace
from unittest.mock import AsyncMock

import numpy as np
import pytest
from PIL import Image

from dualplane.inference import model as model_module
from dualplane.inference.devices import choose_device
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.codec import decode
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.records.profiles import Cost
from dualplane.schemas.site.models import ModelOptions
from dualplane.schemas.wire.frames import Origin
from dualplane.schemas.wire.results import ResultBatch
from dualplane.vision.decoders.boxes import report_arrays
from dualplane.worker.models.devices import Devices
from dualplane.worker.models.engine import OnnxEngine
from dualplane.worker.models.registry import ModelRegistry
from dualplane.worker.models.watchdog import Watch, Watchdog
from dualplane.worker.pipeline import DEFAULT_SCHEDULING, Pipeline
from dualplane.worker.stages.base import BatchStage
from dualplane.worker.stages.plan import BATCH_STAGES, plan_stages
from dualplane.worker.streams.checkpointer import Checkpointer
from dualplane.worker.telemetry.outcome_reporter import OutcomeReporter
from tests.support.samples.models import node, write_classifier, write_constant, write_graph, write_yolox
from tests.support.services.reorder_buffers import buffer_of, deliver
from tests.support.waiting import eventually

TINTS = {"red": (255, 190, 190), "green": (190, 255, 190), "blue": (190, 190, 255)}
CLASSIFY = {"classify": {"model": "colours"}, "deadline": 60}


def saved(pixels, kind="JPEG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, quality=95, subsampling=0)
    return file.getvalue()


def square(colour, kind="JPEG"):
    """The detector boxes it, since it is bright."""
    pixels = np.zeros((512, 512, 3), np.uint8)
    pixels[128:256, 256:384] = TINTS[colour]
    return saved(pixels, kind)


class OneSlot:
    """A pipeline with one slot. `runs` has the size of every run of each model."""

    def __init__(self, folder):
        self.results, self.tasks, self.runs, self.streams = [], [], {}, {}
        cache = SimpleNamespace(fetch=AsyncMock(side_effect=lambda name: folder / name))
        self.engine = OnnxEngine(choose_device("cpu"), 1, cache)
        devices, watchdog = Devices([self.engine]), Watchdog(30)
        self.registry = ModelRegistry(devices, watchdog, self.spawn, lambda: None)
        self.pipeline = Pipeline("w", devices, self.spawn, watchdog, DEFAULT_SCHEDULING, OutcomeReporter([]))
        self.spawn(self.pipeline.decoding.run())

    def spawn(self, work):
        self.tasks.append(asyncio.ensure_future(work))
        return self.tasks[-1]

    async def publish(self, tenant, keys, body, *, persistent):
        self.results += decode(body, ResultBatch).outcomes

    async def model(self, name):
        options = ModelOptions(decoder={"sharp": "classify", "looks": "embedding"}.get(name))
        model = self.registry.get(ModelRecord(name=name, source=name, sha256=name, options=options))
        await asyncio.wait_for(model.ready.wait(), 60)
        if name not in self.runs:
            model.expect({"cpu": Cost(each_s=1e-4)}, {})  # A warm-up on a busy machine must not decide the batch size.
            session, self.runs[name] = model.replicas["cpu"].model._session, []
            run = session.run_whole
            session.run_whole = lambda inputs: self.runs[name].append(len(inputs)) or run(inputs)
        return model

    async def run(self, origin=None, **streams):
        """Each stream, named after its tenant, is its settings and its images. They all arrive at once."""
        plans = []
        for tenant, (spec, _) in streams.items():
            buffer = buffer_of(f"{tenant}/cam", model="squares", **spec)
            models = {name: await self.model(name) for name in buffer.stream.spec.models}
            plans.append((plan_stages(buffer.stream.spec, models), buffer))
            self.streams[tenant] = buffer.stream
        for (plan, buffer), (_, images) in zip(plans, streams.values(), strict=True):
            for seq, image in enumerate(images):
                deliver(buffer, seq, image=image, origin=origin, sent_at=now_s(), now_s=now_s())
            checkpointer = Checkpointer(buffer.results, AsyncMock(lost=asyncio.Event()), lambda _: None)
            self.pipeline.attach(plan, buffer, checkpointer, self)
            self.spawn(checkpointer.run())
        await eventually(lambda: not any(stream.held for stream in self.streams.values()))

    def of(self, tenant):
        return [each for each in self.results if each.stream == f"{tenant}/cam"]

    def labels(self, tenant):
        return [found.classes[0].label if found.classes else None for r in self.of(tenant) for found in r.detections]


@pytest.fixture
async def worker(tmp_path):
    write_yolox(tmp_path / "squares")
    write_classifier(tmp_path / "colours")
    worker = OneSlot(tmp_path)
    yield worker
    children = [process._child for idle in worker.pipeline.decoding._idle.values() for process in idle]
    for task in worker.tasks:
        task.cancel()
    await asyncio.gather(*worker.tasks, return_exceptions=True)
    await asyncio.gather(worker.engine.close(), *(child.wait() for child in children))


@pytest.fixture
def decoded(monkeypatch):
    """Every image that the worker's own process decodes. No stall of a busy machine cuts a batch short."""
    images, decode_scaled = [], model_module.decode_scaled
    monkeypatch.setattr(model_module, "decode_scaled", lambda *given: images.append(given[0]) or decode_scaled(*given))
    monkeypatch.setattr("dualplane.worker.stages.decode.QUANTUM_S", 60.0)
    return images


async def test_key_points_follow_a_shrunk_frame_into_its_result(worker, tmp_path):
    rows = np.zeros((300, 9))
    rows[:2] = (8, 8, 24, 24, 0.9, 0, 10, 20, 0.75), (40, 40, 60, 60, 0.2, 0, 50, 50, 0.75)
    write_constant(tmp_path / "squares", {"out": rows}, [1, 3, 64, 64])
    await worker.run(Origin(size=(1024, 1024)), a=({"track": True, "deadline": 60}, [square("red")]))
    [found] = worker.of("a")[0].detections
    assert (found.box, found.keypoints) == ((128, 128, 384, 384), ((160, 320, 0.75),))


async def test_crops_of_several_frames_and_tenants_share_a_batch_and_each_frame_is_decoded_once(worker, decoded):
    red, green, blue = map(square, TINTS)
    await worker.run(a=(CLASSIFY, [red, green, blue]), b=(CLASSIFY, [blue]), plain=({"deadline": 60}, [green]))
    assert worker.runs == {"squares": [5], "colours": [4]}
    assert [worker.labels(each) for each in ("a", "b", "plain")] == [["red", "green", "blue"], ["blue"], [None]]
    assert [decoded.count(each) for each in (red, green, blue)] == [1, 2, 2]


async def test_streams_in_one_batch_keep_their_own_masks_sizes_and_thresholds(worker, decoded):
    def decode_all(tensors, placements, reporting):
        """On the model's input of 128 pixels: a person, a bicycle and a faint car, each lower than the last."""
        boxes = np.array([[8, 8, 40, 40], [48, 48, 64, 64], [90, 90, 120, 120]], np.float32)
        scores = np.array([0.9, 0.4, 0.05], np.float32)
        return [report_arrays(boxes, scores, np.arange(3), each, reporting) for each in placements]

    (await worker.model("squares")).replicas["cpu"].model._reading = SimpleNamespace(decode_all=decode_all)
    top = {"top": {"points": [[0, 0], [1, 0], [1, 0.4], [0, 0.4]]}}
    streams = {
        "plain": ({}, "person bicycle"),
        "low": ({"thresholds": {"car": 0.04, "bicycle": 0.5}}, "person car"),
        "high": ({"thresholds": {"*": 0.95, "bicycle": 0.2}}, "bicycle"),
        "large": ({"min_area": "5%"}, "person"),
        "masked": ({"masks": top}, "bicycle"),
        "tracked": ({"masks": top, "track": True}, "bicycle"),
        "by-label": ({"max_area": {"*": "1%", "bicycle": "9%"}, "track": True}, "bicycle"),
    }
    await worker.run(**{name: (CLASSIFY | spec, [square("red")]) for name, (spec, _) in streams.items()})
    found = {name: " ".join(each.label for each in worker.of(name)[0].detections) for name in streams}
    assert found == {name: labels for name, (_, labels) in streams.items()}
    assert (worker.runs["squares"], sum(worker.runs["colours"])) == ([7], 9)
    assert all(all(worker.labels(name)) for name in streams)


async def test_crops_share_a_batch_even_if_the_detector_takes_one_frame_at_a_time(worker, decoded):
    detector = await worker.model("squares")
    detector.replicas["cpu"].model.max_batch = 1
    detector.speeds["cpu"].limit_to(1)
    await worker.run(a=(CLASSIFY, [square(colour) for colour in TINTS]))
    assert (worker.runs, worker.labels("a")) == ({"squares": [1, 1, 1], "colours": [3]}, list(TINTS))


@pytest.mark.parametrize(("deadline", "first_batch"), [(60, 4), (39, 2)])
async def test_a_shared_batch_ends_where_it_would_miss_a_deadline(worker, decoded, deadline, first_batch):
    (await worker.model("squares")).expect({"cpu": Cost(fixed_s=10, each_s=10)}, {})
    images = [square("red")] * 2
    await worker.run(tight=(CLASSIFY | {"deadline": deadline}, images), lax=(CLASSIFY, images))
    assert (worker.runs["colours"][0], worker.labels("tight"), worker.labels("lax")) == (
        first_batch,
        *[["red"] * 2] * 2,
    )


async def test_a_tenant_pays_for_its_own_crops_only(worker, decoded):
    empty = saved(np.zeros((512, 512, 3), np.uint8))
    await worker.run(a=(CLASSIFY, [square("red")] * 3), b=(CLASSIFY, [square("red")]), none=(CLASSIFY, [empty]))
    stage_s = {tenant: stream.stats.stage_total_s for tenant, stream in worker.streams.items()}
    assert stage_s["a"]["classify"] == pytest.approx(3 * stage_s["b"]["classify"])
    assert stage_s["b"]["classify"] > stage_s["none"]["classify"] == 0
    charged = {tenant: totals.device_s["cpu"] for tenant, totals in worker.pipeline.meter.totals.items()}
    own = {tenant: sum(each.values()) for tenant, each in stage_s.items()}
    busy_s = worker.pipeline.meter.busy_s["cpu"]
    assert charged == pytest.approx({tenant: busy_s * each / sum(own.values()) for tenant, each in own.items()})


async def test_a_batch_takes_no_more_frames_than_it_may_keep_the_pixels_of(worker, decoded, monkeypatch):
    monkeypatch.setattr(model_module, "MAX_KEPT_BYTES", 2 * 512 * 512 * 3)
    await worker.run(a=(CLASSIFY, images := [square(colour) for colour in TINTS]))
    assert (worker.runs["squares"], worker.labels("a")) == ([2, 1], list(TINTS))
    assert [decoded.count(each) for each in images] == [1, 1, 1]


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"], ids=["in a slot", "in a child process"])
async def test_a_crop_has_the_detail_that_the_detector_did_not_need(worker, tmp_path, kind):
    nodes = [node("ReduceMax", ["images", "sides"], ["logits"], keepdims=0)]
    write_graph(tmp_path / "sharp", nodes, ["n", 3, 256, 256], {"logits": ["n", 3]}, {"sides": [2, 3]})
    pixels = np.zeros((1024, 1024, 3), np.uint8)
    pixels[256:384, 256:384] = (190, 170, 170)
    pixels[256:384, 256:384:4, 1] = 255  # At a quarter of the size or less, red is the brightest channel.
    await worker.run(a=(CLASSIFY | {"classify": {"model": "sharp"}}, [saved(pixels, kind)]))
    ((found,),) = [each.detections for each in worker.of("a")]
    assert (found.classes[0].label, found.classes[0].score > 0.6) == ("1", True)


async def test_a_model_that_is_no_classifier_fails_only_the_frames_that_need_it(worker, decoded):
    red, green = square("red"), square("green")
    await worker.run(a=(CLASSIFY | {"classify": {"model": "squares"}}, [red, red]), b=(CLASSIFY, [green]))
    reason = "classify needs the decoder classify, but its model has yolox; use another"
    assert [(each.status, each.reason) for each in worker.of("a")] == [("failed", reason)] * 2
    assert (worker.labels("b"), decoded.count(green)) == (["green"], 1)


@pytest.mark.parametrize(
    ("classifier", "other_image"), [("squares", None), ("colours", b"junk")], ids=["a stage fails", "a bad frame"]
)
async def test_an_error_keeps_no_pixels_alive_until_the_collector_runs(worker, monkeypatch, classifier, other_image):
    pixels, decode_scaled = [], model_module.decode_scaled

    def watched(*given):
        image = decode_scaled(*given)
        pixels.append(weakref.ref(image.pixels))
        return image

    await asyncio.gather(worker.model("squares"), worker.model(classifier))
    monkeypatch.setattr(model_module, "decode_scaled", watched)
    monkeypatch.setattr("dualplane.worker.streams.reorder_buffer.is_slow", lambda image: False)
    gc.disable()
    try:
        await worker.run(a=(CLASSIFY | {"classify": {"model": classifier}}, [red := square("red"), other_image or red]))
        assert pixels
        await eventually(lambda: all(each() is None for each in pixels))
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("stages", "label"), [({"embed": {"model": "looks"}}, "green"), ({"classify": {"model": "looks"}}, None)]
)
async def test_an_embedding_reaches_the_result_of_a_tracked_stream(worker, tmp_path, stages, label):
    write_classifier(tmp_path / "looks", described=False)
    await worker.run(a=(CLASSIFY | stages | {"track": True}, [square("green")]))
    ((found,),) = [each.detections for each in worker.of("a")]
    assert found.embedding == pytest.approx(np.array(TINTS["green"]) * 4 / 255, abs=0.15)
    assert (worker.labels("a"), found.track_id) == ([label], 0)


async def test_results_with_many_embeddings_go_in_several_messages_and_in_order(worker, tmp_path, decoded, monkeypatch):
    monkeypatch.setattr("dualplane.worker.streams.result_queue.MOST_EMBEDDING_VALUES", 6)
    write_classifier(tmp_path / "looks", described=False)
    worker.publish = AsyncMock(side_effect=worker.publish)
    await worker.run(a=({"embed": {"model": "looks"}, "deadline": 60}, [square("green")] * 5))
    sent = [decode(call.args[2], ResultBatch).outcomes for call in worker.publish.call_args_list]
    assert [[each.seq for each in message] for message in sent] == [[0, 1], [2, 3], [4]]


def specks(*corners, kind="JPEG"):
    """Too small for the detector in the whole frame. Its tiles start at x = 0, 96, 192, 288 and 384."""
    pixels = np.zeros((128, 512, 3), np.uint8)
    for left, top in corners:
        pixels[top : top + 16, left : left + 16] = TINTS["red"]
    return saved(pixels, kind)


def corners(result):
    return sorted((round(each.box[0]), round(each.box[1])) for each in result.detections)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"], ids=["in a slot", "in a child process"])
async def test_tiles_find_small_objects_once_for_the_later_stages_and_are_charged(worker, kind):
    image = specks(*(places := [(104, 16), (312, 64), (472, 96)]), kind=kind)
    await worker.run(a=(CLASSIFY | {"tiles": True}, [image]), plain=({"deadline": 60}, [specks(*places)]))
    assert (corners(worker.of("a")[0]), worker.labels("a")) == (places, ["red"] * 3)
    assert (corners(worker.of("plain")[0]), sum(worker.runs["squares"])) == ([], 2 + 5)
    stats = worker.streams["a"].stats
    assert (stats.frame_size, stats.tile_runs > 0, stats.stage_total_s["tiles"] > 0) == ((512, 128), True, True)


async def test_the_watchdog_allows_for_all_of_a_frames_tiles(worker, monkeypatch):
    service_s, expected_s = (await worker.model("squares")).replicas["cpu"].service_s, []
    monkeypatch.setattr(Watch, "restart", lambda watch, model, seconds: expected_s.append(seconds))
    await worker.run(a=({"tiles": True, "deadline": 60}, [specks()]))
    assert expected_s[-2:] == [service_s, 5 * service_s]


async def test_moving_tiles_run_only_what_changed_and_give_what_all_tiles_do(worker, decoded):
    images = [specks((32, 16), (448, top)) for top in (16, 48, 80, 80, 80)]
    spec = {"track": True, "deadline": 60}
    await worker.run(moving=(spec | {"tiles": {"moving": True}}, images))
    assert sum(worker.runs["squares"]) == len(images) + 5 + 1 + 1
    await worker.run(every=(spec | {"tiles": True}, images))
    assert [each.detections for each in worker.of("moving")] == [each.detections for each in worker.of("every")]
    assert corners(worker.of("moving")[-1]) == [(32, 16), (448, 80)]
    assert len({each.detections[0].track_id for each in worker.of("moving")}) == 1


class Priority(BatchStage):
    name = setting = "priority"

    def run(self, frames, replica):
        for frame in frames:
            frame.meta["priority"] = frame.plan.spec.priority


async def test_a_setting_of_zero_turns_its_stage_on_and_stages_keep_each_others_meta(worker, monkeypatch):
    stages = [*BATCH_STAGES, Brightness(), Priority()]
    monkeypatch.setattr("dualplane.worker.stages.plan.BATCH_STAGES", stages)
    monkeypatch.setattr("dualplane.worker.executor.BATCH_STAGES", stages)
    await worker.run(a=({"priority": 0, "deadline": 60}, [square("red", "PNG")]))
    assert [each.meta for each in worker.of("a")] == [{"brightest": 255, "priority": 0}]


class Brightness(BatchStage):
    name, needs_pixels = "brightness", True

    def run(self, frames, replica):
        for frame in frames:
            frame.meta["brightest"] = int(frame.pixels.pixels.max())


@pytest.mark.parametrize("kind", ["PNG", "TIFF"], ids=["in a slot", "in a child process"])
async def test_a_new_stage_needs_only_its_place_in_the_list_to_run_and_be_measured(worker, kind):
    BATCH_STAGES.append(stage := Brightness())
    try:
        await worker.run(a=(CLASSIFY | {"track": True}, [square("red", kind)]))
    finally:
        BATCH_STAGES.remove(stage)
    stats, names = worker.streams["a"].stats, ["decode", "detect", "crop", "classify", "brightness", "track", "events"]
    assert [(each.meta, each.detections[0].track_id) for each in worker.of("a")] == [({"brightest": 255}, 0)]
    assert list(stats.recent.stages().by_stage_ms) == list(stats.stage_total_s) == names
    assert list(stats.placement_costs(None))[-3:] == ["crop", "classify", "brightness"]
    assert stats.placement_costs(None)["brightness"] > 0
