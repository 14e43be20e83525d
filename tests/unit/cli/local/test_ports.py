import socket
import subprocess
import sys

from dualplane.cli.local import ports
from dualplane.cli.local.broker_state import Ports
from dualplane.cli.local.ports import free_port, port_is_free


def test_a_listener_takes_a_port():
    port = free_port()
    with socket.create_server(("127.0.0.1", port)):
        assert not port_is_free(port)
    assert port_is_free(port)


def test_no_port_is_given_twice(monkeypatch):
    first = free_port()
    choices = iter([first, *ports._PORTS])
    monkeypatch.setattr(ports.secrets, "choice", lambda _: next(choices))
    assert free_port() != first


def test_another_process_leaves_a_port_alone_before_its_server_has_bound_it():
    code = f"from dualplane.cli.local.ports import reserve_port; print(reserve_port({free_port()}))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_a_saved_port_is_kept_unless_a_server_has_it():
    saved = Ports()  # Reserved, as by a run that is still ending.
    with socket.create_server(("127.0.0.1", saved.nats)):
        now = saved.without_taken()
    assert [name for name, port in now if port != getattr(saved, name)] == ["nats"]
