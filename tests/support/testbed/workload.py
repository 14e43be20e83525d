"""Frames that are large and a model that is trivial, so that a link fills before a core does."""

import contextlib
import math
from pathlib import Path

import numpy as np
import onnx
import simplejpeg
from onnx import TensorProto, helper, numpy_helper

from dualplane.cli.local.cluster import LocalCluster
from dualplane.cli.site import LocalSite
from dualplane.inference.files.description import Metadata
from dualplane.schemas.site.models import ModelSpec
from dualplane.schemas.site.spec import Site
from tests.support.testbed.cluster import Testbed

MODEL = "mean-colour"

_CHANNELS = 64


def noise_jpeg(about_bytes: int) -> bytes:
    """Noise, since nothing else takes so many bytes for so few pixels to decode."""

    def of_side(side: int) -> bytes:
        pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
        return bytes(simplejpeg.encode_jpeg(pixels, quality=100))

    return of_side(round(128 * math.sqrt(about_bytes / len(of_side(128)))))


def write_model(path: Path, layers: int = 0) -> None:
    """The mean colour, after `layers` convolutions that take about a millisecond of a core each."""
    weights = np.random.default_rng(0).normal(0, 0.04, (_CHANNELS, _CHANNELS, 3, 3)).astype(np.float32)
    constants = {"widen": weights[:, :3], "mix": weights, "narrow": weights[:3]} if layers else {}
    nodes, last = [], "images"
    for number, kernel in enumerate(["widen", *["mix"] * layers, "narrow"] if layers else []):
        nodes.append(helper.make_node("Conv", [last, kernel], [last := f"layer{number}"], pads=[1] * 4))
    graph = helper.make_graph(
        [*nodes, helper.make_node("ReduceMean", [last], ["logits"], axes=[2, 3], keepdims=0)],
        path.stem,
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, 32, 32])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 3])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, Metadata(decoder="classify", labels=("red", "green", "blue")).as_properties())
    onnx.save(model, path)


async def apply_model(testbed: Testbed | LocalCluster, name: str = MODEL, layers: int = 0) -> None:
    """Call it on the client."""
    write_model(testbed.folder / f"{name}.onnx", layers)
    async with contextlib.aclosing(testbed.gateway()) as gateway:
        await LocalSite(Site(models={name: ModelSpec(source=f"{name}.onnx")}), testbed.folder).apply(gateway)
