"""Every link over TLS: the gateway, NATS, AMQP and RabbitMQ's management API."""

import contextlib
import json
import os
import sys

import pytest
import trustme

from dualplane.cli.local.broker_programs import find_nats
from dualplane.cli.local.brokers import Brokers
from dualplane.cli.local.ports import free_port, port_is_free
from dualplane.cli.local.processes import ChildProcess
from dualplane.client import Unavailable, blocking
from tests.support.commands import one_error, run
from tests.support.samples.models import jpeg
from tests.support.waiting import until

pytestmark = [pytest.mark.brokers, pytest.mark.slow]


@pytest.fixture
def certificates(tmp_path):
    authority, paths = trustme.CA(), [tmp_path / f"{name}.pem" for name in ("ca", "cert", "key")]
    issued = authority.issue_cert("127.0.0.1")
    for blob, path in zip((authority.cert_pem, issued.cert_chain_pems[0], issued.private_key_pem), paths, strict=True):
        blob.write_to_path(path)
    return paths


@pytest.fixture
def secured(tmp_path, certificates):
    """A cluster of `serve` processes with their secrets in files, and the variables for its clients."""
    ca, cert, key = certificates
    nats, amqp, management, gateway, history = (free_port() for _ in range(5))
    extra = tmp_path / "brokers" / "rabbitmq" / "conf.d" / "tls.conf"
    extra.parent.mkdir(parents=True)
    extra.write_text(
        f"listeners.ssl.1 = 127.0.0.1:{amqp}\nmanagement.ssl.ip = 127.0.0.1\nmanagement.ssl.port = {management}\n"
        + "".join(
            f"{prefix}.cacertfile = {ca}\n{prefix}.certfile = {cert}\n{prefix}.keyfile = {key}\n"
            for prefix in ("ssl_options", "management.ssl")
        )
    )
    with contextlib.ExitStack() as stack:

        def start(name, *argv, **settings):
            variables = {f"DUALPLANE_{setting.upper()}": str(value) for setting, value in settings.items()}
            child = ChildProcess(name, [str(word) for word in argv], os.environ | variables, tmp_path / f"{name}.log")
            child.start()
            stack.callback(child.kill)

        flags = ["-js", "-sd", tmp_path, "--tls", "--tlscert", cert, "--tlskey", key, "--user", "u", "--pass", "p"]
        start("nats", find_nats(), "-a", "127.0.0.1", "-p", nats, *flags)
        brokers = stack.enter_context(Brokers(tmp_path / "brokers", disposable=True))
        until(lambda: not port_is_free(amqp))
        secrets = {
            "nats_url": f"tls://u:p@127.0.0.1:{nats}",
            "amqp_url": f"{brokers.amqp_url.replace('amqp:', 'amqps:').rpartition(':')[0]}:{amqp}",
            "admin_token": "first-admin",
            "files_token": "files",
            "history_key": "h" * 32,
        }
        for setting, value in secrets.items():
            (tmp_path / f"dualplane_{setting}").write_text(value + "\n")
        url = f"https://127.0.0.1:{gateway}"
        for role in ("gateway", "scheduler", "worker", "history"):
            start(
                role,
                *(sys.executable, "-m", "dualplane.cli", "serve", role),
                secrets_dir=tmp_path,
                dir=tmp_path / role,
                port=gateway,
                files_url=url,
                history_port=history,
                history_url=f"https://127.0.0.1:{history}",
                amqp_admin_url=f"https://127.0.0.1:{management}",
                tls_ca=ca,
                tls_cert=cert,
                tls_key=key,
            )
        yield {"DUALPLANE_URL": url, "DUALPLANE_TOKEN": "first-admin", "DUALPLANE_TLS_CA": str(ca)}


def test_a_frame_and_its_model_travel_over_tls_and_strangers_are_not_trusted(secured, site, tmp_path):
    url, token, ca = secured.values()

    def has_worker():
        with contextlib.suppress(Unavailable):
            return cluster.status().workers

    with blocking.connect(url, token, tls_ca=ca) as cluster:
        until(has_worker)
        assert run("apply", "-f", site, env=secured).returncode == 0
        with cluster.subscribe("cam") as results, cluster.publish("cam", model="colours", deadline=60) as stream:
            stream.send(jpeg((0, 250, 0)))
            assert results.get(timeout_s=60).classes[0].label == "green"
    until(lambda: run("uptime", env=secured).returncode == 0)

    assert "set DUALPLANE_TLS_CA" in one_error(run("status", env=secured | {"DUALPLANE_TLS_CA": ""}))
    assert "CERTIFICATE_VERIFY_FAILED" in one_error(run("serve", "scheduler", "--secrets-dir", tmp_path))
    assert {json.loads(line)["service"] for line in (tmp_path / "worker.log").read_text().splitlines()} == {"worker"}
