"""The `dualplane` command, run as a user would."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from dualplane.cli import __main__ as entry_point
from tests.support.forks import FORKS
from tests.support.waiting import until

COMMAND = [sys.executable, "-m", "dualplane.cli"]


def run(*words, env=None, timeout=150):
    """In a process of its own that has the imports done. What it returns is like `subprocess.run`'s."""
    words = list(map(str, words))
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = FORKS.Process(target=_be_the_command, args=(words, env or {}, outputs))
        process.start()
        process.join(timeout)
        if process.is_alive():
            process.kill()
            process.join()
            raise subprocess.TimeoutExpired(words, timeout)
        return subprocess.CompletedProcess(words, process.exitcode, *(path.read_text() for path in outputs))


def _be_the_command(words, env, outputs):
    for descriptor, path in enumerate(outputs, start=1):
        with path.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.update(env)
    sys.argv = ["dualplane", *words]
    entry_point.run()


def run_afresh(*words, env=None, timeout=150):
    """In a new interpreter, for where the imports, the exit or the network namespace matter."""
    return subprocess.run(
        [*COMMAND, *map(str, words)], env=os.environ | (env or {}), capture_output=True, text=True, timeout=timeout
    )


def start(*words, env=None, **options):
    return subprocess.Popen([*COMMAND, *map(str, words)], env=os.environ | (env or {}), text=True, **options)


def json_lines(done):
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def one_error(done):
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    [line] = done.stderr.splitlines()
    return line


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def interrupt(process, ending=signal.SIGINT):
    """Checks that it ends well and leaves nothing behind."""
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(ending)
    assert process.wait(90) == 0
    assert [member for member in family if is_running(member)] == []


@contextlib.contextmanager
def up(folder, *words):
    """Yields the two variables for clients."""
    process = start("up", "--dir", folder, "--port", 0, *words)
    try:
        until(lambda: (folder / "client.env").exists() or process.poll() is not None, patience_s=120)
        yield dict(line.split("=", 1) for line in (folder / "client.env").read_text().splitlines())
        interrupt(process)
    finally:
        process.kill()
        process.wait()
