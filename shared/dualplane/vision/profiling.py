"""Times a model on a device, in a process of its own.

A second copy of a model, and the buffers of its largest batch, would stay with the allocator of whoever loaded
them. A process gives everything back, on a GPU too, and can be held to a deadline.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path

from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.model_options import ModelOptions
from dualplane.schemas.profiles import MEASURE_DEADLINE_S, Sample
from dualplane.vision.devices import Device
from dualplane.vision.errors import ModelError


def measure(path: Path, options: ModelOptions, device: Device, *, budget_s: float = 2.0) -> list[Sample]:
    """Blocks for the time that the model takes to load, and about `budget_s` more. Raises `DualplaneError`.

    The first sample is of the model as it is configured.
    """
    deadline_s = budget_s + MEASURE_DEADLINE_S
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=pickle.dumps((path, options, device, budget_s)),
            capture_output=True,
            timeout=deadline_s,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise ModelError(f"timing {path.name} on {device.id} took over {deadline_s:g} s; use a smaller model") from None
    if child.returncode:
        last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = last_words or f"status {child.returncode}"
        raise ModelError(f"timing {path.name} on {device.id} crashed ({cause}); check that there is memory to spare")
    answer: list[Sample] | DualplaneError = pickle.loads(child.stdout)
    if isinstance(answer, DualplaneError):
        raise answer
    return answer


def _answer_parent() -> None:
    # Whatever a library or a plug-in prints must not get into the answer.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    from dualplane.vision.timed_batches import time_batches

    answer: list[Sample] | DualplaneError
    try:
        answer = time_batches(*pickle.load(sys.stdin.buffer))
    except DualplaneError as error:
        answer = error
    with answers:
        pickle.dump(answer, answers)


if __name__ == "__main__":
    _answer_parent()
