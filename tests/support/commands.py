"""The `dualplane` command, run as a user would."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil

from tests.support.waiting import until

COMMAND = [sys.executable, "-m", "dualplane.cli"]


def run(*words, env=None, timeout=150):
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
