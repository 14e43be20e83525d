"""dualplane with `runtime: auto` and a lower precision. The other arms stay in float32, so it is not like for like."""

import statistics
from pathlib import Path
from typing import Any

from benchmarks.data import data_folder
from benchmarks.int8 import VIDEOS, frames_of, quietly
from benchmarks.serving.arm import ArmFailed, Sample
from benchmarks.serving.cluster import Dualplane
from benchmarks.serving.figures import Answer, agrees
from dualplane.inference.quantize.conversion import quantize
from dualplane.inference.runtimes.openvino_library import has_bfloat16, installed_runtimes
from dualplane.schemas.site.models import ModelOptions

SCORE_TOLERANCES = {"bfloat16": 0.05, "int8": 0.25}
_CALIBRATION_FPS = 0.2


def lower_precisions() -> list[str]:
    """Those that this machine computes in, the more exact first."""
    found = ["bfloat16"] if "openvino" in installed_runtimes() and has_bfloat16() else []
    return found + (["int8"] if "vnni" in Path("/proc/cpuinfo").read_text() else [])


class TunedDualplane(Dualplane):
    async def start(self) -> None:
        self._answers: dict[bytes, tuple[Answer, Answer]] = {}
        await super().start()

    def model_entry(self) -> dict[str, Any]:
        entry = super().model_entry() | {"runtime": "auto"}
        if self.setup.precision == "bfloat16":
            return entry | {"bf16": True}
        frames = [frame for video in VIDEOS for frame in frames_of(data_folder() / video, _CALIBRATION_FPS)]
        int8 = self.folder / "int8.onnx"
        quantize(Path(self.setup.model_path), ModelOptions(size=self.setup.size), frames, int8, quietly)
        return entry | {"source": str(int8)}

    def check(self, sample: Sample, answer: Answer) -> None:
        if not agrees(answer, sample.expected, SCORE_TOLERANCES[self.setup.precision]):
            raise ArmFailed(f"in {self.setup.precision} the answer is {answer}, but in float32 {sample.expected}")
        self._answers[sample.image] = answer, sample.expected

    def label(self) -> dict[str, Any]:
        """The loss is that of the answers that it gave under load."""
        pairs = self._answers.values()
        errors = [abs(ours[1] - due[1]) for pair in pairs for ours, due in zip(*pair, strict=True)]
        return {
            "note": "not like for like: this arm asks for a lower precision, and mosec runs onnxruntime in float32",
            "runtime": self.runtime,
            "precision": self.setup.precision,
            "frames": len(pairs),
            "same_best_class": round(statistics.fmean(ours[0][0] == due[0][0] for ours, due in pairs), 3),
            "largest_score_error": round(max(errors), 4),
            "score_tolerance": SCORE_TOLERANCES[self.setup.precision],
        }
