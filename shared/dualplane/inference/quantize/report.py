"""Makes an int8 copy of a model from sample frames, and compares its speed and its answers with the original."""

import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dualplane.inference.devices import choose_device
from dualplane.inference.files.hub import Progress
from dualplane.inference.model import Model, Prediction
from dualplane.inference.quantize.conversion import quantize
from dualplane.media.errors import BadFrame, IncompleteVideo
from dualplane.media.files.reader import count_frames, read_frames
from dualplane.media.images.codec import decode_scaled
from dualplane.schemas.codec import Value
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.site.models import ModelOptions
from dualplane.schemas.wire.results import Detection
from dualplane.vision.decoders.boxes import overlaps

_MIN_OVERLAP = 0.5
_MIN_TIMED_FRAMES = 20
_MIN_FRAMES, _MAX_FRAMES = 8, 128
_VIDEO_FPS = 2.0
_ONE_HELD_OUT_IN = 4
_MIN_SPEED_UP = 1.1
_MIN_AGREEMENT = 0.8

Pairs = Sequence[tuple[Prediction, Prediction]]


class QuantizationReport(Value):
    """What an int8 copy gains in speed and loses in agreement with its original."""

    calibration_frames: int
    held_out_frames: int
    float_layers: int
    """How many of the first layers stay in float, beside the head."""
    original_ms: float
    int8_ms: float
    speed_up: float
    agreement: float | None
    measure: str
    warnings: list[str]


class CalibrationFrames(NamedTuple):
    """The frames to calibrate on, and others to judge the result by."""

    calibration: list[bytes]
    held_out: list[bytes]
    unreadable: int
    damage: list[str]
    """What is wrong with each video that could be read only in part."""


class Comparison(NamedTuple):
    """The times and the answers of a model and of another form of it, on the same frames."""

    original_ms: float
    other_ms: float
    """Median processor time for one frame, decoding included."""
    speed_up: float
    """The median of each frame's own ratio, which a machine's drift does not bend."""
    pairs: Pairs
    """The original's answer and the other's, for each frame."""


def quantize_and_compare(
    path: Path, options: ModelOptions, sources: Sequence[Path], target: Path, progress: Progress
) -> QuantizationReport:
    """`target` appears only once it has loaded and run."""
    try:
        _check_target(target, path)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".int8-") as folder:
            frames, cpu, draft = pick_frames(sources, progress), choose_device("cpu"), Path(folder, target.name)
            stem = quantize(path, options, frames.calibration, draft, progress)
            int8 = Model(draft, ModelOptions(threshold=options.threshold), cpu)
            found = compare(Model(path, options, cpu), int8, frames.held_out, progress)
            draft.replace(target)
    except OSError as error:
        raise InvalidInput(f"cannot write {target} ({error.strerror}); name a file in a writable folder") from None
    share, measure = agreement(found.pairs)
    return QuantizationReport(
        calibration_frames=len(frames.calibration),
        held_out_frames=len(frames.held_out),
        float_layers=stem,
        original_ms=round(found.original_ms, 2),
        int8_ms=round(found.other_ms, 2),
        speed_up=round(found.speed_up, 2),
        agreement=None if share is None else round(share, 3),
        measure=measure,
        warnings=frames.damage + warnings(found.speed_up, share, frames.unreadable),
    )


def _check_target(target: Path, original: Path) -> None:
    if target.is_dir() or (target.exists() and target.samefile(original)):
        raise InvalidInput(f"{target} is {'a folder' if target.is_dir() else 'the model itself'}; name a new file")
    if target.suffix.lower() != ".onnx":
        raise InvalidInput(f"{target} would be taken for another format; end its name in .onnx")


def warnings(speed_up: float, share: float | None, unreadable: int) -> list[str]:
    found = []
    if unreadable:
        found.append(f"{unreadable} of the frames could not be read, and were left out")
    if speed_up < _MIN_SPEED_UP:
        found.append(f"int8 is {'slower' if speed_up < 1 else 'hardly faster'} on this processor; keep the original")
    if share is None:
        found.append("neither model found anything, so the loss is unknown; give frames with objects in them")
    elif share < _MIN_AGREEMENT:
        found.append("its answers differ much from the original's; give more varied frames, or keep the original")
    return found


def read_footage(paths: Sequence[Path], progress: Progress) -> tuple[list[bytes], int, list[str]]:
    """Different frames from all over it, how many more were unreadable, and what is wrong with its videos."""
    damage: list[str] = []
    picked = list(dict.fromkeys(spread(_read(paths, progress, damage), _MAX_FRAMES)))  # A copy would not be held out.
    frames = list(filter(_is_readable, picked))
    return frames, len(picked) - len(frames), damage


