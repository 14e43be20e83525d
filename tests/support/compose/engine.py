"""A Docker engine in namespaces of its own. Its network has no way out, and plays the part of the host."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.support.compose.tools import PATH, PROGRAMS, program, run
from tests.support.waiting import until

# The box's addresses beside loopback, from the ranges for documentation.
MANAGEMENT_ADDRESS = "192.0.2.1"
DATA_ADDRESS = "198.51.100.1"

_CLONE_NEWNET = 0x40000000
_OWN_NAMESPACES = ("unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child")
_DIE_WITH_US = ("setpriv", "--pdeathsig", "KILL")


class Engine:
    def __init__(self, folder):
        self.folder = folder
        self._process = None
        self.env = {
            "PATH": PATH,
            "HOME": str(folder),
            "DOCKER_HOST": f"unix://{folder}/socket",
            "COMPOSE_BAKE": "false",  # Compose's own builder needs no buildx.
        }

    def docker(self, *words, **options):
        return run(program("docker"), *words, env=self.env, **options)

    def volume(self, name):
        """Its folder as the engine sees it, with whatever is mounted there."""
        return Path(f"/proc/{self._process.pid}/root{self.folder}/data/volumes/{name}/_data")

    def power_on(self):
        script = Path(__file__).with_name("start-engine")
        argv = [*_DIE_WITH_US, *_OWN_NAMESPACES, script, self.folder, self.folder.name]
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                [*argv, MANAGEMENT_ADDRESS, DATA_ADDRESS],
                env={"PATH": PATH},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._await_answer()

    def power_off(self):
        """Kills the engine and its containers at once, and keeps only its disk."""
        if self._process:
            _end(self._process)
            self._process = None

    def restart(self, signal):
        """Sends it to the engine alone."""
        [first] = psutil.Process(self._process.pid).children()
        [dockerd] = [each for each in first.children() if each.name() == "dockerd"]
        (self.folder / "start").touch()
        dockerd.send_signal(signal)
        until(lambda: not dockerd.is_running())
        self._await_answer()

    def _await_answer(self):
        until(lambda: self._process.poll() is not None or self.docker("version", check=False).returncode == 0)
        assert self._process.poll() is None, f"the engine did not start:\n{(self.folder / 'log').read_text()[-3000:]}"

    @contextlib.contextmanager
    def as_host(self):
        """Moves this thread, and the threads and processes that it starts, to the engine's network."""
        with Path("/proc/thread-self/ns/net").open() as home, Path(f"/proc/{self._process.pid}/ns/net").open() as host:
            _enter(host)
            try:
                yield
            finally:
                _enter(home)


@contextlib.contextmanager
def running_engine():
    assert PROGRAMS.is_dir(), "the tools for these tests are missing; run them with `make test-system`"
    with contextlib.ExitStack() as stack:
        # Not under pytest's folder, whose path can be too long for a socket.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dualplane-engine-")))
        stack.callback(_remove_cgroups, folder.name)
        plugins = folder / ".docker" / "cli-plugins"
        plugins.mkdir(parents=True)
        shutil.copy(PROGRAMS / "bin" / "docker-compose", plugins)
        engine = Engine(folder)
        stack.callback(engine.power_off)
        engine.power_on()
        yield engine


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _end(process):
    """`unshare` returns once the namespace's first process has gone, which waits for all the others."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for first in psutil.Process(process.pid).children():
            first.kill()
    process.wait(120)


def _remove_cgroups(name):
    root = Path("/sys/fs/cgroup")
    for top in [*root.glob(name), *root.glob(f"*/{name}")]:
        for group, _, _ in os.walk(top, topdown=False):
            Path(group).rmdir()
