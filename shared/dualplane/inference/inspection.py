"""What dualplane makes of a model file, for a person to check."""

from pathlib import Path

from dualplane.inference.devices import Device
from dualplane.inference.files.signature import Layout, Port
from dualplane.inference.loading import choose_decoder, configure, scale_name
from dualplane.inference.sessions.session import Session
from dualplane.schemas.codec import Value
from dualplane.schemas.site.models import ModelOptions
from dualplane.vision.decoders.registry import Undecided
from dualplane.vision.preprocessing import Preprocessing, Size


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
    """What the user has to decide, if there is no `decoder`."""
    preprocessing: Preprocessing | None = None
    scale: str | None = None
    labels: tuple[str, ...] = ()
    max_batch: int | None = None
    batch_fault: str | None = None


def inspect_model(path: Path, options: ModelOptions, device: Device, threads: int) -> Inspection:
    session = Session(path, device, threads, fp16=options.fp16)
    signature = session.signature
    graph = Inspection(
        inputs=signature.inputs,
        outputs=signature.outputs,
        layout=signature.layout,
        type=signature.image.type,
        channels=signature.channels,
        size=signature.fixed_size,
    )
    choice = choose_decoder(session, options)
    if isinstance(choice, Undecided):
        return graph.model_copy(update={"candidates": choice.candidates, "question": str(choice)})
    found = configure(session, choice, options)
    preprocessing = found.preprocessor.preprocessing
    return graph.model_copy(
        update={
            "size": found.preprocessor.size,
            "decoder": found.decoder_name,
            "preprocessing": preprocessing.model_copy(update={"size": found.preprocessor.size}),
            "scale": scale_name(preprocessing),
            "labels": found.reporting.labels,
            "max_batch": found.max_batch,
            "batch_fault": found.batch_fault,
        }
    )
