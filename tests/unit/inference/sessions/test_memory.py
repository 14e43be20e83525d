from unittest.mock import Mock

import numpy as np
import onnxruntime

from dualplane.inference.sessions import memory
from dualplane.inference.sessions.memory import MemoryReleasingSession


def test_a_run_that_releases_memory_gives_the_same_answer_and_comes_only_now_and_then(models, monkeypatch):
    clock, release = Mock(monotonic=Mock(return_value=0.0)), Mock()
    monkeypatch.setattr(memory, "time", clock)
    monkeypatch.setattr(memory, "release_unused_memory", release)
    session = MemoryReleasingSession(
        onnxruntime.InferenceSession(models / "squares.onnx", providers=["CPUExecutionProvider"])
    )
    feeds = {"images": np.random.default_rng(0).uniform(0, 255, (4, 3, 128, 128)).astype(np.float32)}

    answers, releases = [], []
    for clock.monotonic.return_value in (1.0, 11.0, 12.0, 22.0):
        answers.append(session.run(feeds)[0])
        releases.append(release.call_count)

    assert releases == [0, 1, 1, 2]
    assert all(np.array_equal(answer, answers[0]) for answer in answers)
