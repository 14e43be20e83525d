"""`dualplane trace evaluate`."""

import json
import math

import pytest

from dualplane.cli.commands.trace import evaluate
from dualplane.schemas.errors import InvalidInput
from tests.support.commands import run
from tests.support.samples.job_histories import write_trace


def test_a_short_trace_is_scored_with_the_simple_estimator_and_says_so(tmp_path):
    durations_s = [100] * 17 + [100, 90, 400]
    done = run(
        "trace", "evaluate", write_trace(tmp_path, ((1000 * n, each) for n, each in enumerate(durations_s))), "--json"
    )
    got = json.loads(done.stdout)
    assert (got["method"], got["train_jobs"], got["tune_jobs"], got["test_jobs"]) == ("simple", 14, 3, 3)
    errors = [0, math.log(100 / 90), math.log(4)]
    for scored in (got, got["baselines"]["global_median"], got["baselines"]["last_5"]):
        assert scored["mae_ln"] == pytest.approx(sum(errors) / 3)
        assert scored["rmse_ln"] == pytest.approx(math.hypot(*errors) / math.sqrt(3))
        assert scored["within_25"] == pytest.approx(2 / 3)
    assert "the network needs 200 jobs and this trace has 20" in done.stderr


def test_a_few_jobs_are_refused(tmp_path):
    with pytest.raises(InvalidInput, match=r"too few finished jobs to split \(3\)"):
        evaluate(write_trace(tmp_path, [(0, 5)] * 3))


def test_without_pytorch_only_the_simple_estimator_can_be_scored(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("dualplane.cli.commands.trace.can_train", lambda: False)
    file = write_trace(tmp_path, ((number, 5) for number in range(200)))
    with pytest.raises(InvalidInput, match="install dualplane with the extra train"):
        evaluate(file)
    evaluate(file, simple=True)
    assert "last 5" in capsys.readouterr().out
