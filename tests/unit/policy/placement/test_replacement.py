"""Admission of a change to the models of running streams."""

import pytest

from dualplane.policy.placement.dry_run import predict_fit
from dualplane.policy.placement.replacement import judge_replacements, replaces_models
from dualplane.schemas.control.heartbeat import ModelReport
from dualplane.schemas.records.cluster import ModelRecord, StreamRecord, TenantRecord
from dualplane.schemas.site.models import ModelOptions
from dualplane.schemas.site.spec import StreamSpec, TenantSpec
from tests.support.fakes.cluster import MODEL, FakeCluster, device, loaded

CPU = [device("cpu")]
STREAMS = ["t/0", "t/1", "t/2", "t/3"]


def record(name="m", sha256=MODEL.sha256, **options):
    return ModelRecord(name=name, source=name, sha256=sha256, options=ModelOptions(**options))


NEW_FILE, OTHER = record(sha256="1"), record("other", "2")


def running(**spec):
    """Four streams of 10 frames/s on the box `a`, which takes 90."""
    cluster = FakeCluster()
    cluster.put(OTHER)
    cluster.box("a", CPU, loaded(CPU, 0.01), loaded(CPU, 0.001, model=OTHER))
    for name in STREAMS:
        cluster.stream(name, **{"fps": 10} | spec)
    assert set(cluster.schedule().values()) == {"a"}
    timed(cluster)
    return cluster


def timed(cluster, *reports, frame_s=0.01, **reported):
    cluster.box("a", CPU, loaded(CPU, frame_s), *reports, running=STREAMS, **reported)
    cluster.wait(1)


def with_records(cluster, *records):
    after = cluster.records.copy()
    for record in records:
        after.assume(record)
    return after


def judged(cluster, *records):
    return judge_replacements(cluster.records, with_records(cluster, *records), cluster.membership)


def stream(name, **spec):
    return StreamRecord(name=name, spec=StreamSpec(**{"model": "m", "fps": 10} | spec))


@pytest.mark.parametrize("model", [NEW_FILE, record(size=960), record(runtime="openvino"), record(fp16=True)])
def test_a_replacement_is_timed_first_and_refused_if_it_is_too_heavy(model):
    cluster = running()
    assert judged(cluster, model).to_load == {"a": [model]}
    timed(cluster, loaded(CPU, 0.04, model=model))
    refusals = judged(cluster, model).refusals
    assert list(refusals) == ["t/2", "t/3"]
    assert refusals["t/2"] == "a has room for 2.5 of the 10 frames/s asked of m; lower fps, or add a worker"
    assert judged(cluster, model, *(stream(name, fps=5) for name in STREAMS)).refusals == {}


def test_a_stream_that_changes_its_model_may_take_the_room_that_others_give_up():
    cluster = running()
    timed(cluster, loaded(CPU, 0.07, model=OTHER))
    assert list(judged(cluster, stream("t/0", model="other")).refusals) == ["t/0"]
    assert judged(cluster, stream("t/0", model="other"), stream("t/1", fps=1), stream("t/2", fps=1)).refusals == {}


def test_a_threshold_or_labels_need_no_admission_but_keep_their_room():
    cluster, stricter = running(), record(threshold=0.8, labels="coco")
    assert not replaces_models(cluster.records, with_records(cluster, stricter), cluster.membership)
    timed(cluster, loaded(CPU, 0.07, model=OTHER))
    assert list(judged(cluster, stricter, stream("t/0", model="other")).refusals) == ["t/0"]


@pytest.mark.parametrize(("frame_s", "refused"), [(0.04, 0), (0.052, 0), (0.08, 3)])
def test_a_full_worker_takes_a_replacement_that_is_no_heavier(frame_s, refused):
    cluster = running()
    timed(cluster, loaded(CPU, frame_s, model=NEW_FILE), frame_s=0.05)
    assert len(judged(cluster, NEW_FILE).refusals) == refused


