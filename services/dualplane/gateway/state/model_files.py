"""Turns a model's `source` into a checked file in the gateway's folder."""

import asyncio
import multiprocessing
import shutil
import tempfile
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from dualplane.inference.sources import fetch_model, is_local, sha256_of
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.runtime.files.writing import make_folder, move_into_place
from dualplane.schemas.api.bodies import UPLOADED_MODEL_PREFIX
from dualplane.schemas.errors import DualplaneError, InvalidInput, NotFound, Unavailable
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.site.models import ModelOptions, ModelSpec

_WITHOUT_BOXES = ("classify", "embedding", "raw")


class _Tried(NamedTuple):
    sha256: str
    decoder: str
    finds: tuple[str, ...] | None


class ModelFiles:
    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder

    async def resolve(self, name: str, spec: ModelSpec, known: ModelRecord | None, *, from_site: bool) -> ModelRecord:
        options = ModelOptions.model_validate(spec.model_dump())
        if known and (known.source, known.options) == (spec.source, options) and self._has(known.sha256):
            return known.model_copy(update={"from_site": from_site})
        try:
            tried = await self._check_apart(spec.source, options)
        except DualplaneError as error:
            raise type(error)(f"model {name}: {error}", ("models", name)) from None
        return ModelRecord(name=name, source=spec.source, options=options, from_site=from_site, **tried._asdict())

    def _has(self, sha256: str) -> bool:
        return self.folder.path(sha256).exists()

    async def _check_apart(self, source: str, options: ModelOptions) -> _Tried:
        """In a process of its own, so that a model that crashes the runtime takes nothing else with it."""
        if source.startswith(UPLOADED_MODEL_PREFIX):
            if not self._has(source.removeprefix(UPLOADED_MODEL_PREFIX)):
                raise NotFound("no file with that hash was uploaded; send it to /v1/model-files first")
        elif is_local(source):
            raise InvalidInput("the gateway opens no paths; use `dualplane apply`, which uploads the file")
        pool = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, _fetch_and_try, source, options, self.folder)
        except BrokenExecutor:
            raise InvalidInput("ONNX Runtime crashed while loading it; export it again") from None
        finally:
            pool.shutdown(wait=False)


def _fetch_and_try(source: str, options: ModelOptions, folder: ModelFolder) -> _Tried:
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
    return _Tried(sha256, model.decoder_name, () if model.decoder_name in _WITHOUT_BOXES else model.labels or None)


def _copy_whole(source: Path, target: Path) -> None:
    if not target.exists():
        make_folder(target.parent)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as scratch:
            move_into_place(shutil.copyfile(source, Path(scratch, target.name)), target)
