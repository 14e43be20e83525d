"""The testbed's own promise: it leaves nothing behind."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.paths import PROJECT
from tests.support.testbed import Network
from tests.support.testbed.namespaces import Namespace
from tests.support.waiting import until

pytestmark = pytest.mark.netns

OWNER = """
import contextlib, pathlib, sys
from tests.support.testbed import Network
from tests.support.testbed.quotas import cpu_quota
from dualplane.cli.local.processes import ChildProcess

with Network() as network, cpu_quota("left", 10_000) as quota, contextlib.ExitStack() as stack:
    host = network.add_host("box", [10])
    child = ChildProcess("sleep", quota.command(*host.command("/bin/sleep", "300")), {}, pathlib.Path(sys.argv[1]))
    child.start()
    stack.callback(child.kill)
    print(child.pid, network.switch.path, host.path, flush=True)
    input()
print(flush=True)
input()
"""


def groups_of(pid):
    return [path for path, _, _ in os.walk("/sys/fs/cgroup") if Path(path).name.startswith(f"dualplane-{pid}-")]


def interfaces(namespace):
    return {link["ifname"] for link in json.loads(namespace.run("ip", "link show"))}


@pytest.mark.parametrize("killed", [False, True], ids=["in good order", "by kill -9"])
def test_nothing_is_left_when_it_ends(tmp_path, killed):
    machine = socket.if_nameindex(), socket.gethostname()
    argv, pipe = [sys.executable, "-c", OWNER, tmp_path / "log"], subprocess.PIPE
    with (
        contextlib.closing(Namespace()) as witness,
        subprocess.Popen(argv, stdin=pipe, stdout=pipe, text=True, cwd=PROJECT) as owner,
    ):
        pid, *namespaces = owner.stdout.readline().split()
        sleeper, bare = psutil.Process(int(pid)), interfaces(witness)
        until(lambda: sleeper.name() == "sleep")
        # A veth goes only with the namespace that has its other end.
        witness.run("ip", *(f"link add w{n} type veth peer name witness netns {at}" for n, at in enumerate(namespaces)))
        assert groups_of(owner.pid)
        assert interfaces(witness) == bare | {"w0", "w1"}
        assert (socket.if_nameindex(), socket.gethostname()) == machine

        if killed:
            owner.send_signal(signal.SIGKILL)
        else:
            print(file=owner.stdin, flush=True)
        until(lambda: interfaces(witness) == bare and not groups_of(owner.pid))
        assert killed or owner.poll() is None  # So it was not its exit that cleaned up.
        owner.kill()


def test_a_thread_comes_back_from_a_host_even_by_an_exception():
    at_home = socket.if_nameindex()
    with Network() as network:
        host = network.add_host("box", [None, None])
        with contextlib.suppress(LookupError), host.entered():
            inside = {name for _, name in socket.if_nameindex()}
            raise LookupError
    assert inside >= {"eth0", "eth1", "eth2"}
    assert socket.if_nameindex() == at_home
