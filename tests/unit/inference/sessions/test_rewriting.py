import os
from functools import partial

import pytest

from dualplane.inference.files.onnx_file import read_onnx_file
from dualplane.inference.sessions.rewriting import LARGE_BYTES, rewritten
from dualplane.vision.errors import ModelError


def test_an_error_in_the_child_is_raised_as_it_is(tmp_path):
    (tmp_path / "junk.onnx").write_text("junk junk")
    with pytest.raises(ModelError, match=r"^junk\.onnx is not an ONNX model"):
        rewritten(partial(read_onnx_file, tmp_path / "junk.onnx"), LARGE_BYTES)


def test_a_crash_of_the_child_is_an_error():
    with pytest.raises(ModelError, match=r"crashed \(status 9\)"):
        rewritten(partial(os._exit, 9), LARGE_BYTES)
