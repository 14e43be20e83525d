"""float16 for CUDA, which has no switch for it: the graph itself is converted."""

from dualplane.schemas.errors import one_line
from dualplane.vision.errors import ModelError


def to_float16(model: bytes) -> bytes:
    """Inputs and outputs keep their types, and so do the operators that have no float16 form."""
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from onnxruntime.transformers.float16 import convert_float_to_float16

    try:
        converted = convert_float_to_float16(onnx.load_model_from_string(model), keep_io_types=True)
    except DecodeError:
        return model  # Loading it gives the better error.
    except Exception as error:  # noqa: BLE001 - The converter raises whatever it runs into.
        raise ModelError(f"the model cannot be converted to float16 ({one_line(error)}); turn fp16 off") from None
    return bytes(converted.SerializeToString())
