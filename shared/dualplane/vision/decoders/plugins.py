"""Other packages' decoders. Each is imported only when needed, and whatever it raises becomes one line."""

import contextlib
import functools
import importlib.metadata
from collections.abc import Callable, Iterator
from dataclasses import replace

from dualplane.schemas.errors import one_line
from dualplane.vision.decoders.base import Decoder, Outputs, Prediction, Reading, Reporting, Trial
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Placement, Preprocessing

GROUP = "dualplane.decoders"


def plugin_names() -> list[str]:
    return sorted({entry.name.lower() for entry in importlib.metadata.entry_points(group=GROUP)})


def load_plugin(name: str) -> Decoder:
    entries = [entry for entry in importlib.metadata.entry_points(group=GROUP) if entry.name.lower() == name]
    packages = sorted(entry.dist.name if entry.dist else entry.value for entry in entries)
    if len(entries) > 1:
        raise ModelError(f"{' and '.join(packages)} each offer a decoder {name}; uninstall all but one")
    culprit = f"the decoder {name} of the package {packages[0]}"
    with _blaming(culprit):
        decoder = entries[0].load()
        if not isinstance(decoder, Decoder) or not isinstance(decoder.preprocessing, Preprocessing):
            raise TypeError(f"{entries[0].value} is not a Decoder with a Preprocessing")
    return replace(decoder, match=functools.partial(_match, culprit, decoder))


def _match(culprit: str, decoder: Decoder, trial: Trial) -> Reading | None:
    with _blaming(culprit):
        # Copies, because the other decoders look at the same trial.
        reading = decoder.match(replace(trial, outputs=[output.copy() for output in trial.outputs]))
        if reading is None:
            return None
        if not isinstance(reading, Reading) or not isinstance(reading.classes, int | None):
            raise TypeError("match did not return a Reading with a whole number of classes")
    return replace(reading, decode=functools.partial(_decode, culprit, reading.decode), decode_batch=None)


def _decode(
    culprit: str,
    decode: Callable[[Outputs, Placement, Reporting], object],
    outputs: Outputs,
    placement: Placement,
    reporting: Reporting,
) -> Prediction:
    with _blaming(culprit):
        prediction = decode(outputs, placement, reporting)
        if not isinstance(prediction, Prediction):
            raise TypeError("decode did not return a Prediction")
    return prediction


@contextlib.contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except (Exception, SystemExit) as error:  # noqa: BLE001 - Another's code may raise anything.
        raise ModelError(
            f"{culprit} is broken ({type(error).__name__}: {one_line(error)}); upgrade or uninstall it"
        ) from None
