"""Opens a model in the form that suits the device."""

import logging
from dataclasses import replace
from pathlib import Path

from dualplane.inference.devices import Device, choose_device
from dualplane.inference.sessions.configuration import Configuration, configure, decided
from dualplane.inference.sessions.session import Session
from dualplane.schemas.site.models import ModelOptions
from dualplane.vision.errors import DeviceFull, ModelError

log = logging.getLogger(__name__)

_AS_DECODED = {"colour": "rgb", "mean": (0, 0, 0), "std": (1, 1, 1)}


def load(path: Path, options: ModelOptions, device: Device, threads: int) -> tuple[Session, Configuration]:
    """A GPU is sent bytes, a quarter of the floats, and normalises them. A CPU would gain nothing by it."""
    if device.kind != "cpu":
        try:
            return load_folded(path, options, device, threads)
        except DeviceFull:
            raise
        except ModelError as error:  # One that is at fault itself fails again below.
            log.debug("%s runs without its normalisation folded in: %s", path.name, error)
    session = Session(path, device, threads, fp16=options.fp16)
    return session, configure(session, decided(session, options), options)


def load_folded(path: Path, options: ModelOptions, device: Device, threads: int) -> tuple[Session, Configuration]:
    from dualplane.inference.sessions.folding import (
        fold_normalisation,  # Importing onnx takes memory that a CPU's worker saves.
    )

    # The CPU finds out what to fold in, so that the GPU prepares only the graph that it will run.
    plain = Session(path, choose_device("cpu"), threads)
    choice, signature = decided(plain, options), plain.signature
    del plain
    session = Session(
        path, device, threads, graph=fold_normalisation(path, signature, choice.recipe), fp16=options.fp16
    )
    return session, configure(session, replace(choice, recipe=choice.recipe.model_copy(update=_AS_DECODED)), options)
