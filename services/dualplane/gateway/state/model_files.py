"""Fetches a model's file into the gateway's folder, and loads it once. It runs in a child process."""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from dualplane.inference.sources import fetch_model, sha256_of
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.runtime.files.writing import make_folder, move_into_place
from dualplane.schemas.api.bodies import UPLOADED_MODEL_PREFIX
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.site.models import ModelOptions

_WITHOUT_BOXES = ("classify", "embedding", "raw")


class CheckedModel(NamedTuple):
    """What loading a model has shown."""

    sha256: str
    decoder: str
    finds: tuple[str, ...] | None


def fetch_and_try(source: str, options: ModelOptions, folder: ModelFolder) -> CheckedModel:
    # Imported here, so that the gateway itself never holds the runtime in memory.
    from dualplane.inference.devices import choose_device
    from dualplane.inference.model import Model

    if source.startswith(UPLOADED_MODEL_PREFIX):
        sha256 = source.removeprefix(UPLOADED_MODEL_PREFIX)
    else:
        fetched = fetch_model(source)
        sha256 = sha256_of(fetched)
        try:
            _copy_whole(fetched, folder.path(sha256))
        except OSError as error:
            raise Unavailable(f"the gateway cannot store its file ({error.strerror}); check its disk") from None
    model = Model(folder.path(sha256), options, choose_device("cpu"))
    return CheckedModel(
        sha256, model.decoder_name, () if model.decoder_name in _WITHOUT_BOXES else model.labels or None
    )


def _copy_whole(source: Path, target: Path) -> None:
    if not target.exists():
        make_folder(target.parent)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as scratch:
            move_into_place(shutil.copyfile(source, Path(scratch, target.name)), target)
