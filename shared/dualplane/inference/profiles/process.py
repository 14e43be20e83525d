"""Times a model on a device, in a process of its own.

A second copy of a model, and the buffers of its largest batch, would stay with the allocator of whoever loaded
them. A process gives everything back, on a GPU too, and can be held to a deadline.
"""

import asyncio
import os
import pickle
import sys
from asyncio.subprocess import PIPE
from pathlib import Path

from dualplane.inference.devices import Device
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.records.profiles import MEASURE_DEADLINE_S, Sample
from dualplane.schemas.site.models import ModelOptions
from dualplane.vision.errors import ModelError


async def measure(path: Path, options: ModelOptions, device: Device, *, budget_s: float = 2.0) -> list[Sample]:
    """Takes the time that the model takes to load, and about `budget_s` more. Raises `DualplaneError`.

    The first sample is of the model as it is configured.
    """
    deadline_s, timing = budget_s + MEASURE_DEADLINE_S, f"timing {path.name} on {device.id}"
    try:
        async with asyncio.timeout(deadline_s):
            status, output, errors = await _run_child(pickle.dumps((path, options, device, budget_s)))
    except TimeoutError:
        raise ModelError(f"{timing} took over {deadline_s:g} s; check it with `dualplane model try`") from None
    except OSError as error:
        raise Unavailable(f"{timing} could not start ({error.strerror}); check the memory and the limits") from None
    if status:
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2] or f"status {status}"
        raise ModelError(f"{timing} crashed ({cause}); check that there is memory to spare")
    answer: list[Sample] | DualplaneError = pickle.loads(output)
    if isinstance(answer, DualplaneError):
        raise answer
    return answer


async def _run_child(request: bytes) -> tuple[int, bytes, bytes]:
    command = sys.executable, "-P", "-m", __name__
    child = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=PIPE)
    try:
        output, errors = await child.communicate(request)
    finally:
        if child.returncode is None:
            child.kill()
        status = await child.wait()
    return status, output, errors


def _main() -> None:
    # Whatever a library or a plug-in prints must not get into the answer.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    from dualplane.inference.profiles.timing import time_batches

    answer: list[Sample] | DualplaneError
    try:
        answer = time_batches(*pickle.load(sys.stdin.buffer))
    except DualplaneError as error:
        answer = error
    with answers:
        pickle.dump(answer, answers)


if __name__ == "__main__":
    _main()
