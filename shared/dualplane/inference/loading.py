"""Opens a model in the form that suits the device, and works out from trial runs how it is fed, read and batched."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from dualplane.inference.devices import Device, choose_device
from dualplane.inference.errors import DeviceFull
from dualplane.inference.files.description import Layout, Metadata, Port, Signature, bad_metadata, read_metadata
from dualplane.inference.runtimes.openvino_session import openvino_settings
from dualplane.inference.sessions.rewriting import rewritten
from dualplane.inference.sessions.session import Session
from dualplane.media.images.codec import Pixels, resize
from dualplane.schemas.codec import Value
from dualplane.schemas.site.models import ModelOptions, Scale
from dualplane.vision.decoders.base import Decoder, Outputs, Reading, Reporting, Trial
from dualplane.vision.decoders.registry import DecoderUndecided, decoder_named, detect_decoder, reading_of
from dualplane.vision.decoders.yolo_layouts import suppresses_in_graph
from dualplane.vision.errors import ModelError
from dualplane.vision.labels import Labels, has_gaps, names_for
from dualplane.vision.preprocessing import Placement, Preprocessing, Preprocessor, Size, as_size

log = logging.getLogger(__name__)

# Three, so that a graph traced with a batch of two is found out as well.
_TINTS = ((1.0, 0.5, 0.2), (0.2, 1.0, 0.5), (0.5, 0.2, 1.0))
# Kernels differ with the batch size, in a float16 model by this much.
_ROUNDING = 1e-2
_MAX_ERROR_TO_SPREAD = 0.05
_Channels = tuple[float, ...]
_IMAGENET = Preprocessing()
SCALES: Mapping[Scale, tuple[_Channels, _Channels]] = {
    "0-255": ((0, 0, 0), (1, 1, 1)),
    "0-1": ((0, 0, 0), (255, 255, 255)),
    "-1..1": ((127.5, 127.5, 127.5), (127.5, 127.5, 127.5)),
    "imagenet": (_IMAGENET.mean, _IMAGENET.std),
}
"""Mean and standard deviation, in RGB order."""
_MAX_OPEN_BATCH = 32
_TRACED_SUPPRESSION = "it suppresses overlaps itself, and such exports find nothing past the batch they were made with"
# A graph with open sides may still work only at the size for which it was traced.
_USUAL_SIDE, _OTHER_USUAL_SIDE = 224, 640
_USUAL_FRAME = (1920, 1080)
_EXTREME_FRAMES = ((1000, 1000), (2000, 1000), (1000, 2000))
"""Cameras lie between these, upright ones too. Only a panorama does not."""
_AS_DECODED = {"colour": "rgb", "mean": (0, 0, 0), "std": (1, 1, 1)}


@dataclass(frozen=True)
class ModelConfig:
    """All that is needed to feed a model and to read its outputs."""

    decoder_name: str
    preprocessor: Preprocessor
    reading: Reading
    reporting: Reporting
    max_batch: int
    batch_fault: str | None
    """Why a model that seems to take batches is run on one image at a time."""


@dataclass(frozen=True)
class DecoderChoice:
    """A model's decoder, labels and preprocessing, before a trial run has confirmed them."""

    decoder_name: str
    decoder: Decoder
    labels: Labels
    preprocessing: Preprocessing


