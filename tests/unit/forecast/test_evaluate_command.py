"""`dualplane trace evaluate`."""

import functools
import json
import math

import pytest

from dualplane.cli.commands.trace import evaluate
from dualplane.forecast import training
from dualplane.schemas.errors import InvalidInput
from tests.support.commands import run


@pytest.fixture
def trace(tmp_path):
    def write(rows):
        lines = [f"{number},{submit_s},{duration_s}" for number, (submit_s, duration_s) in enumerate(rows)]
        (tmp_path / "trace.csv").write_text("\n".join(["job_id,submit_s,duration_s", *lines]) + "\n")
        return tmp_path / "trace.csv"

    return write


def test_a_short_trace_is_scored_with_the_simple_estimator_and_says_so(trace):
    durations_s = [100] * 17 + [100, 90, 400]
    done = run("trace", "evaluate", trace((1000 * n, each) for n, each in enumerate(durations_s)), "--json")
    got = json.loads(done.stdout)
    assert (got["method"], got["train_jobs"], got["tune_jobs"], got["test_jobs"]) == ("simple", 14, 3, 3)
    errors = [0, math.log(100 / 90), math.log(4)]
    for scored in (got, got["baselines"]["global_median"], got["baselines"]["last_5"]):
        assert scored["mae_ln"] == pytest.approx(sum(errors) / 3)
        assert scored["rmse_ln"] == pytest.approx(math.hypot(*errors) / math.sqrt(3))
        assert scored["within_25"] == pytest.approx(2 / 3)
    assert "the network needs 200 jobs and this trace has 20" in done.stderr


@pytest.mark.parametrize("gap_s", [0, 100], ids=["all at once", "all alike"])
def test_an_odd_trace_gets_finite_scores(trace, capsys, monkeypatch, gap_s):
    monkeypatch.setattr(training, "Recipe", functools.partial(training.Recipe, members=1, epochs=1))
    evaluate(trace((gap_s * number, 5) for number in range(200)), as_json=True)
    got = json.loads(capsys.readouterr().out)
    assert all(math.isfinite(got[key]) for key in ("mae_ln", "rmse_ln", "within_25", "coverage_80"))


def test_a_few_jobs_are_refused(trace):
    with pytest.raises(InvalidInput, match=r"too few finished jobs to split \(3\)"):
        evaluate(trace([(0, 5)] * 3))


def test_without_pytorch_only_the_simple_estimator_can_be_scored(trace, capsys, monkeypatch):
    monkeypatch.setattr("dualplane.cli.commands.trace.can_train", lambda: False)
    file = trace((number, 5) for number in range(200))
    with pytest.raises(InvalidInput, match="install dualplane with the extra train"):
        evaluate(file)
    evaluate(file, simple=True)
    assert "last 5" in capsys.readouterr().out
