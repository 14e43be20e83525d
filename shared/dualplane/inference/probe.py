"""The smallest real inference: shows that a device works while no frame does."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from dualplane.inference.devices import Device
from dualplane.inference.errors import DeviceError
from dualplane.inference.runtimes.openvino_session import openvino_settings
from dualplane.inference.sessions.session import Session
from dualplane.schemas.site.models import ModelOptions

_SIDE = 16


class DeviceProbe:
    """Runs one small convolution on a device, and checks the answer."""

    def __init__(self, device: Device) -> None:
        graph = helper.make_graph(
            # On a GPU, the first is ONNX Runtime's own code, and the second is cuDNN's.
            [helper.make_node("Abs", ["image"], ["same"]), helper.make_node("Conv", ["same", "ones"], ["sum"])],
            "probe",
            [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, _SIDE, _SIDE])],
            [helper.make_tensor_value_info("sum", TensorProto.FLOAT, [1, 1, 1, 1])],
            [numpy_helper.from_array(np.ones((1, 3, _SIDE, _SIDE), np.float32), "ones")],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
        self._device = device
        if device.kind == "tensorrt":
            device = replace(device, kind="cuda")  # The same GPU, with no engine to wait for.
        # From memory, so that a full disk is not taken for a fault of the device.
        openvino = openvino_settings(ModelOptions(), device, slots=1)
        self._session = Session(Path("probe.onnx"), device, 1, graph=model.SerializeToString(), openvino=openvino)

    def run(self) -> None:
        [[total]] = self._session.run(np.ones((1, 3, _SIDE, _SIDE), np.float32))
        if not np.allclose(total, 3 * _SIDE * _SIDE):
            raise DeviceError(f"{self._device.id} gives wrong answers; check the driver and the hardware")
