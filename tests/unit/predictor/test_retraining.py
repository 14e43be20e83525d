"""The process that trains never outlives its caller, and each of its failures is an ordinary error."""

import asyncio
import sys

import psutil
import pytest

from dualplane.policy.jobs.facts import JobFacts
from dualplane.predictor import retraining
from dualplane.runtime.service.timing import wait_until
from dualplane.schemas.errors import Unavailable

MORE_THAN_A_PIPE_HOLDS = [JobFacts(str(number), 0.0, 1.0) for number in range(20_000)]


@pytest.fixture
def train_with(tmp_path, monkeypatch):
    def train(script, jobs=()):
        (program := tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(program))
        return retraining.retrain_in_child(jobs, 0.0, tmp_path / "durations.onnx")

    return train


async def test_one_that_dies_before_it_has_read_the_jobs_is_reported(train_with):
    with pytest.raises(Unavailable, match="it ended with MemoryError; check the memory"):
        await train_with("echo MemoryError >&2; exit 1", MORE_THAN_A_PIPE_HOLDS)


async def test_one_that_passes_its_deadline_is_killed(train_with, tmp_path, monkeypatch):
    monkeypatch.setattr(retraining, "_DEADLINE_S", 0.1)
    with pytest.raises(Unavailable, match="it took over"):
        await train_with(f"for n in $(seq 300); do sleep 0.1; done; touch {tmp_path}/finished")
    assert not (tmp_path / "finished").exists()


async def test_one_whose_predictor_stops_is_killed(train_with, tmp_path):
    pid = tmp_path / "pid"
    training = asyncio.create_task(train_with(f"echo $$ >{pid}.new; mv {pid}.new {pid}; exec sleep 60"))
    assert await wait_until(pid.exists, 30)
    training.cancel()
    await asyncio.wait([training], timeout=30)
    assert training.cancelled()
    assert not psutil.pid_exists(int(pid.read_text()))
