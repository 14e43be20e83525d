"""Frames that are large and a model that is trivial, so that a link fills before a core does."""

import contextlib
import math

import numpy as np
import onnx
import simplejpeg
from onnx import TensorProto, helper

from benchmarks.testbed.cluster import Testbed
from dualplane.cli.site import LocalSite
from dualplane.schemas.model_options import ModelSpec
from dualplane.schemas.site import Site
from dualplane.vision.metadata import Metadata

MODEL = "mean-colour"


def noise_jpeg(about_bytes: int) -> bytes:
    """Noise, since nothing else takes so many bytes for so few pixels to decode."""

    def of_side(side: int) -> bytes:
        pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
        return bytes(simplejpeg.encode_jpeg(pixels, quality=100))

    return of_side(round(128 * math.sqrt(about_bytes / len(of_side(128)))))


async def apply_model(bed: Testbed) -> None:
    """Gives the cluster `MODEL`. Call it on the client."""
    graph = helper.make_graph(
        [helper.make_node("ReduceMean", ["images"], ["logits"], axes=[2, 3], keepdims=0)],
        MODEL,
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, 32, 32])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 3])],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, Metadata(decoder="classify", labels=("red", "green", "blue")).as_properties())
    onnx.save(model, bed.folder / f"{MODEL}.onnx")
    async with contextlib.aclosing(bed.gateway()) as gateway:
        await LocalSite(Site(models={MODEL: ModelSpec(source=f"{MODEL}.onnx")}), bed.folder).apply(gateway)
