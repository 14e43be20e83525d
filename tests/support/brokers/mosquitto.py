"""A private MQTT broker."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess

import aiomqtt
import pytest
import trustme

from dualplane.cli.local.ports import free_port
from tests.support.waiting import until

pytestmark = pytest.mark.brokers

PASSWORD = "p#ss/w@rd%007"


def program(name):
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
    assert found, f"{name} is missing; install the package mosquitto"
    return found


class Mosquitto:
    def __init__(self, folder):
        self.port, self.tls_port = free_port(), free_port()
        self.authority = trustme.CA()
        self._config = folder / "mosquitto.conf"
        self.authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        (folder / "passwords").write_text(f"me:{PASSWORD}\n")
        subprocess.run([program("mosquitto_passwd"), "-U", folder / "passwords"], check=True, capture_output=True)
        self.access_list = folder / "access"
        self.access_list.write_text("user me\ntopic readwrite #\n")
        self._config.write_text(
            f"acl_file {self.access_list}\nmax_packet_size 5000\nmessage_size_limit 2000\n"
            f"user {getpass.getuser()}\npassword_file {folder}/passwords\n"
            f"persistence true\npersistence_location {folder}/\n"
            f"listener {self.port} 127.0.0.1\n"
            f"listener {self.tls_port} 127.0.0.1\ncertfile {folder}/server.pem\nkeyfile {folder}/server.pem\n"
        )

    def start(self):
        self._process = subprocess.Popen([program("mosquitto"), "-c", self._config], stderr=subprocess.DEVNULL)
        until(self._listens)

    def stop(self):
        self._process.terminate()
        self._process.wait(30)

    @contextlib.asynccontextmanager
    async def reader(self):
        """Its session is kept, so it misses nothing while it is away."""
        login = {"username": "me", "password": PASSWORD, "identifier": "reader", "clean_session": False}
        async with aiomqtt.Client("127.0.0.1", self.port, **login) as client:
            await client.subscribe("#", qos=1)
            yield client.messages

    def _listens(self):
        assert self._process.poll() is None, "mosquitto did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.tls_port)) == 0


@contextlib.contextmanager
def running_mosquitto(folder):
    broker = Mosquitto(folder)
    try:
        broker.start()
        yield broker
    finally:
        broker.stop()
