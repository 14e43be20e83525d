"""Tiny generated ONNX models and images. Their answers really depend on the picture."""

import av
import numpy as np
import onnx
import simplejpeg
from onnx import TensorProto, helper, numpy_helper

from dualplane.inference.files.description import Metadata
from dualplane.vision.preprocessing import Preprocessing

node = helper.make_node


def jpeg(colour=(200, 30, 30), size=(64, 48)):
    """One flat RGB colour; `size` is width and height."""
    return simplejpeg.encode_jpeg(np.full((size[1], size[0], 3), colour, np.uint8), quality=95)


def square_jpeg(x, y, side=32, size=(128, 128)):
    """A white square on black, with its top left corner at x, y."""
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    pixels[y : y + side, x : x + side] = 255
    return simplejpeg.encode_jpeg(pixels, quality=95)


def write_graph(path, nodes, input_shape, outputs, constants=None, metadata=None, *, kind=TensorProto.FLOAT, also=()):
    """A model with the input `images`, and `also` others.

    `outputs` maps names to shapes, `constants` names to values. `metadata` is ours, or plain properties.
    """
    arrays = {name: np.asarray(value) for name, value in (constants or {}).items()}
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("images", kind, input_shape), *also],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in outputs.items()],
        [
            numpy_helper.from_array(array.astype(np.float32 if array.dtype.kind == "f" else np.int64), name)
            for name, array in arrays.items()
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    if metadata:
        helper.set_model_props(model, metadata if isinstance(metadata, dict) else metadata.as_properties())
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def split_weights(whole, path, location="model.onnx.data"):
    """A copy with every weight in that file, or in a file of its own if there is no `location`."""
    (path.parent / (location or "any")).parent.mkdir(parents=True, exist_ok=True)
    how = {"location": location, "all_tensors_to_one_file": bool(location), "size_threshold": 0}
    onnx.save(onnx.load(whole), path, save_as_external_data=True, **how)
    return path


def write_constant(path, outputs, shape=("batch", 3, "height", "width"), metadata=None):
    """Gives the same outputs for every image."""
    nodes = [node("ReduceMean", ["images", "axes"], ["mean"]), node("Mul", ["mean", "zero"], ["nothing"])]
    constants = {"axes": [1, 2, 3], "zero": 0.0}
    for name, value in outputs.items():
        constants |= {f"{name}_value": np.asarray(value, float), f"{name}_shape": [-1] + [1] * np.ndim(value)}
        nodes.append(node("Reshape", ["nothing", f"{name}_shape"], [f"{name}_rows"]))
        nodes.append(node("Add", [f"{name}_rows", f"{name}_value"], [name]))
    shapes = {name: ["batch", *np.shape(value)] for name, value in outputs.items()}
    return write_graph(path, nodes, shape, shapes, constants, metadata)


def write_classifier(path, *, side=32, work=0, batch="batch", described=True):
    """Classes red, green and blue, with the softmax of 4 times the mean colour (0-1) as scores.

    `work` adds about that many milliseconds of real computation to each frame.
    """
    imagenet = Preprocessing()
    constants = {
        "sides": [2, 3],
        "gain": np.array(imagenet.std) * 4 / 255,
        "shift": np.array(imagenet.mean) * 4 / 255,
    }
    nodes = [
        node("ReduceMean", ["images", "sides"], ["means"], keepdims=0),
        node("Mul", ["means", "gain"], ["scaled"]),
        node("Add", ["scaled", "shift"], ["colour" if work else "logits"]),
    ]
    if work:
        nodes += _busy_nodes(max(1, round(2 * work)), constants)
    metadata = Metadata(decoder="classify", labels=("red", "green", "blue")) if described else None
    return write_graph(path, nodes, [batch, 3, side, side], {"logits": [batch, 3]}, constants, metadata)


def _busy_nodes(layers, constants):
    """Convolutions of about 0.5 ms each. The logits depend on them, but by too little to show."""
    constants |= {
        "canvas": [1, 64, 32, 32],
        "all_but_batch": [1, 2, 3],
        "column": [-1, 1],
        "kernel": np.full((64, 64, 3, 3), 1 / 600),
        "bias": np.full(64, 0.1),
        "tiny": 1e-30,
    }
    return [
        node("ReduceMean", ["images", "all_but_batch"], ["grey"]),
        node("Expand", ["grey", "canvas"], ["busy0"]),
        *(node("Conv", [f"busy{n}", "kernel", "bias"], [f"busy{n + 1}"], pads=[1] * 4) for n in range(layers)),
        node("ReduceMean", [f"busy{layers}", "all_but_batch"], ["busy_mean"]),
        node("Reshape", ["busy_mean", "column"], ["busy_column"]),
        node("Mul", ["busy_column", "tiny"], ["trace"]),
        node("Add", ["colour", "trace"], ["logits"]),
    ]


def write_yolox(path, *, side=128, batch="batch", described=True):
    """Boxes whatever is bright, as the first of 80 classes (COCO's `person`), with a score of up to 0.9."""
    strides = (8, 16, 32)
    cells = np.array([(x, y, s) for s in strides for y in range(side // s) for x in range(side // s)], float)
    constants = {
        "channels": [1],
        "across": [3],
        "down": [2],
        "bright": 160.0,
        "one": 1.0,
        "pixel_centres": np.arange(side) + 0.5,
        "one_row": [0, 1, -1],
        "one_column": [0, -1, 1],
        "cell_corners": cells[:, :2],
        "strides": cells[:, 2:],
        "class_scores": np.eye(80)[0] * 0.9,
    }
    nodes = [
        node("ReduceMin", ["images", "channels"], ["darkest"]),
        node("Greater", ["darkest", "bright"], ["is_bright"]),
        node("Cast", ["is_bright"], ["mask"], to=TensorProto.FLOAT),
        *_extent_nodes("x", collapse="down"),
        *_extent_nodes("y", collapse="across"),
        node("Concat", ["x_centre", "y_centre"], ["centre"], axis=2),
        node("Div", ["centre", "strides"], ["centre_in_cells"]),
        node("Sub", ["centre_in_cells", "cell_corners"], ["offsets"]),
        node("Concat", ["x_length", "y_length"], ["size"], axis=2),
        node("Div", ["size", "strides"], ["size_in_cells"]),
        node("Log", ["size_in_cells"], ["log_sizes"]),
        # Every cell that the square covers reports it, so suppression has real work to do.
        *(node("AveragePool", ["mask"], [f"cover{s}"], kernel_shape=[s, s], strides=[s, s]) for s in strides),
        *(node("Reshape", [f"cover{s}", "one_column"], [f"object{s}"]) for s in strides),
        node("Concat", [f"object{s}" for s in strides], ["objectness"], axis=1),
        node("Mul", ["objectness", "class_scores"], ["classes"]),
        node("Concat", ["offsets", "log_sizes", "objectness", "classes"], ["output"], axis=2),
    ]
    metadata = Metadata(decoder="yolox", labels="coco") if described else None
    outputs = {"output": [batch, len(cells), 85]}
    return write_graph(path, nodes, [batch, 3, side, side], outputs, constants, metadata)


def _extent_nodes(axis, collapse):
    """The length and centre of the mask's shadow on one axis."""
    return [
        node("ReduceMax", ["mask", collapse], [f"{axis}_shadow"]),
        node("Reshape", [f"{axis}_shadow", "one_row"], [f"{axis}_lit"]),
        node("ReduceSum", [f"{axis}_lit", "down"], [f"{axis}_count"]),
        node("Max", [f"{axis}_count", "one"], [f"{axis}_length"]),
        node("Mul", [f"{axis}_lit", "pixel_centres"], [f"{axis}_positions"]),
        node("ReduceSum", [f"{axis}_positions", "down"], [f"{axis}_total"]),
        node("Div", [f"{axis}_total", f"{axis}_length"], [f"{axis}_centre"]),
    ]


def write_trap(path):
    """A classifier that never returns on a white image."""
    carry = [helper.make_tensor_value_info(name, kind, []) for name, kind in (("n", 7), ("go", 9), ("x", 1))]
    carried = [helper.make_tensor_value_info(name, kind, []) for name, kind in (("go_on", 9), ("next", 1))]
    body = helper.make_graph(
        [node("Identity", ["go"], ["go_on"]), node("Sin", ["x"], ["next"])], "spin", carry, carried
    )
    nodes = [
        node("ReduceMin", ["images", "all_but_batch"], ["each_darkest"]),
        node("ReduceMax", ["each_darkest"], ["darkest"], keepdims=0),
        node("Greater", ["darkest", "white"], ["is_white"]),
        node("Loop", ["for_ever", "is_white", "darkest"], ["spun"], body=body),
        node("ReduceMean", ["images", "sides"], ["means"], keepdims=0),
        node("Add", ["means", "spun"], ["logits"]),
    ]
    constants = {"white": 2.0, "for_ever": 2**62, "all_but_batch": [1, 2, 3], "sides": [2, 3]}
    metadata = Metadata(decoder="classify", labels=("red", "green", "blue"))
    return write_graph(path, nodes, ["batch", 3, 32, 32], {"logits": ["batch", 3]}, constants, metadata)


def write_colour_video(path, frames):
    """Red, green and blue in turn, at 10 frames a second. Returns each frame's colour."""
    with av.open(f"file:{path}", "w") as container:
        stream = container.add_stream("libx264", rate=10, width=64, height=48)
        for number in range(frames):
            pixels = np.full((48, 64, 3), np.roll((220, 20, 20), number), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return [("red", "green", "blue")[number % 3] for number in range(frames)]
