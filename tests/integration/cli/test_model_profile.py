"""`dualplane model profile`, on this machine and on a real cluster."""

import pytest

from dualplane.cli.views.profiles import plot, rows, runtime_lines, summary
from dualplane.policy.profiles.updates import ModelOnDevice, measured_profile
from dualplane.schemas.api.status import ProfileStatus
from dualplane.schemas.control.heartbeat import ModelTiming
from dualplane.schemas.records.profiles import RuntimeTrial
from tests.support.commands import json_lines, one_error, run
from tests.support.fakes.cluster import samples
from tests.support.waiting import until

TIMED = measured_profile(ModelOnDevice("abc", "Xeon"), samples(0.02), 0.0)


def test_a_model_is_timed_printed_and_plotted(models, tmp_path):
    words = [
        "model",
        "profile",
        models / "squares.onnx",
        "--device",
        "cpu",
        "--seconds",
        0.2,
        "--runtime",
        "onnxruntime",
    ]
    [found] = json_lines(run(*words, "--json", "--plot", tmp_path / "plot.PNG"))
    [cpu] = found["profiles"]
    assert cpu["profile"]["samples"][0]["compute_s"] > 0
    assert (tmp_path / "plot.PNG").read_bytes().startswith(b"\x89PNG")
    first, headings, *_ = run(*words).stdout.splitlines()
    assert first.endswith("ms a frame, measured")
    assert headings.startswith("INPUT")


def test_a_batch_that_was_not_timed_has_only_a_fitted_time():
    _, count, transfer, compute, fitted, *_ = list(rows(TIMED))[-1]
    assert (count, transfer, compute) == (32, None, None)
    assert float(fitted) == pytest.approx(32 * 20, rel=0.05)


def test_a_profile_shows_its_runtime_the_others_and_what_each_worker_runs():
    trial = RuntimeTrial(runtime="openvino", frame_s=0.01, reference_s=0.02, difference=0.0002)
    workers = {"a": ModelTiming(service_s=0.02, runtime="onnxruntime", runtime_fault="openvino is not installed")}
    status = ProfileStatus(models=[], profile=TIMED.model_copy(update={"trials": [trial]}), workers=workers)
    chosen, compared, running = runtime_lines(status)
    assert (chosen, running) == ("runtime: openvino", "  a runs it with onnxruntime: openvino is not installed")
    assert "10.00 ms a frame, against 20.00" in compared
    assert compared.endswith("differ by up to 0.0200%; used")


def test_an_estimate_says_so_and_a_name_stays_text_in_the_plot(tmp_path):
    estimate = ProfileStatus(models=[r"$\oops$"], profile=TIMED.model_copy(update={"samples": [], "correction": 1.5}))
    assert summary(estimate).endswith("estimated from other profiles; live frames take 1.50 times that")
    plot([estimate], tmp_path / "plot.svg")
    assert r"$\oops$ on Xeon" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["resnet-18", "--plot", "plot.docx"], "name a .png, .svg, .pdf file"),
        (["resnet-18", "--plot", "nowhere/plot.png"], "in a writable folder"),
        (["--size", "64"], "name the model"),
    ],
)
def test_a_mistake_is_told_before_any_timing(words, message):
    assert message in one_error(run("model", "profile", *words))


@pytest.mark.brokers
def test_a_cluster_times_its_models_by_itself(env):
    stored = until(lambda: json_lines(run("model", "profile", "--json", env=env))[0]["profiles"], patience_s=120)
    assert stored[0]["models"][0] in {"colours", "slow", "squares"}
    assert stored[0]["profile"]["samples"]
