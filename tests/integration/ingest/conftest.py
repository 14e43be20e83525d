import contextlib

import pytest

from dualplane.media.cameras.camera import ReaderLauncher
from tests.support.fakes.cameras import RtspServer


@pytest.fixture(scope="module")
def launcher():
    with contextlib.closing(ReaderLauncher()) as shared:
        yield shared


@pytest.fixture(scope="module")
def rtsp(tmp_path_factory):
    with RtspServer(tmp_path_factory.mktemp("rtsp")) as server:
        yield server
