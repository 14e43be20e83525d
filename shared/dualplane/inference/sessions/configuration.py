"""Works out, from a model's graph and a few trial runs, how it is fed, read and batched."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dualplane.inference.files.metadata import Metadata, read_metadata
from dualplane.inference.files.signature import Signature
from dualplane.inference.sessions.batch_check import batch_fault
from dualplane.inference.sessions.recipe import choose_recipe
from dualplane.inference.sessions.session import Session
from dualplane.media.images.codec import Pixels
from dualplane.schemas.site.models import ModelOptions
from dualplane.vision.decoders.base import Decoder, Outputs, Reading, Reporting, Trial
from dualplane.vision.decoders.choice import Undecided, decoder_named, detect_decoder, reading_of
from dualplane.vision.errors import DeviceFull, ModelError
from dualplane.vision.labels import Labels, names_for
from dualplane.vision.preprocessing import Placement, Preprocessing, Preprocessor

_MAX_OPEN_BATCH = 32
# A graph with open sides may still work only at the size for which it was traced.
_USUAL_SIDE, _OTHER_USUAL_SIDE = 224, 640


@dataclass(frozen=True)
class Configuration:
    decoder_name: str
    preprocessor: Preprocessor
    reading: Reading
    reporting: Reporting
    max_batch: int
    batch_fault: str | None
    """Why a model that seems to take batches is run on one image at a time."""


@dataclass(frozen=True)
class Choice:
    decoder_name: str
    decoder: Decoder
    labels: Labels
    recipe: Preprocessing


def choose(session: Session, options: ModelOptions) -> Choice | Undecided:
    """Runs the model only if its decoder has to be detected."""
    metadata = read_metadata(session.properties)
    labels = metadata.labels if options.labels is None else options.labels
    chosen = options.decoder or metadata.decoder or detect_decoder(_neutral_trial(session, metadata, options), labels)
    if isinstance(chosen, Undecided):
        return chosen
    name, decoder = decoder_named(chosen)
    recipe = choose_recipe(decoder.preprocessing, metadata.preprocessing, options, session.signature)
    return Choice(name, decoder, labels, recipe)


def decided(session: Session, options: ModelOptions) -> Choice:
    choice = choose(session, options)
    if isinstance(choice, Undecided):
        raise ModelError(str(choice))
    return choice


def configure(session: Session, choice: Choice, options: ModelOptions) -> Configuration:
    preprocessor = _preprocessor(session.signature, choice.recipe)
    trial = _trial(session, preprocessor)
    reading = reading_of(choice.decoder_name, choice.decoder, trial)
    reporting = Reporting(_names(choice.labels, reading), options.threshold, options.top_k)
    # What would fail on every frame, such as too many raw values, fails here instead.
    reading.decode(trial.outputs, Placement(trial.size, trial.size, (1, 1)), reporting)

    def run(pictures: Sequence[Pixels]) -> Sequence[Outputs]:
        return session.run(preprocessor.normalise(np.stack(pictures)))

    max_batch = session.signature.fixed_batch or _MAX_OPEN_BATCH
    session.limit_batches(max_batch)
    if fault := batch_fault(run, preprocessor.size, max_batch) if max_batch > 1 else None:
        max_batch = 1
        session.limit_batches(max_batch)
    return Configuration(choice.decoder_name, preprocessor, reading, reporting, max_batch, fault)


def check_finite(outputs: Outputs) -> None:
    if not all(np.isfinite(output).all() for output in outputs):
        raise ModelError("the model's output has NaN or infinite values; check its weights, its export and its scale")


def _neutral_trial(session: Session, metadata: Metadata, options: ModelOptions) -> Trial:
    signature = session.signature
    first, second = (
        _preprocessor(signature, choose_recipe(Preprocessing(size=side), metadata.preprocessing, options, signature))
        for side in (_USUAL_SIDE, _OTHER_USUAL_SIDE)
    )
    try:
        return _trial(session, first)
    except ModelError as error:
        if first.size == second.size or isinstance(error, DeviceFull):
            raise
        return _trial(session, second)


def _preprocessor(signature: Signature, recipe: Preprocessing) -> Preprocessor:
    return Preprocessor(recipe, signature.fixed_size, signature.channels, takes_bytes=signature.image.type == "uint8")


def _trial(session: Session, preprocessor: Preprocessor) -> Trial:
    width, height = preprocessor.size
    [outputs] = session.run(preprocessor.normalise(np.full((1, height, width, 3), 128, np.uint8)))
    check_finite(outputs)
    signature = session.signature
    output_names, input_names = (tuple(port.name for port in ports) for ports in (signature.outputs, signature.inputs))
    return Trial(outputs, preprocessor.size, output_names, input_names)


def _names(labels: Labels, reading: Reading) -> tuple[str, ...]:
    if reading.classes == 0:
        return ()
    if reading.has_background and isinstance(labels, tuple) and len(labels) - 1 == reading.classes:
        return labels[1:]
    return names_for(labels, reading.classes)
