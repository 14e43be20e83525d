"""Times a model on a device, with each runtime that may run it, in processes of their own.

A second copy of a model, and the buffers of its largest batch, would stay with the allocator of whoever loaded
them. A process gives everything back, on a GPU too, and can be held to a deadline.
"""

import asyncio
import os
import pickle
import sys
from asyncio.subprocess import PIPE
from pathlib import Path
from typing import Any, Literal

from dualplane.inference.devices import Device
from dualplane.inference.runtimes.openvino_library import installed_runtimes
from dualplane.inference.runtimes.openvino_session import openvino_settings
from dualplane.policy.profiles.runtime_choice import why_left_out, why_not_tried
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.records.profiles import MEASURE_DEADLINE_S, Measurement, RuntimeTrial, Sample
from dualplane.schemas.site.models import ModelOptions
from dualplane.vision.errors import ModelError

_PRECISIONS = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


async def measure(path: Path, options: ModelOptions, device: Device, *, budget_s: float = 2.0) -> Measurement:
    """Each step loads the model, and takes about `budget_s` more. Raises `DualplaneError`."""
    timer = _Timer(path, device, budget_s)
    samples = await timer.samples(options)
    if settings := openvino_settings(options, device, slots=1):
        trial = await timer.trial(options)
        # It was asked for, so it is used whatever the trial shows.
        asked_for = {"precision": _PRECISIONS[settings.precision], "left_out": None}
        return Measurement(samples=samples, trials=[trial.model_copy(update=asked_for)])
    if device.kind != "cpu" or options.required_runtime or "openvino" not in installed_runtimes():
        return Measurement(samples=samples)
    if reason := why_not_tried(samples):
        return Measurement(samples=samples, trials=[RuntimeTrial(runtime="openvino", left_out=reason)])
    trial = await timer.trial(options.on("openvino"))
    if not (reason := why_left_out(trial)):
        try:
            samples = await timer.samples(options.on("openvino"))
        except ModelError as error:
            reason = str(error)
    return Measurement(samples=samples, trials=[trial.model_copy(update={"left_out": reason})])


class _Timer:
    """The steps of one measurement. They share a deadline, and each has a process, so that a crash costs only it."""

    def __init__(self, path: Path, device: Device, budget_s: float) -> None:
        self._path, self._device, self._budget_s = path, device, budget_s
        self._limit_s = budget_s + MEASURE_DEADLINE_S
        self._deadline_s = asyncio.get_running_loop().time() + self._limit_s

    async def samples(self, options: ModelOptions) -> list[Sample]:
        samples: list[Sample] = await self._run("samples", options)
        return samples

    async def trial(self, options: ModelOptions) -> RuntimeTrial:
        try:
            trial: RuntimeTrial = await self._run("trial", options)
        except ModelError as error:
            return RuntimeTrial(runtime="openvino", left_out=str(error))
        return trial

    async def _run(self, step: Literal["samples", "trial"], options: ModelOptions) -> Any:
        request = pickle.dumps((step, self._path, options, self._device, self._budget_s))
        timing = f"timing {self._path.name} on {self._device.id}"
        try:
            async with asyncio.timeout_at(self._deadline_s):
                status, output, errors = await _run_child(request)
        except TimeoutError:
            raise ModelError(f"{timing} took over {self._limit_s:g} s; check it with `dualplane model try`") from None
        except OSError as error:
            raise Unavailable(f"{timing} could not start ({error.strerror}); check the memory and the limits") from None
        if status:
            cause = errors.decode(errors="replace").strip().rpartition("\n")[2] or f"status {status}"
            raise ModelError(f"{timing} crashed ({cause}); check that there is memory to spare")
        if isinstance(answer := pickle.loads(output), DualplaneError):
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
    from dualplane.inference.runtimes.trial import try_runtime

    step, *arguments = pickle.load(sys.stdin.buffer)
    answer: object
    try:
        answer = time_batches(*arguments) if step == "samples" else try_runtime(*arguments)
    except DualplaneError as error:
        answer = error
    with answers:
        pickle.dump(answer, answers)


if __name__ == "__main__":
    _main()
