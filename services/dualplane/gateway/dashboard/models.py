"""Models that are uploaded in the dashboard: adds them, lists them, and removes them with their files."""

import asyncio
import base64
import binascii
from pathlib import PurePath
from typing import Annotated

from pydantic import Field

from dualplane.gateway.state.models import ModelService
from dualplane.gateway.state.site_plan import Step
from dualplane.gateway.state.stream_edits import declared_spec
from dualplane.gateway.state.writer import StateWriter
from dualplane.inference.sources import CATALOG
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.schemas.api.bodies import UPLOADED_MODEL_PREFIX
from dualplane.schemas.codec import Value
from dualplane.schemas.errors import DualplaneError, InvalidInput, LineError, NotFound, Refused, suggest
from dualplane.schemas.names import PlainName, is_internal, job_of
from dualplane.schemas.records.cluster import ModelRecord, StreamRecord
from dualplane.schemas.records.jobs import JobRecord, PastJob
from dualplane.schemas.site.models import ModelOptions, ModelSpec
from dualplane.schemas.site.spec import Site
from dualplane.schemas.text_files import read_lines
from dualplane.vision.label_files import parse_labels
from dualplane.vision.labels import BUILT_IN


class LabelsFile(Value):
    """A file of class names, as the browser read it."""

    name: Annotated[str, Field(max_length=255)]
    base64: str


class NewModel(Value):
    """The body that makes a model of an uploaded file."""

    name: PlainName
    sha256: str
    options: ModelOptions = ModelOptions()
    labels_file: LabelsFile | None = None


class ModelView(Value):
    """A model, as the page lists it."""

    name: str
    decoder: str | None
    finds: tuple[str, ...] | None
    note: str | None
    from_site: bool
    is_uploaded: bool
    users: list[str]
    """The streams and jobs that keep it from being removed."""


class ModelUploadService:
    """What the dashboard may do to models."""

    def __init__(self, writer: StateWriter, models: ModelService, folder: ModelFolder) -> None:
        self._writer = writer
        self._records = writer.records
        self._models = models
        self._folder = folder
        self._adding = asyncio.Lock()
        """A file is not discarded while it is being tried."""

    def views(self) -> list[ModelView]:
        return [self._view(model) for _, model in sorted(self._records.of(ModelRecord).items())]

    async def add(self, new: NewModel) -> ModelView:
        async with self._adding:
            return self._view(await self._add(new))

    async def _add(self, new: NewModel) -> ModelRecord:
        await self._writer.refresh()
        self._check_name_is_free(new.name)
        spec = ModelSpec(source=UPLOADED_MODEL_PREFIX + new.sha256, **new.options.given | _labels(new))
        try:
            resolved = await self._models.resolve_all(Site(models={new.name: spec}))
        except DualplaneError as error:  # Whoever uploaded it does not know the name that it is kept under.
            raise type(error)(str(error).replace(self._folder.path(new.sha256).name, "the file")) from None
        record = resolved[new.name].model_copy(update={"from_site": False})
        async with self._writer.editing():
            self._check_name_is_free(new.name)
            await self._writer.perform(Step(None, record))
        return record

    async def remove(self, name: str) -> None:
        async with self._writer.editing():
            if (model := self._records.of(ModelRecord).get(name)) is None:
                raise NotFound(f"there is no model {name!r}; {suggest(name, self._records.of(ModelRecord))}")
            if model.from_site:
                raise Refused(
                    f"model {name} comes from the site file; remove it there, and apply the file with --prune"
                )
            if users := self._users(name):
                raise Refused(f"{users[0]} uses model {name}; remove that first, or give it another model")
            for_single_images = [each for each in self._records.of(StreamRecord).values() if name in each.spec.models]
            await self._writer.perform(*(Step(record, None) for record in (*for_single_images, model)))
        await self.discard(model.sha256)

    async def discard(self, sha256: str) -> None:
        """Deletes a file, unless a model has it."""
        async with self._adding, self._writer.editing():
            if all(model.sha256 != sha256 for model in self._records.of(ModelRecord).values()):
                await asyncio.to_thread(self._folder.path(sha256).unlink, missing_ok=True)

    def _check_name_is_free(self, name: str) -> None:
        if name in self._records.of(ModelRecord) or name in CATALOG:
            raise Refused(f"there is a model {name} already; choose another name")

    def _view(self, model: ModelRecord) -> ModelView:
        return ModelView(
            name=model.name,
            decoder=model.decoder,
            finds=model.finds,
            note=model.input_note,
            from_site=model.from_site,
            is_uploaded=model.source.startswith(UPLOADED_MODEL_PREFIX),
            users=self._users(model.name),
        )

    def _users(self, model: str) -> list[str]:
        jobs = [
            f"job {job.name}"
            for job in self._records.of(JobRecord).values()
            if model in job.models and not job.cancelled and job.name not in self._records.of(PastJob)
        ]
        streams = [
            f"job {job}" if (job := job_of(name)) else f"stream {name}"
            for name, stream in self._records.of(StreamRecord).items()
            if (job_of(name) or not is_internal(name)) and model in (*stream.spec.models, *declared_spec(stream).models)
        ]
        return list(dict.fromkeys([*streams, *jobs]))


def _labels(new: NewModel) -> dict[str, tuple[str, ...]]:
    if isinstance(named := new.options.labels, str) and named not in BUILT_IN:
        raise InvalidInput(f"the gateway opens no paths; choose the labels' file, or {' or '.join(BUILT_IN)}")
    if (file := new.labels_file) is None:
        return {}
    try:
        lines = read_lines(base64.b64decode(file.base64, validate=True))
        return {"labels": parse_labels(lines, PurePath(file.name).suffix.lower())}
    except binascii.Error:
        raise InvalidInput("the labels file is not in base64; load the page again") from None
    except LineError as error:
        raise InvalidInput(f"{file.name}:{error.line}: {error}") from None
    except InvalidInput as error:
        raise InvalidInput(f"the labels file {file.name} {error}") from None
