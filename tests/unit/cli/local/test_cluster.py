import os
import threading

from rich.console import Console

from dualplane.cli import terminal
from dualplane.cli.local import cluster
from dualplane.cli.local.processes import ChildProcess


class ClosedPipe(Console):
    def print(self, *_, **__):
        raise SystemExit(1)  # As Rich does, after it has closed the process's own output.


def test_a_service_is_restarted_though_nobody_reads_what_up_prints(tmp_path, monkeypatch):
    monkeypatch.setattr(terminal, "stderr", ClosedPipe())
    child, stop = ChildProcess("service", ["true"], os.environ, tmp_path / "log"), threading.Event()
    child.start()
    child.wait(30)
    monkeypatch.setattr(child, "start", stop.set)
    cluster._keep_alive(child, None, stop)
    assert stop.is_set()
