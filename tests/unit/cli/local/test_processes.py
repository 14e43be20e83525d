import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from dualplane.cli.local import processes
from dualplane.cli.local.processes import ChildProcess
from tests.support.waiting import until

SLEEPER = "echo ready; exec sleep 600"
STUBBORN = "trap '' TERM; sleep 600 & echo $!; wait"


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def shell(tmp_path):
    children = []

    def make(script, **env):
        children.append(ChildProcess("sh", ["sh", "-c", script], {"PATH": os.defpath, **env}, tmp_path / "sh.log"))
        return children[-1]

    yield make
    for child in children:
        child.kill()


def test_child_reports_its_status_and_output_and_can_run_again(shell):
    child = shell('echo "$GREETING"; echo oops >&2; exit 3', GREETING="hello")
    for _ in range(2):
        child.start()
        assert until(child.poll) == 3
    assert child.last_log_lines(3) == ["oops", "hello", "oops"]
    assert child.last_log_lines(0) == []
    assert child.log.stat().st_mode & 0o777 == 0o600


def test_child_has_its_own_session_and_outlives_the_thread_that_started_it(shell):
    child = shell(SLEEPER)
    starter = threading.Thread(target=child.start)
    starter.start()
    starter.join()
    until(lambda: child.last_log_lines(1))
    assert child.poll() is None
    assert os.getsid(child.pid) == child.pid


def test_stop_reaches_a_frozen_child_with_sigterm(shell):
    child = shell(SLEEPER)
    child.start()
    os.kill(child.pid, signal.SIGSTOP)
    child.stop(60)
    assert child.poll() == -signal.SIGTERM


def test_stop_kills_the_whole_group_of_a_child_that_ignores_it(shell):
    child = shell(STUBBORN)
    child.start()
    [grandchild] = until(lambda: child.last_log_lines(1))
    child.stop(0.05)
    assert child.poll() == -signal.SIGKILL
    until(lambda: is_gone(int(grandchild)))


def test_a_missing_program_says_so_in_the_log(tmp_path):
    child = ChildProcess("ghost", [tmp_path / "ghost"], {}, tmp_path / "ghost.log")
    child.start()
    assert until(child.poll) in (126, 127)
    assert str(tmp_path / "ghost") in child.last_log_lines(5)[0]


def test_a_long_log_is_cut_to_its_newest_whole_lines(shell, monkeypatch):
    monkeypatch.setattr(processes, "MAX_LOG_BYTES", 40)
    child = shell("echo new; exit 1")
    child.log.write_text("".join(f"line {number}\n" for number in range(100)))
    child.start()
    until(child.poll)
    assert child.log.read_text() == "line 98\nline 99\nnew\n"


@pytest.mark.parametrize("script", [SLEEPER, STUBBORN])
def test_nothing_survives_a_parent_that_is_killed(tmp_path, script):
    log = tmp_path / "child.log"
    program = (
        "import os, pathlib, sys, time; from dualplane.cli.local.processes import ChildProcess; "
        "ChildProcess('sh', ['sh', '-c', sys.argv[1]], os.environ, pathlib.Path(sys.argv[2])).start(); "
        "time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", program, script, log]) as parent:
        try:
            until(lambda: log.exists() and log.read_text())
            family = [process.pid for process in psutil.Process(parent.pid).children(recursive=True)]
        finally:
            parent.kill()
    assert len(family) >= 2
    until(lambda: all(is_gone(pid) for pid in family))
