import struct

import pytest

from dualplane.inference.gpu.architectures import installed_codes, read_codes, why_unsupported

PTX, MACHINE_CODE, ONLY, FAMILY = 1, 2, 1 << 20, 1 << 21
CARDS = [(6, 1), (7, 0), (7, 5), (8, 0), (8, 6), (10, 0), (12, 0), (12, 1)]


def fat_binary(*entries):
    body = b"".join(
        struct.pack("<HHIQ12xI8xQ16x", kind, 257, 64, 8, architecture, flags) + b"compiled"
        for kind, architecture, flags in entries
    )
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


@pytest.mark.parametrize(
    ("entries", "supported"),
    [
        ([(MACHINE_CODE, 75, 0), (MACHINE_CODE, 80, 0), (MACHINE_CODE, 120, ONLY)], [(7, 5), (8, 0), (8, 6), (12, 0)]),
        ([(PTX, 86, 0)], CARDS[4:]),
        ([(PTX, 120, FAMILY)], CARDS[6:]),
    ],
)
def test_the_library_tells_which_cards_it_runs_on(tmp_path, entries, supported):
    (tmp_path / "cuda.so").write_bytes(b"before" + fat_binary(*entries[:2]) + b"between" + fat_binary(*entries[2:]))
    codes = read_codes(tmp_path / "cuda.so")
    assert [card for card in CARDS if not why_unsupported(card, codes)] == supported


@pytest.mark.parametrize(
    "content", [b"", b"other", fat_binary((2, 75, 0))[:40], fat_binary((2, 75, 0))[:16] + bytes(99)]
)
def test_a_library_that_cannot_be_read_rules_out_no_card(tmp_path, content):
    (tmp_path / "cuda.so").write_bytes(content)
    assert why_unsupported((6, 1), read_codes(tmp_path / "cuda.so") | read_codes(tmp_path / "missing.so")) is None


@pytest.mark.gpu
def test_the_real_wheel_has_code_for_an_l4_and_none_for_a_p40():
    """Needs the gpu extra, and no GPU."""
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("this ONNX Runtime has no CUDA support")
    assert why_unsupported((8, 9), installed_codes()) is None
    assert why_unsupported((6, 1), installed_codes())
