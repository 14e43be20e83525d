import contextlib

import pytest

from tests.support.disks.small_disk import CannotMount, small_disk


@pytest.fixture
def disk(tmp_path):
    """200 MiB."""
    with contextlib.ExitStack() as stack:
        try:
            mounted = stack.enter_context(small_disk(tmp_path / "disk"))
        except CannotMount as error:
            pytest.skip(str(error))
        yield mounted
