"""A forked service behaves as any child process does, also when its fork server has died."""

import os
import signal
import socket
import sys
from importlib.util import find_spec

import psutil
import pytest

from dualplane.cli.local.fork_server import PRELOADED
from dualplane.cli.local.forks import ForkedService, ForkServer
from tests.support.waiting import PATIENCE_S, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its services")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = ForkServer(os.environ, tmp_path_factory.mktemp("forks") / "server.log")
    yield server
    server.stop()


@pytest.fixture
def waiting(server, tmp_path):
    """A command that waits for a gateway which never answers."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = {"DUALPLANE_URL": f"127.0.0.1:{silent.getsockname()[1]}", "DUALPLANE_TOKEN": "a-token"}
        child = ForkedService(server, "waiting", ["usage"], variables, tmp_path / "log")
        child.start()
        yield child
        child.kill()


def test_every_preloaded_module_exists():
    assert [name for name in PRELOADED if not find_spec(name)] == []


def test_a_fork_has_its_own_words_variables_log_and_exit_status(server, tmp_path):
    child = ForkedService(server, "s", ["serve", "scheduler"], {"DUALPLANE_PORT": "none"}, tmp_path / "log")
    child.start()
    child.wait(PATIENCE_S)
    assert child.poll() == 1
    assert "port" in child.last_log_lines(1)[0]


def test_a_fork_has_a_session_and_a_name_and_comes_from_a_process_without_threads(waiting):
    process = psutil.Process(waiting.pid)
    assert (os.getsid(waiting.pid), process.parent().num_threads()) == (waiting.pid, 1)
    until(lambda: process.name() == "waiting")
    waiting.kill()
    assert (waiting.poll(), process.is_running()) == (-signal.SIGKILL, False)


def test_a_fork_outlives_its_server_and_is_started_again_by_a_new_one(server, waiting):
    first = waiting.pid
    server._process.kill()
    assert waiting.running
    waiting.kill()
    assert waiting.poll() == 1
    waiting.start()
    assert waiting.running
    assert waiting.pid != first
