import contextlib
import sys

import pytest

from dualplane.media.files import headers
from dualplane.media.files.headers import HeaderReader
from dualplane.schemas.errors import InvalidInput
from tests.support.samples.models import write_colour_video


async def test_a_file_that_crashes_or_stalls_the_reader_fails_alone(tmp_path, monkeypatch):
    write_colour_video(clip := tmp_path / "clip.mp4", 10)
    (notes := tmp_path / "notes.mp4").write_text("not a video")
    async with contextlib.aclosing(HeaderReader()) as reader:
        for stand_in, limit_s, said in [("input()", 30, "crashes"), ("input(); input()", 0, "takes over 0 s")]:
            with monkeypatch.context() as patch:
                patch.setattr(headers, "_COMMAND", (sys.executable, "-c", stand_in))
                patch.setattr(headers, "_LEAST_S", limit_s)
                with pytest.raises(InvalidInput, match=f"^the file {said}"):
                    await reader.describe(clip)
        with pytest.raises(InvalidInput, match=r"^the file is not a video"):
            await reader.describe(notes)
        assert (await reader.describe(clip)).duration_s == pytest.approx(1)
