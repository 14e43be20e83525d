"""Fills in the options that neither a model's file nor its user gave, by trying it on real pictures.

It runs once, where a model comes in. Workers get the completed options, so they all feed the model alike.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from dualplane.inference.devices import Device, choose_device, usable_cores
from dualplane.inference.files.description import read_metadata, settles_pixels
from dualplane.inference.loading import (
    SCALES,
    check_finite,
    choose_decoder,
    choose_preprocessing,
    configure,
    open_on_cpu,
)
from dualplane.inference.sessions.session import Session
from dualplane.media.errors import BadFrame
from dualplane.media.files.reader import demo_clip, read_frames
from dualplane.media.images.codec import Pixels, decode_image, decode_scaled
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.site.models import Colour, ModelOptions, Scale
from dualplane.vision.decoders.base import Outputs, Reporting
from dualplane.vision.decoders.detr import RF_DETR_OUTPUTS, has_open_scale
from dualplane.vision.decoders.registry import DECODERS
from dualplane.vision.decoders.whole_image import are_probabilities
from dualplane.vision.errors import ModelError
from dualplane.vision.pixel_format import (
    LEAST_SCORE,
    MAX_PICTURES,
    Candidates,
    MirroredFinds,
    PixelFormat,
    agreement_of_boxes,
    agreement_of_vectors,
    choose_format,
    pair_up,
)
from dualplane.vision.preprocessing import Floats, Placement, Preprocessing, Preprocessor

_SAMPLE_TIMES_S = (1.5, 3.5, 4.5, 5, 6, 7, 8, 9)
"""At which the demo's clip shows cars, bicycles and people."""
_SAMPLE_COLUMNS = slice(139, 501)
"""Its middle, at 4:3. Whole, it is so wide that a model which stretches it finds little."""
_MAX_OWN_PICTURES = MAX_PICTURES - len(_SAMPLE_TIMES_S)
_MAX_FROM_A_VIDEO = 3
"""One camera's frames are so alike that more would count one accident many times."""
_VIDEO_FPS = 0.5
_ENOUGH_SIDE = 640
_DARKER = 0.7
_UNIT, _IMAGENET = PixelFormat("0-1", "rgb"), PixelFormat("imagenet", "rgb")
_WHOLE_IMAGE = ("classify", "embedding")
_ALSO_IMAGENET = ("rtdetr", "yolox")
"""RF-DETR, Deformable DETR and DEIMv2 answer like RT-DETR. YOLOX changed its input in August 2021."""


class CompletedOptions(NamedTuple):
    """A model's options, with those that had to be chosen."""

    options: ModelOptions
    note: str | None = None
    """What was chosen and why, for the user."""


def complete_options(
    path: Path, options: ModelOptions, footage: Sequence[Path] = (), device: Device | None = None
) -> CompletedOptions:
    """Raises `FormatUndecided` if the user has to choose. `device` is for a model that the CPU cannot run."""
    session = open_on_cpu(path, usable_cores()) or Session(path, device or choose_device("cpu"), usable_cores())
    threshold = read_metadata(session.properties).threshold
    if threshold is not None and "threshold" not in options.given:
        options = options.model_copy(update={"threshold": threshold})
    return choose_pixels(session, options, pictures_of(footage))


def choose_pixels(session: Session, options: ModelOptions, pictures: Iterator[Pixels]) -> CompletedOptions:
    """Takes no picture, and does not run the model, if its file or its options settle the matter."""
    signature = session.signature
    knows_scale = bool(options.scale) or signature.image.type == "uint8"
    knows_colour = bool(options.colour) or signature.channels == 1
    if options.mean or options.std or (knows_scale and knows_colour) or settles_pixels(session.properties):
        return CompletedOptions(options)
    trial = PictureTrial(session, options, pictures)
    if trial.decoder not in DECODERS:  # A plug-in is written for one model, and states its input.
        return CompletedOptions(options)
    fed = _format_of(trial.preprocessing)
    usual, presumption = _usual_formats(trial.decoder, session, is_named=bool(options.decoder))
    if trial.decoder == "classify" and _is_ultralytics_classifier(session, trial):
        usual, presumption = [_UNIT, _IMAGENET], "Ultralytics' classifiers have this input and output"
        trial = PictureTrial(session, options.model_copy(update={"fit": options.fit or "crop"}), pictures)
    candidates = Candidates(
        scales=[fed.scale] if knows_scale else get_args(Scale),
        colours=[fed.colour] if knows_colour else get_args(Colour),
        usual=usual,
        presumption=f"that colour order is usual for {trial.decoder}" if knows_scale else presumption,
    )
    chosen, reason = choose_format(candidates, trial.agreement)
    completed = trial.options_for(chosen)
    to_set = "scale and colour" if completed.fit == options.fit else "scale, colour and fit"
    note = (
        f"it is fed with scale {chosen.scale}, colour {chosen.colour} and fit {trial.preprocessing.fit}: {reason}; "
        f"to settle it, set {to_set} to those that it was trained with"
    )
    return CompletedOptions(completed, note)


def _usual_formats(decoder: str, session: Session, *, is_named: bool) -> tuple[list[PixelFormat], str | None]:
    own = _format_of(DECODERS[decoder].preprocessing)
    outputs = tuple(port.name for port in session.signature.outputs)
    if decoder == "rtdetr" and outputs[:2] == RF_DETR_OUTPUTS:
        return [_IMAGENET, own], "RF-DETR has these outputs"
    usual = [own, _IMAGENET] if decoder in _ALSO_IMAGENET else [own]
    # TensorFlow's models, which have their channels last, seldom take ImageNet's scale.
    is_open = decoder in _WHOLE_IMAGE and session.signature.layout == "NHWC"
    is_open |= decoder == "rtdetr" and has_open_scale(outputs) and not is_named
    return usual, None if is_open else f"that is usual for {decoder}"