def pick_frames(paths: Sequence[Path], progress: Progress) -> CalibrationFrames:
    frames, unreadable, damage = read_footage(paths, progress)
    if len(frames) < _MIN_FRAMES:
        if damage:
            raise IncompleteVideo(damage[0])
        raise InvalidInput(
            f"calibrating needs {_MIN_FRAMES} different, readable frames, and these give {len(frames)}; "
            "give about 100 images from your cameras, or a minute of video"
        )
    held_out = frames[1::_ONE_HELD_OUT_IN]
    del frames[1::_ONE_HELD_OUT_IN]
    return CalibrationFrames(frames, held_out, unreadable, damage)


def spread(frames: Iterable[bytes], most: int) -> list[bytes]:
    """Evenly spaced, without knowing beforehand how many there are. Over half of `most`, if there are so many."""
    kept: list[bytes] = []
    step = 1
    for number, frame in enumerate(frames):
        if number % step == 0:
            kept.append(frame)
        if len(kept) > most:
            kept, step = kept[::2], 2 * step
    return kept


def _read(paths: Sequence[Path], progress: Progress, damage: list[str]) -> Iterator[bytes]:
    done, total = 0, sum(count_frames(path, _VIDEO_FPS) or 0 for path in paths)
    for path in paths:
        try:
            with closing(read_frames(path, _VIDEO_FPS)) as frames:
                for frame in frames:
                    progress("reading frames", done := done + 1, max(done, total))
                    yield frame.image
        except IncompleteVideo as error:
            damage.append(str(error))


def _is_readable(frame: bytes) -> bool:
    try:
        decode_scaled(frame, min)
    except BadFrame:
        return False
    return True


def compare(original: Model, other: Model, frames: Sequence[bytes], progress: Progress) -> Comparison:
    """Both models must run on one thread of the CPU. They take turns, frame by frame."""
    original.warm_up()
    other.warm_up()
    turns = max(len(frames), _MIN_TIMED_FRAMES)
    pairs, times_ms = [], []
    for turn in range(turns):
        frame = frames[turn % len(frames)]
        (ours, our_ms), (theirs, their_ms) = _timed(original, frame), _timed(other, frame)
        pairs.append((ours, theirs))
        times_ms.append((our_ms, their_ms))
        progress("comparing", turn + 1, turns)
    original_ms, other_ms = (statistics.median(column) for column in zip(*times_ms, strict=True))
    speed_up = statistics.median(before / after for before, after in times_ms)
    return Comparison(original_ms, other_ms, speed_up, pairs[: len(frames)])


def agreement(pairs: Pairs) -> tuple[float | None, str]:
    """From 0 to 1, and what it measures. None if neither model found anything."""
    first = pairs[0][0]
    if first.classes:
        return statistics.fmean(a.classes[0].label == b.classes[0].label for a, b in pairs), "the same best class"
    if first.embedding is not None or first.tensors:
        return statistics.fmean(_cosine(a, b) for a, b in pairs), "cosine similarity"
    found = sum(len(each.detections) for pair in pairs for each in pair)
    shared = sum(_count_shared(a.detections, b.detections) for a, b in pairs)
    return 2 * shared / found if found else None, "detections that both make"


def _timed(model: Model, frame: bytes) -> tuple[Prediction, float]:
    started_s = time.thread_time()
    [answer] = model.predict([frame]).items
    if isinstance(answer, BadFrame):
        raise answer
    return answer, (time.thread_time() - started_s) * 1e3


def _count_shared(ours: Sequence[Detection], theirs: Sequence[Detection]) -> int:
    """Each of ours claims the free box of its class that it overlaps most."""
    free = list(theirs)
    for detection in ours:
        if candidates := [each for each in free if each.label == detection.label]:
            shares = overlaps(np.array(detection.box), np.array([each.box for each in candidates]))
            if shares.max() >= _MIN_OVERLAP:
                free.remove(candidates[shares.argmax()])
    return len(theirs) - len(free)


def _cosine(*pair: Prediction) -> float:
    ours, theirs = (each.embedding or [n for tensor in each.tensors.values() for n in tensor.values] for each in pair)
    lengths = np.linalg.norm(ours) * np.linalg.norm(theirs)
    if len(ours) != len(theirs) or lengths == 0:
        return float(ours == theirs)
    return max(0.0, float(np.dot(ours, theirs) / lengths))
