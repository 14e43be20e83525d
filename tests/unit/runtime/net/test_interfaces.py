import socket

import pytest

from dualplane.runtime.net.interfaces import dial, nic_of, read_nic
from dualplane.schemas.control.heartbeat import Bond


def test_a_vlan_on_a_bond_shows_the_bond_and_its_members(tmp_path):
    files = {
        "vlan7/lower_bond0": "",
        "bond0/lower_a": "",
        "bond0/lower_b": "",
        "bond0/bonding/mode": "802.3ad 4\n",
        "bond0/bonding/xmit_hash_policy": "layer3+4 1\n",
        "bond0/bonding/slaves": "a b\n",
        "a/device": "",
        "veth/mtu": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    nic = read_nic("vlan7", tmp_path)
    assert nic.bond == Bond(mode="802.3ad", hash_policy="layer3+4", members=("a", "b"))
    assert (nic.rides_on, nic.is_virtual, read_nic("veth", tmp_path).is_virtual) == (("a", "b"), False, True)


@pytest.mark.parametrize(("via", "source"), [(None, "127.0.0.1"), ("lo", "127.0.0.1"), ("127.0.0.7", "127.0.0.7")])
async def test_a_connection_is_bound_as_asked(via, source):
    with socket.create_server(("127.0.0.1", 0)) as server, await dial(*server.getsockname(), via=via) as made:
        assert (made.getsockname()[0], nic_of(made).name) == (source, "lo")


async def test_an_interface_that_does_not_exist_is_named():
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(OSError, match="cannot send via nic9"):
        await dial(*server.getsockname(), via="nic9")
