"""ResNet (He et al., 2015), from weights under the names that torchvision and timm use."""

import numpy as np
import onnx

from dualplane.inference.catalog.graph import IMAGES, GraphBuilder, Weights
from dualplane.inference.files.metadata import Metadata

_BATCH_NORM_EPSILON = 1e-5
_CROP_SHARE = 0.95  # What the published weights were evaluated with.


def build_classifier(weights: Weights, labels: tuple[str, ...] | None) -> onnx.ModelProto:
    graph = GraphBuilder("resnet")
    pooled = graph.op("GlobalAveragePool", backbone(graph, weights, prefix=""))
    # A convolution sums in the same order at every batch size; a matrix product of one row does not.
    kernel, bias = weights["fc.weight"][:, :, None, None], weights["fc.bias"]
    logits = graph.op("Flatten", graph.op("Conv", pooled, graph.floats(kernel), graph.floats(bias)))
    preprocessing = {"fit": "crop", "crop_share": _CROP_SHARE}
    metadata = Metadata(decoder="classify", labels=labels, preprocessing=preprocessing)
    return graph.finish({"logits": (logits, [len(bias)])}, metadata)


def backbone(graph: GraphBuilder, weights: Weights, prefix: str) -> str:
    """The last feature map, 32 times smaller than the image. The weights' names give the depth."""
    x = graph.op("Relu", _convolve(graph, weights, IMAGES, f"{prefix}conv1", f"{prefix}bn1", stride=2))
    x = graph.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])
    for stage in (1, 2, 3, 4):
        index = 0
        while f"{prefix}layer{stage}.{index}.conv1.weight" in weights:
            stride = 2 if stage > 1 and index == 0 else 1
            x = _block(graph, weights, x, f"{prefix}layer{stage}.{index}", stride)
            index += 1
    return x


def _block(graph: GraphBuilder, weights: Weights, x: str, name: str, stride: int) -> str:
    # Of a bottleneck's three convolutions the middle one shrinks the map; of a basic block's two, the first.
    strides = (1, stride, 1) if f"{name}.conv3.weight" in weights else (stride, 1)
    branch = x
    for number, step in enumerate(strides, start=1):
        branch = _convolve(graph, weights, branch, f"{name}.conv{number}", f"{name}.bn{number}", step)
        if number < len(strides):
            branch = graph.op("Relu", branch)
    if f"{name}.downsample.0.weight" in weights:
        x = _convolve(graph, weights, x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
    return graph.op("Relu", graph.op("Add", branch, x))


def _convolve(graph: GraphBuilder, weights: Weights, x: str, conv: str, norm: str, stride: int) -> str:
    """A convolution with the batch norm that follows it folded in."""
    variance = weights[f"{norm}.running_var"].astype(np.float64)
    gain = weights[f"{norm}.weight"] / np.sqrt(variance + _BATCH_NORM_EPSILON)
    kernel = weights[f"{conv}.weight"] * gain[:, None, None, None]
    bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain
    side = kernel.shape[-1]
    geometry = {"kernel_shape": [side] * 2, "strides": [stride] * 2, "pads": [side // 2] * 4}
    return graph.op("Conv", x, graph.floats(kernel), graph.floats(bias), **geometry)