class Inspection(Value):
    """How a model would be fed, decoded and batched."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    layout: Layout
    type: str
    channels: int
    size: Size | None
    """Width and height, from the graph or else as they would be fed."""
    decoder: str | None = None
    candidates: list[str] = []
    question: str | None = None
    """What the user has to decide, if there is no `decoder` or no `preprocessing`."""
    note: str | None = None
    """Why it is fed so, if neither its file nor its options say."""
    preprocessing: Preprocessing | None = None
    scale: str | None = None
    labels: tuple[str, ...] = ()
    max_batch: int | None = None
    batch_fault: str | None = None


def load(
    path: Path, options: ModelOptions, device: Device, threads: int, slots: int = 1
) -> tuple[Session, ModelConfig]:
    """The CPU works out how the model is fed, read and batched, also for a GPU.

    A GPU rounds to TF32 or float16, and differently in each batch size, which would pass for a fault of the model.
    So does bfloat16.
    """

    def open_session(graph: bytes | None = None) -> Session:
        openvino = openvino_settings(options, device, slots)
        return Session(path, device, threads, graph=graph, fp16=options.fp16, openvino=openvino)

    if (device.kind == "cpu" and not options.bf16) or not (plain := open_on_cpu(path, threads)):
        session = open_session()
        return session, configure(session, choose_decoder(session, options), options)
    signature, config = plain.signature, configure(plain, choose_decoder(plain, options), options)
    del plain
    if device.kind == "cpu":
        return _prepared(open_session(), config)
    try:
        return _load_folded(open_session, path, signature, config)
    except DeviceFull:
        raise
    except ModelError as error:  # One that is at fault itself fails again below.
        log.debug("%s runs without its normalisation folded in: %s", path.name, error)
    return _prepared(open_session(), config)


def open_on_cpu(path: Path, threads: int) -> Session | None:
    """None if it cannot. The model may have operators that only a GPU has, and otherwise it fails there too."""
    try:
        return Session(path, choose_device("cpu"), threads)
    except ModelError as error:
        log.debug("the CPU cannot examine %s: %s", path.name, error)
        return None


def _load_folded(
    open_session: Callable[[bytes], Session], path: Path, signature: Signature, config: ModelConfig
) -> tuple[Session, ModelConfig]:
    """A GPU is sent bytes, a quarter of the floats, and normalises them. A CPU would gain nothing by it."""
    # Only here: importing onnx takes memory that a CPU's worker saves.
    from dualplane.inference.sessions.folding import fold_normalisation

    preprocessing = config.preprocessor.preprocessing
    session = open_session(rewritten(partial(fold_normalisation, path, signature, preprocessing), path.stat().st_size))
    as_decoded = _preprocessor(session, preprocessing.model_copy(update=_AS_DECODED))
    return _prepared(session, replace(config, preprocessor=as_decoded))


def _prepared(session: Session, config: ModelConfig) -> tuple[Session, ModelConfig]:
    """Makes a GPU ready for the sizes that frames will have, and tries the usual one."""
    session.limit_batches(config.max_batch)
    widths, heights = zip(*map(config.preprocessor.input_size, _EXTREME_FRAMES), strict=True)
    usual = config.preprocessor.input_size(_USUAL_FRAME)
    session.expect((min(widths), min(heights)), usual, (max(widths), max(heights)))
    _trial(session, config.preprocessor, usual)
    return session, config


def inspect_model(path: Path, options: ModelOptions, device: Device, threads: int) -> Inspection:
    """What dualplane makes of a model file, for a person to check. As in `load`, the CPU answers for a GPU."""
    session = None if device.kind == "cpu" else open_on_cpu(path, threads)
    session = session or Session(
        path, device, threads, fp16=options.fp16, openvino=openvino_settings(options, device, 1)
    )
    signature = session.signature
    graph = Inspection(
        inputs=signature.inputs,
        outputs=signature.outputs,
        layout=signature.layout,
        type=signature.image.type,
        channels=signature.channels,
        size=signature.fixed_size,
    )
    try:
        choice = choose_decoder(session, options)
    except DecoderUndecided as error:
        return graph.model_copy(update={"candidates": list(error.candidates), "question": str(error)})
    found = configure(session, choice, options)
    preprocessing, size = found.preprocessor.preprocessing, found.preprocessor.size
    facts = {
        "size": size,
        "decoder": found.decoder_name,
        "preprocessing": preprocessing.model_copy(update={"size": size}),
        "scale": _scale_name(preprocessing),
        "labels": found.reporting.labels,
        "max_batch": found.max_batch,
        "batch_fault": found.batch_fault,
    }
    return graph.model_copy(update=facts)


def choose_decoder(session: Session, options: ModelOptions) -> DecoderChoice:
    """Runs the model only if its decoder has to be detected, which may raise `DecoderUndecided`."""
    metadata = read_metadata(session.properties)
    labels = metadata.labels if options.labels is None else options.labels
    if has_gaps(labels) and isinstance(metadata.labels, tuple) and not has_gaps(metadata.labels):
        labels = names_for(labels, len(metadata.labels))  # The outputs may not tell how many classes there are.
    chosen = options.decoder or metadata.decoder or detect_decoder(_neutral_trial(session, metadata, options), labels)
    name, decoder = decoder_named(chosen)
    preprocessing = choose_preprocessing(decoder.preprocessing, metadata.preprocessing, options, session.signature)
    return DecoderChoice(name, decoder, labels, preprocessing)


def configure(session: Session, choice: DecoderChoice, options: ModelOptions) -> ModelConfig:
    preprocessor = _preprocessor(session, choice.preprocessing)
    trial = _trial(session, preprocessor)
    reading = reading_of(choice.decoder_name, choice.decoder, trial)
    reporting = Reporting(_names(choice.labels, reading), options.threshold, options.top_k)
    # What would fail on every frame, such as too many raw values, fails here instead.
    reading.decode(trial.outputs, Placement(trial.size, trial.size, (1, 1)), reporting)

    def run(pictures: Sequence[Pixels]) -> Sequence[Outputs]:
        return session.run(preprocessor.normalise(np.stack(pictures)))

    max_batch = session.signature.fixed_batch or _MAX_OPEN_BATCH
    session.limit_batches(max_batch)
    fault = None
    if max_batch > 1:
        is_unchecked = not session.signature.fixed_batch and reading.classes is None and suppresses_in_graph(trial)
        fault = _TRACED_SUPPRESSION if is_unchecked else batch_fault(run, preprocessor.size, max_batch)
    if fault:
        max_batch = 1
        session.limit_batches(max_batch)
    return ModelConfig(choice.decoder_name, preprocessor, reading, reporting, max_batch, fault)


def check_finite(outputs: Outputs) -> None:
    if not all(np.isfinite(output).all() for output in outputs):
        raise ModelError("the model's output has NaN or infinite values; check its weights, its export and its scale")


def _neutral_trial(session: Session, metadata: Metadata, options: ModelOptions) -> Trial:
    first, second = (
        _preprocessor(session, choose_preprocessing(default, metadata.preprocessing, options, session.signature))
        for default in (Preprocessing(size=_USUAL_SIDE), Preprocessing(size=_OTHER_USUAL_SIDE))
    )
    try:
        return _trial(session, first)
    except ModelError as error:
        if first.size == second.size or isinstance(error, DeviceFull):
            raise
        return _trial(session, second)


def _preprocessor(session: Session, preprocessing: Preprocessing) -> Preprocessor:
    graph = session.signature
    return Preprocessor(preprocessing, graph.fixed_size, graph.channels, takes_bytes=graph.image.type == "uint8")


def _trial(session: Session, preprocessor: Preprocessor, size: Size | None = None) -> Trial:
    width, height = size = size or preprocessor.size
    [outputs] = session.run(preprocessor.normalise(np.full((1, height, width, 3), 128, np.uint8)))
    check_finite(outputs)
    signature = session.signature
    output_names, input_names = (tuple(port.name for port in ports) for ports in (signature.outputs, signature.inputs))
    return Trial(outputs, size, output_names, input_names, session.properties)


def _names(labels: Labels, reading: Reading) -> tuple[str, ...]:
    if reading.classes == 0:
        return ()
    if reading.has_background and isinstance(labels, tuple) and len(labels) - 1 == reading.classes:
        labels = labels[1:]
    return names_for(labels, reading.classes)


def choose_preprocessing(
    default: Preprocessing, from_file: Mapping[str, object], options: ModelOptions, signature: Signature
) -> Preprocessing:
    """The options come first, then the file's metadata, then the decoder's defaults."""
    if options.size and signature.fixed_size and signature.fixed_size != as_size(options.size):
        fixed, wanted = ("{}x{}".format(*size) for size in (signature.fixed_size, as_size(options.size)))
        raise ModelError(f"the model's input is fixed at {fixed}, not {wanted}; leave size out")
    try:
        preprocessing = _overlay(default, from_file)
    except ValidationError as error:
        raise bad_metadata(error) from None
    changes = options.model_dump(include={"size", "fit", "colour"}, exclude_none=True)
    if asked := _normalisation(options, options.colour or preprocessing.colour):
        changes["mean"], changes["std"] = asked
    if signature.image.type == "uint8":
        if asked not in (None, SCALES["0-255"]):
            raise ModelError("the model takes uint8, so it scales the pixels itself; leave out scale, mean and std")
        changes["mean"], changes["std"] = SCALES["0-255"]
    return _overlay(preprocessing, changes)


def _scale_name(preprocessing: Preprocessing) -> str | None:
    scale = preprocessing.mean, preprocessing.std
    return next((name for name in SCALES if _scale(name, preprocessing.colour) == scale), None)


def _overlay(preprocessing: Preprocessing, changes: Mapping[str, object]) -> Preprocessing:
    fields = preprocessing.model_dump()
    if changes.get("colour", preprocessing.colour) != preprocessing.colour:
        # Red keeps its own mean when it moves to the other end.
        fields |= {"mean": preprocessing.mean[::-1], "std": preprocessing.std[::-1]}
    return Preprocessing.model_validate(fields | dict(changes))


def _normalisation(options: ModelOptions, colour: str) -> tuple[_Channels, _Channels] | None:
    if options.mean is None and options.std is None:
        return _scale(options.scale, colour) if options.scale else None
    unit = 255 if options.scale == "0-1" else 1
    mean, std = options.mean or (0, 0, 0), options.std or (1, 1, 1)
    return tuple(value * unit for value in mean), tuple(value * unit for value in std)


def _scale(name: Scale, colour: str) -> tuple[_Channels, _Channels]:
    mean, std = SCALES[name]
    return (mean, std) if colour == "rgb" else (mean[::-1], std[::-1])


def batch_fault(run: Callable[[Sequence[Pixels]], Sequence[Outputs]], size: Size, max_batch: int) -> str | None:
    """Why batches cannot be trusted, if they cannot. Some exports accept a batch, and answer it wrongly."""
    pictures = [_picture(number, size) for number in range(min(max_batch, len(_TINTS)))]
    try:
        alone = [list(map(np.nan_to_num, run([picture])[0])) for picture in pictures]
        together = [list(map(np.nan_to_num, outputs)) for outputs in run(pictures)]
    except DeviceFull:
        raise
    except ModelError:
        return "it fails on a batch, or does not give a row for each image"
    if all(_are_equal(outputs, alone[0]) for outputs in alone):
        return "it gives one answer to every test image, so its batches cannot be checked"
    if all(_agree([each[at] for each in alone], [each[at] for each in together]) for at in range(len(alone[0]))):
        return None
    if all(_are_equal(outputs, together[0]) for outputs in together):
        return "in a batch, it gives every image the same answer"
    return "in a batch, it answers differently than for each image alone"


def _agree(alone: Outputs, together: Outputs) -> bool:
    """For one output. Rounding is small beside what the pictures themselves change, and a mix-up is not."""
    if len({each.shape for each in (*alone, *together)}) > 1:
        return False
    wanted, got = np.array(alone, np.float64), np.array(together, np.float64)
    error, spread = np.abs(got - wanted).sum(), np.abs(wanted - wanted.mean(axis=0)).sum()
    is_small = error <= _MAX_ERROR_TO_SPREAD * spread + 1e-6 * np.abs(wanted).sum()
    return bool(is_small) and np.allclose(got, wanted, rtol=_ROUNDING, atol=_ROUNDING)


def _are_equal(ours: Outputs, theirs: Outputs) -> bool:
    return all(np.array_equal(one, other) for one, other in zip(ours, theirs, strict=True))


def _picture(number: int, size: Size) -> Pixels:
    """Blotches of its own tint, with a white patch of its own size and place."""
    blotches = np.random.default_rng(number).integers(0, 256, (9, 9, 3)) * _TINTS[number]
    blotches[1 + number : 3 + 2 * number, 1 + 2 * number : 3 + 3 * number] = 255
    return resize(blotches.astype(np.uint8), *size)
