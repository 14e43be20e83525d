"""Fetches a model's file into the gateway's folder, and loads it once. It runs in a child process."""

import math
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from dualplane.inference.sources import fetch_model, may_have_external_data, sha256_of
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.runtime.files.writing import make_folder, move_into_place
from dualplane.schemas.api.bodies import UPLOADED_MODEL_PREFIX
from dualplane.schemas.errors import InvalidInput, Unavailable
from dualplane.schemas.records.cluster import ModelInput
from dualplane.schemas.site.models import ModelOptions

_WITHOUT_BOXES = ("classify", "embedding", "raw")


class CheckedModel(NamedTuple):
    """What loading a model has shown."""

    sha256: str
    decoder: str
    finds: tuple[str, ...] | None
    input: ModelInput


def fetch_and_try(source: str, options: ModelOptions, folder: ModelFolder) -> CheckedModel:
    # Imported here, so that the gateway itself never holds the runtime in memory.
    from dualplane.inference.devices import choose_device
    from dualplane.inference.model import Model

    if source.startswith(UPLOADED_MODEL_PREFIX):
        sha256 = source.removeprefix(UPLOADED_MODEL_PREFIX)
        _check_whole(folder.path(sha256))
    else:
        fetched = fetch_model(source)
        sha256 = sha256_of(fetched)
        try:
            _copy_whole(fetched, folder.path(sha256))
        except OSError as error:
            raise Unavailable(f"the gateway cannot store its file ({error.strerror}); check its disk") from None
    # This box may lack the runtime or the precision that the workers have.
    model = Model(folder.path(sha256), options.on("onnxruntime"), choose_device("cpu"))
    fitting = model.preprocessor.preprocessing
    share = fitting.crop_share if fitting.fit == "crop" else 1.0
    width, height = (math.ceil(side / share) for side in model.preprocessor.size)
    needed = ModelInput(width=width, height=height, is_padded=fitting.fit.startswith("letterbox"))
    finds = () if model.decoder_name in _WITHOUT_BOXES else model.labels or None
    return CheckedModel(sha256, model.decoder_name, finds, needed)


def _check_whole(path: Path) -> None:
    """ONNX Runtime would look for an upload's external data among the other uploads."""
    if may_have_external_data(path):
        from dualplane.inference.files.onnx_file import external_tensors, read_onnx_file

        if external_tensors(read_onnx_file(path)):
            raise InvalidInput(
                "the model keeps its weights in other files, and was uploaded without them; "
                "use `dualplane apply` where dualplane[cpu] or dualplane[gpu] is installed, which joins them"
            )


def _copy_whole(source: Path, target: Path) -> None:
    if not target.exists():
        make_folder(target.parent)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as scratch:
            move_into_place(shutil.copyfile(source, Path(scratch, target.name)), target)