def _is_ultralytics_classifier(session: Session, trial: "PictureTrial") -> bool:
    """Converters drop its metadata. YOLOv5's classifiers have the same names, but give logits, and want ImageNet's."""
    signature = session.signature
    names = signature.image.name, *(port.name for port in signature.outputs)
    return names == ("images", "output0") and trial.gives_probabilities()


def _format_of(preprocessing: Preprocessing) -> PixelFormat:
    """With the nearest scale that has a name."""
    divisor = np.mean(preprocessing.std)
    return PixelFormat(min(SCALES, key=lambda name: abs(np.mean(SCALES[name][1]) - divisor)), preprocessing.colour)


class PictureTrial:
    """Runs a model on pictures and on their mirror images, in one format after another."""

    def __init__(self, session: Session, options: ModelOptions, pictures: Iterator[Pixels]) -> None:
        self._session, self._options, self._unread = session, options, pictures
        choice = choose_decoder(session, options)
        self._config = configure(session, choice, options)
        self.decoder, self.preprocessing = choice.decoder_name, choice.preprocessing

    @functools.cached_property
    def _pictures(self) -> list[Pixels]:
        return [] if self.decoder == "raw" else list(self._unread)

    def options_for(self, pixels: PixelFormat) -> ModelOptions:
        """With only what differs from the decoder's own, so that the model's identity changes for no less."""
        fed = _format_of(self.preprocessing)._asdict()
        return self._options.model_copy(update={key: it for key, it in pixels._asdict().items() if it != fed[key]})

    def gives_probabilities(self) -> bool:
        outputs, _ = self._run(self._config.preprocessor, np.full((8, 8, 3), 128, np.uint8))
        return are_probabilities(outputs[0])

    def agreement(self, pixels: PixelFormat) -> Floats:
        graph = self._session.signature
        preprocessing = choose_preprocessing(self.preprocessing, {}, self.options_for(pixels), graph)
        takes_bytes = graph.image.type == "uint8"
        preprocessor = Preprocessor(preprocessing, graph.fixed_size, graph.channels, takes_bytes=takes_bytes)
        with contextlib.suppress(ModelError, IndexError, ValueError):  # A wrong format may well end in overflow.
            if self.decoder in _WHOLE_IMAGE:
                return self._of_vectors(preprocessor)
            return agreement_of_boxes([self._finds(preprocessor, each) for each in self._pictures])
        return np.zeros(len(self._pictures), np.float32)

    def _finds(self, preprocessor: Preprocessor, picture: Pixels) -> MirroredFinds:
        reporting = Reporting((), LEAST_SCORE, top_k=1, least_shown=1.0)
        found, mirrored = (
            self._config.reading.decode(*self._run(preprocessor, each), reporting).detections
            for each in (picture, picture[:, ::-1])
        )
        return pair_up(found, mirrored, picture.shape[1])

    def _of_vectors(self, preprocessor: Preprocessor) -> Floats:
        """A whole image's answer hardly changes in the mirror, so the copy is also cropped and darker."""

        def vector(picture: Pixels) -> Floats:
            values = next(each for each in self._run(preprocessor, picture)[0] if each.squeeze().ndim <= 1).ravel()
            if are_probabilities(values):  # Logits are steadier than probabilities.
                return (logits := np.log(values + 1e-30)) - logits.mean()  # type: ignore[no-any-return]
            return values

        copies = (each[len(each) // 10 :, each.shape[1] // 10 :][:, ::-1] * _DARKER for each in self._pictures)
        altered = np.array([vector(each.astype(np.uint8)) for each in copies])
        return agreement_of_vectors(np.array([vector(each) for each in self._pictures]), altered)

    def _run(self, preprocessor: Preprocessor, picture: Pixels) -> tuple[Outputs, Placement]:
        resized = preprocessor.fit(np.ascontiguousarray(picture))
        [outputs] = self._session.run(preprocessor.normalise(resized.pixels[np.newaxis]))
        check_finite(outputs)
        return outputs, resized.placement


def pictures_of(footage: Sequence[Path]) -> Iterator[Pixels]:
    """Some of the footage, and then some of the demo's clip."""
    for image in dict.fromkeys(islice(_own_images(footage), _MAX_OWN_PICTURES)):
        with contextlib.suppress(BadFrame):
            yield decode_scaled(image, lambda size: min(size) / _ENOUGH_SIDE).pixels
    yield from _samples()


def _own_images(footage: Sequence[Path]) -> Iterator[bytes]:
    for path in footage:
        # What is wrong with a file is reported by the command that reads all of it.
        with contextlib.suppress(DualplaneError), contextlib.closing(read_frames(path, _VIDEO_FPS)) as frames:
            for count, frame in enumerate(frames, start=1):
                yield frame.image
                if not frame.name and count == _MAX_FROM_A_VIDEO:
                    break


def _samples() -> list[Pixels]:
    with contextlib.suppress(DualplaneError):  # An installation may lack the clip.
        frames = (frame for number, frame in enumerate(read_frames(demo_clip(), 2)) if number / 2 in _SAMPLE_TIMES_S)
        return [decode_image(frame.image)[:, _SAMPLE_COLUMNS] for frame in frames]
    return []
