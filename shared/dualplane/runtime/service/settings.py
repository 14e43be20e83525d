"""A service's settings, from `DUALPLANE_*` variables or from flags of the same names."""

import re
import socket
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from dualplane.runtime.net.addresses import DEFAULT_PORT
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.names import PlainName
from dualplane.schemas.units import Bytes, Seconds

Port = Annotated[int, Field(ge=0, le=65535)]

_HISTORY_PORT = 8472


class Settings(BaseSettings):
    """Every setting of every service. A docstring that starts with some services is about those alone."""

    model_config = SettingsConfigDict(
        env_prefix="DUALPLANE_",
        env_ignore_empty=True,
        frozen=True,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )

    name: PlainName = Field(default_factory=lambda: socket.gethostname()[:63])
    """Unique among the services of its kind."""
    box: PlainName | None = None
    """The same for all services that share a machine. By default the host's name, which in a container is its own."""
    nats_url: SecretStr | None = None
    """`nats://USER:PASSWORD@HOST:PORT`. Separate several with commas."""
    nats_store_dir: Path | None = None
    """The `store_dir` of a NATS 2.9 on this machine, which is then synced after each write."""
    amqp_url: SecretStr | None = None
    """`amqp://USER:PASSWORD@HOST:PORT`. Separate several with commas. History and outputs need no login in it."""
    lanes: str | None = None
    """This box's own ways to RabbitMQ, instead of those in `amqp_url`: `amqp://HOST:PORT?via=eth1&connections=4`."""
    dir: Path = Path(".dualplane")
    """Where a service keeps its files: models, spools, outputs' counts and rejected messages, and the like."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["json", "text"] | None = None
    """By default JSON lines, or text on a terminal."""
    secrets_dir: Path | None = None
    """A folder with a file for each further setting, such as `dualplane_nats_url`."""
    tls_ca: Path | None = None
    """The certificates to trust, instead of the system's."""
    metrics_host: str = "127.0.0.1"
    metrics_port: Port | None = None
    """Serves /metrics, /livez and /readyz, with no token. 0 takes a free port."""

    host: str = "127.0.0.1"
    """Gateway: the address to listen on."""
    port: Port = DEFAULT_PORT
    """Gateway: the port to listen on."""
    admin_token: SecretStr | None = None
    """Gateway: the token that may do everything. A value that the cluster has not seen replaces the current one."""
    admin_token_file: Path | None = None
    """Gateway: a file with that token, which the gateway rewrites when it is replaced, for the tools on its box."""
    amqp_admin_url: str | None = None
    """Gateway: `http://HOST:PORT` of RabbitMQ's management API, which takes the user of `amqp_url`."""
    client_amqp_url: str | None = None
    """Gateway: where clients find RabbitMQ, if not at `amqp_url`. `{host}` is the name they reached us by."""
    inner_hosts: str = ""
    """Gateway: our names on RabbitMQ's own network, separated by commas. Who uses one is sent to `amqp_url`."""
    brokers_dir: Path | None = None
    """Gateway: has the folders `nats` and `rabbitmq`, on the brokers' disks. It only measures their free space."""
    tls_cert: Path | None = None
    """Gateway and history: serve HTTPS with this PEM certificate."""
    tls_key: Path | None = None
    """Gateway and history: the certificate's key."""

    files_token: SecretStr | None = None
    """Gateway, worker, ingest and runner: the token for model files, jobs' videos and their logs, and nothing else."""
    files_url: str | None = None
    """Worker, ingest and runner: the gateway's address on the data network."""
    cameras_key: SecretStr | None = None
    """Gateway and ingest: seals cameras' logins and URLs. By default in `DIR/keys`, where the gateway makes it."""
    outputs_key: SecretStr | None = None
    """Gateway and outputs: the same for outputs' URLs, secrets and logins."""
    jobs_key: SecretStr | None = None
    """Gateway and runner: the same for jobs' variables."""
    history_key: SecretStr | None = None
    """Gateway, history and outputs: lets them ask the history, and signs the links to pictures. By default as above."""
    keep_history: bool = True
    """Gateway: with `false` nothing waits for a history service, and none is missed. What waits already is deleted."""
    history_url: str = f"http://127.0.0.1:{_HISTORY_PORT}"
    """Gateway and outputs: the history service's address on the data network."""
    public_url: str | None = None
    """Outputs: the gateway's address for those who get alarms, which starts each link to a picture."""
    history_host: str = "127.0.0.1"
    history_port: Port = _HISTORY_PORT
    """History: where it answers gateways and outputs services."""
    history_database: SecretStr | None = None
    """History: `postgresql://USER:PASSWORD@HOST/DATABASE`. By default SQLite, in `DIR/history`."""
    device: str = "auto"
    """Worker and runner: `auto`, or some of `cpu`, `cuda`, `tensorrt` and `intel`, with commas. `cuda:N` is one."""
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Worker and runner: how many cores its devices or jobs share. By default all that it is allowed."""

    spool_size: Bytes = 2**30
    """Ingest: how much of each lossless camera's frames may wait on disk for the broker."""

    hang_limit: Seconds = 30.0
    """Worker: it ends itself when a batch takes this long, and 20 times longer than expected."""

    job_memory: Bytes | None = None
    """Runner: what its jobs may use together. By default half of the box's."""
    job_network: bool = False
    """Runner: jobs can reach whatever the box can. By default they have no network."""
    job_grace: Seconds = 10.0
    """Runner: from SIGTERM to SIGKILL, for a job that is preempted or cancelled."""

    kubeconfig: Path | None = None
    """Extender: how to reach the API server. By default as its pod's account."""
    extender_port: Port = 8471
    """Extender: where it answers kube-scheduler, on loopback."""

    @field_validator("public_url")
    @classmethod
    def _is_web_address(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"https?://(\[[\w:.]+\]|[\w.-]+)(:\d+)?(/[^\s?#]*)?", url):
            raise ValueError("not a web address; write one such as https://cameras.example:8470, with no login")
        return url

    def required(self, field: str) -> str:
        value: SecretStr | str | None = getattr(self, field)
        if value is None:
            raise InvalidInput(f"this service needs DUALPLANE_{field.upper()}; see docs/reference/settings.md")
        return value.get_secret_value() if isinstance(value, SecretStr) else value
