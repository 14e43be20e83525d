"""Makes the records of models, each with a checked file in the gateway's folder."""

import asyncio
import logging
import multiprocessing
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

from dualplane.gateway.state.model_files import CheckedModel, chosen_options, fetch_and_try, with_earlier_choices
from dualplane.gateway.state.site_plan import Step, unknown_model
from dualplane.gateway.state.writer import StateWriter
from dualplane.inference.sources import CATALOG, is_local
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.schemas.api.bodies import UPLOADED_MODEL_PREFIX
from dualplane.schemas.errors import DualplaneError, InvalidInput, NotFound
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.site.models import ModelSpec
from dualplane.schemas.site.spec import Site

log = logging.getLogger(__name__)


def _is_unchanged(spec: ModelSpec, known: ModelRecord) -> bool:
    return known.source == spec.source and with_earlier_choices(spec, known) == known.options


class ModelService:
    """Resolves the models that a site file or a request names."""

    def __init__(self, writer: StateWriter, folder: ModelFolder) -> None:
        self._writer = writer
        self._records = writer.records
        self._folder = folder
        self._unloadable: set[str] = set()

    async def require(self, name: str, *, may_add: bool) -> None:
        """With `may_add`, a catalog name is as good as a model of the site file."""
        if name not in self._records.of(ModelRecord):
            await self._writer.refresh()
        if name in self._records.of(ModelRecord):
            return
        if not may_add or name not in CATALOG:
            raise unknown_model(name, [*self._records.of(ModelRecord), *(CATALOG if may_add else ())])
        record = await self._resolve(name, ModelSpec(source=name), None, from_site=False)
        async with self._writer.editing():
            if name not in self._records.of(ModelRecord):
                await self._writer.perform(Step(None, record))

    async def resolve_all(self, site: Site) -> dict[str, ModelRecord]:
        """The site's own models, and the catalog names that its streams use. It stores no record."""
        known = self._records.of(ModelRecord)
        models = {
            name: await self._resolve(name, spec, known.get(name), from_site=True) for name, spec in site.models.items()
        }
        for name in dict.fromkeys(model for stream in site.streams.values() for model in stream.models):
            if name not in models and name not in known:
                models[name] = await self._resolve(name, ModelSpec(source=name), None, from_site=False)
        return models

    async def note_inputs(self) -> None:
        """Tries the models that 0.1.0 stored. Until then their frames are large, and their scale may be wrong."""
        for known in list(self._records.of(ModelRecord).values()):
            if known.input or known.identity in self._unloadable or not self._folder.path(known.sha256).exists():
                continue
            try:
                spec = ModelSpec(source=UPLOADED_MODEL_PREFIX + known.sha256, **dict(known.options))
                checked = await self._check_in_subprocess(spec, known)
            except DualplaneError as error:  # The workers that load it report that.
                log.warning("frames are not shrunk for model %s: %s", known.name, error)
                self._unloadable.add(known.identity)
                continue
            if checked.input_note:
                log.warning("model %s: %s", known.name, checked.input_note)
            chosen = (*known.chosen, *checked.chosen)
            await self._amend(
                known, input=checked.input, options=checked.options, chosen=chosen, input_note=checked.input_note
            )

    async def update_thresholds(self) -> None:
        """Of the catalog models that were added by their names alone, and so have no threshold of a user's.

        One from a site file gets its default when the file is next applied, since only the file tells what was given.
        """
        for known in list(self._records.of(ModelRecord).values()):
            if known.from_site or known.source not in CATALOG:
                continue
            spec = ModelSpec(source=known.source)
            if (options := with_earlier_choices(spec, known)) != known.options:
                await self._amend(known, options=options, chosen=chosen_options(spec, options))

    async def _amend(self, known: ModelRecord, **changes: object) -> None:
        """Unless it has changed meanwhile. A copy would keep the cached `identity`, so the record is made anew."""
        async with self._writer.editing():
            if self._records.of(ModelRecord).get(known.name) == known:
                await self._writer.perform(Step(known, ModelRecord(**known.model_dump() | changes)))

    async def _resolve(self, name: str, spec: ModelSpec, known: ModelRecord | None, *, from_site: bool) -> ModelRecord:
        if known and _is_unchanged(spec, known) and self._folder.path(known.sha256).exists():
            chosen = tuple(option for option in known.chosen if option not in spec.given)
            return known.model_copy(update={"from_site": from_site, "chosen": chosen})
        try:
            checked = await self._check_in_subprocess(spec, known)
        except DualplaneError as error:
            raise type(error)(f"model {name}: {error}", ("models", name)) from None
        return ModelRecord(name=name, source=spec.source, from_site=from_site, **checked._asdict())

    async def _check_in_subprocess(self, spec: ModelSpec, known: ModelRecord | None) -> CheckedModel:
        """In a process of its own, so that a model that crashes the runtime takes nothing else with it."""
        source = spec.source
        if source.startswith(UPLOADED_MODEL_PREFIX):
            if not self._folder.path(source.removeprefix(UPLOADED_MODEL_PREFIX)).exists():
                raise NotFound("no file with that hash was uploaded; send it to /v1/model-files first")
        elif is_local(source):
            raise InvalidInput("the gateway opens no paths; use `dualplane apply`, which uploads the file")
        pool = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, fetch_and_try, spec, self._folder, known)
        except BrokenExecutor:
            raise InvalidInput("ONNX Runtime crashed while loading it; export it again") from None
        finally:
            pool.shutdown(wait=False)
