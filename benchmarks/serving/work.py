"""The work that every arm does, and how an arm is set up for it. The peers' servers import this too."""

import json
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from benchmarks.serving.figures import Answer

MODEL = "resnet-18"
RUNTIME = "onnxruntime"
"""In every arm but `tuned`."""
READY_SUFFIX = ".ready"
_VARIABLE = "DUALPLANE_BENCH_SETUP"


@dataclass(frozen=True)
class Setup:
    model_path: str
    size: int
    device: str
    executors: int
    """Each runs one batch at a time, on one thread."""
    batch: int = 1
    wait_ms: int = 0
    """How long a batch may wait to fill."""
    in_flight: int = 1
    """How many frames the client keeps unanswered, for each executor."""
    workers: int = 1
    """dualplane: the processes that share the executors. LitServe: the API servers."""
    streams: int = 1
    """dualplane: for each executor."""
    lossless: int = 0
    """dualplane: 1 for lossless delivery, 0 for live."""
    precision: str | None = None
    """tuned: `bfloat16` or `int8`."""

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**json.loads(os.environ[_VARIABLE]))

    def load(self) -> Callable[[Sequence[bytes]], list[Answer]]:
        """Imports late, so that a peer's front processes do not pay for ONNX Runtime's memory."""
        from dualplane.inference.devices import choose_device
        from dualplane.inference.model import Model
        from dualplane.schemas.site.models import ModelOptions

        options = ModelOptions(size=self.size, runtime=RUNTIME)
        model = Model(Path(self.model_path), options, choose_device(self.device), threads=1)
        model.warm_up()

        def classify(images: Sequence[bytes]) -> list[Answer]:
            return [[(each.label, each.score) for each in item.classes] for item in model.predict(images).items]

        return classify

    def load_and_announce(self) -> Callable[[Sequence[bytes]], list[Answer]]:
        """The peers differ in when they call themselves ready, so each executor leaves a file once it is."""
        classify = self.load()
        Path(tempfile.gettempdir(), f"{os.getpid()}{READY_SUFFIX}").touch()
        return classify
