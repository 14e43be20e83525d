import pytest

from dualplane.policy.profiles.profiling_plan import possible_tasks
from dualplane.policy.profiles.runtime_choice import why_left_out
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.records.profiles import RuntimeTrial
from tests.support.fakes.cluster import MODEL, FakeCluster, device, loaded

PLAIN = device("cpu", "xeon")
BOTH = PLAIN.model_copy(update={"runtimes": ("onnxruntime", "openvino")})
WON = RuntimeTrial(runtime="openvino", frame_s=0.01, reference_s=0.02, difference=1e-5)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"frame_s": 0.019}, "hardly faster"),
        ({"frame_s": 0.03}, "slower"),
        ({"difference": 0.02}, "answers differ"),
        ({"difference": None}, "cannot be checked"),
        ({"left_out": "it crashed"}, "it crashed"),
    ],
)
def test_a_runtime_must_be_clearly_faster_and_agree(changes, reason):
    assert why_left_out(WON) is None
    assert reason in why_left_out(WON.model_copy(update=changes))


def test_a_profile_is_measured_again_only_where_a_runtime_is_new_to_it():
    def tasks():
        cluster.wait(1)
        return [(task.model.name, task.worker) for task in possible_tasks(cluster.records, cluster.membership)]

    cluster = FakeCluster()
    cluster.put(named := ModelRecord(name="named", source="", sha256="1", options=MODEL.options.on("onnxruntime")))
    for model in (MODEL, named):
        cluster.profile("xeon", 0.02, model=model)
    cluster.box("a", [PLAIN])
    assert tasks() == []
    cluster.box("b", [BOTH])
    assert tasks() == [(MODEL.name, "b")]
    cluster.profile("xeon", 0.02, trials=[WON.model_copy(update={"left_out": "it is slower"})])
    assert tasks() == []


@pytest.mark.parametrize(
    ("timing", "is_told"),
    [
        ({"runtime": "onnxruntime"}, True),
        ({"runtime": "openvino"}, False),
        ({"runtime": "onnxruntime", "runtime_fault": "not installed"}, False),
        ({}, False),  # A worker of an earlier release.
    ],
)
def test_a_worker_is_told_the_choice_until_it_follows_or_cannot(timing, is_told):
    cluster = FakeCluster()
    cluster.profile("xeon", 0.01, trials=[WON])
    cluster.box("a", [BOTH], loaded([BOTH], 0.02, profiled=True, **timing))
    cluster.wait(1)
    told = [update.runtimes for update in cluster.orders().values()]
    assert told == [{MODEL.identity: {"cpu": "openvino"}}] * is_told


def test_a_model_that_names_openvino_is_not_timed_on_a_worker_without_it():
    cluster = FakeCluster()
    cluster.put(ModelRecord(name="named", source="", sha256="1", options=MODEL.options.on("openvino")))
    cluster.box("a", [PLAIN.model_copy(update={"runtimes": ("onnxruntime",)})])
    cluster.box("b", [BOTH])
    cluster.wait(1)
    tasks = possible_tasks(cluster.records, cluster.membership)
    assert [task.worker for task in tasks if task.model.name == "named"] == ["b"]