def test_room_on_another_worker_counts_once_it_has_the_model_and_a_migrator_could_move_the_stream():
    cluster, report = running(), loaded(CPU, 0.04, model=NEW_FILE)
    cluster.box("b", CPU)
    timed(cluster, report)
    assert len(judged(cluster, NEW_FILE).refusals) == 2
    cluster.member("migrator", "migrator")
    cluster.wait(1)
    assert judged(cluster, NEW_FILE).to_load == {"b": [NEW_FILE]}
    cluster.box("b", CPU, report)
    cluster.wait(1)
    verdict = judged(cluster, NEW_FILE)
    assert (verdict.to_load, verdict.refusals) == ({}, {})


def test_another_kind_of_worker_is_tried_before_a_refusal():
    cluster = running()
    cluster.box("b", [device("cuda:0", "A2")])
    timed(cluster, loaded(CPU, 0.5, model=NEW_FILE))
    assert judged(cluster, NEW_FILE).to_load == {"b": [NEW_FILE]}


def test_a_replacement_that_would_miss_the_deadline_is_refused_though_there_is_room():
    cluster = running(fps=0.1, deadline=0.2)
    timed(cluster, loaded(CPU, 0.3, model=NEW_FILE))
    assert judged(cluster, NEW_FILE).refusals["t/0"].startswith("a cannot run m within 0.2 s; raise the deadline")


def test_a_replacement_that_does_not_fit_in_memory_is_refused():
    cluster = running()
    timed(cluster, ModelReport(identity=NEW_FILE.identity, state="failed", reason="it is full", lacks_memory=True))
    assert judged(cluster, NEW_FILE).refusals["t/0"].startswith("a cannot load model m: it is full; add a worker")


def test_a_replacement_stays_under_its_tenants_ceiling():
    cluster = running()
    cluster.put(TenantRecord(name="t", spec=TenantSpec(ceiling=0.5)))
    timed(cluster, loaded(CPU, 0.02, model=NEW_FILE))
    assert "tenant t has a ceiling of 50%" in judged(cluster, NEW_FILE).refusals["t/3"]


def test_a_live_stream_without_a_rate_counts_for_what_it_sends():
    cluster = running(fps=None)
    timed(cluster, loaded(CPU, 0.04, model=NEW_FILE), fps=10)
    assert len(judged(cluster, NEW_FILE).refusals) == 2


def test_a_second_stage_costs_its_time_for_each_object_also_in_a_dry_run():
    cluster, heavier = running(classify={"model": "other"}), record("other", "3")
    reports = loaded(CPU, 0.001, model=OTHER), loaded(CPU, 0.004, model=heavier)
    timed(cluster, *reports, stage_s={"classify": 0.001})
    assert judged(cluster, heavier).refusals == {}
    timed(cluster, *reports, stage_s={"classify": 0.005})
    verdict = judged(cluster, heavier)
    assert (verdict.demands["t/0"].extra_s, len(verdict.refusals)) == (pytest.approx(0.02), 1)
    fit = predict_fit(with_records(cluster, heavier), cluster.membership, verdict.demands)
    assert (fit.fits, fit.use["compute"]) == (False, pytest.approx(1.2 / 0.9, abs=0.001))


def test_a_second_stage_that_is_added_counts_for_one_object():
    cluster = running()
    timed(cluster, loaded(CPU, 0.06, model=OTHER))
    assert list(judged(cluster, stream("t/0", classify={"model": "other"})).refusals) == ["t/0"]


@pytest.mark.parametrize(("model", "placed"), [(MODEL, 4), (NEW_FILE, 2)])
def test_a_model_that_was_replaced_while_no_worker_ran_is_admitted_anew(model, placed):
    cluster = running()
    del cluster.beating["a"]
    assert set(cluster.schedule(10).values()) == {None}
    cluster.put(model)
    cluster.box("a", CPU, loaded(CPU, 0.04, model=model))
    assert list(cluster.schedule().values()).count("a") == placed
