"""A private PostgreSQL server."""

import contextlib
import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import psycopg

from dualplane.cli.local.ports import free_port
from tests.support.waiting import until

PASSWORD = "p@ss/w#rd-007"

_IN_URL = "p%40ss%2Fw%23rd-007"


def program(name):
    """Debian keeps a server's programs off the PATH."""
    releases = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda each: -float(each.parent.name))
    found = shutil.which(name, path=os.pathsep.join([*map(str, releases), os.environ["PATH"]]))
    assert found, f"PostgreSQL's {name} is missing; run scripts/install-system-tools"
    return found


class PostgresServer:
    """Listens only on loopback, and asks for a password. `settings` are those of postgresql.conf."""

    def __init__(self, folder, port=None, **settings):
        self.port = port or free_port()
        self._data, self._log = folder / "data", folder / "log"
        self._settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": "", **settings}
        self._names = (f"history_{n}" for n in itertools.count())
        self._process = None
        self._as_user = {"cwd": folder}
        (folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # The server refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self._as_user |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        options = "--username=dualplane --pwfile=password --auth=scram-sha-256 --encoding=UTF8 --no-locale --no-sync"
        made = subprocess.run([program("initdb"), *options.split(), self._data], capture_output=True, **self._as_user)
        assert made.returncode == 0, made.stderr.decode()

    def url(self, database="postgres"):
        return f"postgresql://dualplane:{_IN_URL}@127.0.0.1:{self.port}/{database}"

    def new_database(self, options=""):
        """The URL of an empty one."""
        name = next(self._names)
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def start(self):
        options = [f"--{key}={value}" for key, value in self._settings.items()]
        with self._log.open("ab") as log:
            command = [program("postgres"), "-D", self._data, *options]
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._as_user)
        until(self._answers)

    def kill(self):
        """As a crash would. `start` then recovers what was committed."""
        if self._process and self._process.poll() is None:
            processes = self._signal(signal.SIGKILL)
            self._process.wait(30)
            until(lambda: not any(map(_is_alive, processes)))

    def stop(self):
        """At once, but so that it frees its shared memory."""
        if self._process and self._process.poll() is None:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait(30)

    @contextlib.contextmanager
    def frozen(self):
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)

    def _signal(self, number):
        """Each of its processes is in a group of its own."""
        first = psutil.Process(self._process.pid)
        first.suspend()  # So that it starts no more.
        processes = [*first.children(), first]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return processes

    def _answers(self):
        assert self._process.poll() is None, f"PostgreSQL did not start: {self._log.read_text()[-2000:]}"
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url(), connect_timeout=5):
            return True
        return False


def _is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def running_postgresql(port=None, **settings):
    # Not in pytest's folder, which another user cannot enter.
    with tempfile.TemporaryDirectory(prefix="dualplane-postgresql-") as folder:
        server = PostgresServer(Path(folder), port, **settings)
        try:
            server.start()
            yield server
        finally:
            server.stop()
