import os

import pytest

from dualplane.cli.local import broker_programs
from dualplane.cli.local.broker_programs import RabbitmqPrograms, find_rabbitmq, install_hint, missing_brokers


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts programs into a system that has none."""
    monkeypatch.setattr(broker_programs, "_SYSTEM_FOLDERS", ())
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{tmp_path}/sbin")
    monkeypatch.delenv("DUALPLANE_NATS_SERVER", raising=False)
    monkeypatch.delenv("DUALPLANE_RABBITMQ_SERVER", raising=False)

    def add(name, link_to=None):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if link_to:
            path.symlink_to(link_to)
        else:
            path.touch(0o755)
        return path

    return add


def test_debian_uses_the_release_script_and_not_the_wrapper(install):
    install("sbin/rabbitmq-server", install("lib/rabbitmq/bin/rabbitmq-script-wrapper"))
    script, erl = install("lib/rabbitmq/bin/rabbitmq-server"), install("bin/erl")
    assert find_rabbitmq() == RabbitmqPrograms(script, erl.parent)


def test_conda_off_the_path_uses_its_own_erlang(install, monkeypatch):
    install("bin/erl")
    wrapper = install("env/bin/rabbitmq-server", install("env/lib/rabbitmq/sbin/rabbitmq-script-wrapper"))
    script, erl = install("env/lib/rabbitmq/sbin/rabbitmq-server"), install("env/bin/erl")
    monkeypatch.setenv("DUALPLANE_RABBITMQ_SERVER", str(wrapper))
    assert find_rabbitmq() == RabbitmqPrograms(script, erl.parent)


def test_homebrew_finds_an_erlang_that_is_not_linked(install):
    script = install("sbin/rabbitmq-server", install("Cellar/rabbitmq/4.2.5/sbin/rabbitmq-server"))
    erl = install("opt/erlang@27/bin/erl")
    assert find_rabbitmq() == RabbitmqPrograms(script, erl.parent)


@pytest.mark.parametrize(
    ("programs", "user", "hint"),
    [
        (["apt-get"], 0, "apt-get update && apt-get install -y nats-server rabbitmq-server"),
        (["apt-get", "nats-server"], 1000, "sudo apt-get update && sudo apt-get install -y rabbitmq-server"),
        (["dnf", "rabbitmq-server", "erl"], 1000, "sudo dnf install -y nats-server"),
        (["brew"], 501, "brew install nats-server rabbitmq"),
    ],
)
def test_the_hint_fits_the_system_and_what_is_missing(install, monkeypatch, programs, user, hint):
    for program in programs:
        install(f"bin/{program}")
    monkeypatch.setattr(os, "geteuid", lambda: user)
    assert install_hint() == hint


def test_a_variable_that_names_no_program_is_not_passed_over(install, monkeypatch, tmp_path):
    for program in ("nats-server", "rabbitmq-server", "erl"):
        install(f"bin/{program}")
    assert missing_brokers() == []
    monkeypatch.setenv("DUALPLANE_NATS_SERVER", str(tmp_path / "nowhere"))
    assert missing_brokers() == ["nats-server"]
    assert install_hint() == "unset DUALPLANE_NATS_SERVER"
