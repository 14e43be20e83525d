"""Fetches a model's file into the gateway's folder, and loads it once. It runs in a child process."""

import math
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from dualplane.inference.sources import CATALOG, fetch_model, may_have_external_data, sha256_of, with_published_options
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.runtime.files.writing import make_folder, move_into_place
from dualplane.schemas.api.bodies import UPLOADED_MODEL_PREFIX
from dualplane.schemas.errors import InvalidInput, Unavailable
from dualplane.schemas.records.cluster import ModelInput, ModelRecord
from dualplane.schemas.site.models import DECODERS_WITHOUT_BOXES, ModelOptions, ModelSpec

_INPUT_OPTIONS = {"decoder", "colour", "scale", "mean", "std"}


class CheckedModel(NamedTuple):
    """What loading a model has shown."""

    sha256: str
    decoder: str
    finds: tuple[str, ...] | None
    input: ModelInput
    options: ModelOptions
    chosen: tuple[str, ...]
    input_note: str | None


def fetch_and_try(spec: ModelSpec, folder: ModelFolder, known: ModelRecord | None) -> CheckedModel:
    """`known` is the record that it would replace."""
    # Imported here, so that the gateway itself never holds the runtime in memory.
    from dualplane.inference.devices import choose_device
    from dualplane.inference.model import Model

    source = spec.source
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
    options, note = _complete(spec, folder.path(sha256), known if known and known.sha256 == sha256 else None)
    # This box may lack the runtime or the precision that the workers have.
    model = Model(folder.path(sha256), options.on("onnxruntime"), choose_device("cpu"))
    fitting = model.preprocessor.preprocessing
    share = fitting.crop_share if fitting.fit == "crop" else 1.0
    width, height = (math.ceil(side / share) for side in model.preprocessor.size)
    needed = ModelInput(width=width, height=height, is_padded=fitting.fit.startswith("letterbox"))
    finds = () if model.decoder_name in DECODERS_WITHOUT_BOXES else model.labels or None
    return CheckedModel(sha256, model.decoder_name, finds, needed, options, chosen_options(spec, options), note)


def with_earlier_choices(spec: ModelSpec, known: ModelRecord) -> ModelOptions:
    """They lapse when the user gives other options of the input. The catalog's defaults are always those of today."""
    earlier = {name: getattr(known.options, name) for name in known.chosen}
    given_before = known.options.model_dump(include=_INPUT_OPTIONS - earlier.keys(), exclude_none=True)
    if spec.model_dump(include=_INPUT_OPTIONS, exclude_none=True) != given_before:
        earlier = {name: value for name, value in earlier.items() if name == "threshold"}
    return ModelOptions.model_validate(
        earlier | (with_published_options(spec) if spec.source in CATALOG else spec).given
    )


def chosen_options(spec: ModelSpec, options: ModelOptions) -> tuple[str, ...]:
    return tuple(name for name in options.model_dump(exclude_defaults=True) if name not in spec.given)


def _complete(spec: ModelSpec, path: Path, known: ModelRecord | None) -> tuple[ModelOptions, str | None]:
    """A file that was tried already is fed as before, unless an option of its input has changed."""
    from dualplane.inference.input_trial import complete_options
    from dualplane.vision.pixel_format import FormatUndecided

    if known:
        options = with_earlier_choices(spec, known)
        if options.model_dump(include=_INPUT_OPTIONS) == known.options.model_dump(include=_INPUT_OPTIONS):
            try:  # 0.1.0 made no trial, and stored no `input`.
                return (options, known.input_note) if known.input else complete_options(path, options)
            except FormatUndecided as question:  # Its streams are running, and must go on.
                return options, f"it is fed as before, which may be wrong: {question}"
    return complete_options(path, ModelOptions.model_validate(with_published_options(spec).given))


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
