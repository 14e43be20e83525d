"""Generates the secrets that are missing, and puts into each container's volume only those that it needs."""

import base64
import hashlib
import json
import os
import secrets
import sys
from pathlib import Path

from private_folder import DUALPLANE_UID, fill

VOLUMES = Path("/secrets")
CERTIFICATES = Path("/certificates")
NATS_DATA = Path("/nats")
ADMIN_TOKEN = VOLUMES / "admin" / "dualplane_token"
"""The gateway rewrites it when the token is replaced, so no other copy is newer."""
ADMIN_TOKEN_IN_GATEWAY = "/run/admin/dualplane_token"
ROLES = (
    "extender",
    "gateway",
    "history",
    "ingest",
    "migrator",
    "outputs",
    "predictor",
    "runner",
    "scheduler",
    "worker",
)
NATS_USERS = ("admin", *ROLES)
NAMES = (
    *(f"nats_{role}_password" for role in NATS_USERS),
    "amqp_password",
    "health_password",
    "admin_token",
    "files_token",
    "grafana_password",
)
KEYS = ("cameras_key", "outputs_key", "jobs_key", "history_key")
HISTORY_CERTIFICATE = ("history_cert.pem", "history_key.pem")
# Those of the published images, and the owner of Docker's socket.
UIDS = {"rabbitmq": 999, "grafana": 472, "runner": 0}
USER = "dualplane"

Files = dict[str, str]


def keep_secrets(folder: Path, *, tls: bool) -> Files:
    files = {name: folder / name for name in (*NAMES, *KEYS)}
    kept = {name: file.read_text() if file.exists() else secrets.token_hex(24) for name, file in files.items()}
    if ADMIN_TOKEN.exists():
        kept["admin_token"] = ADMIN_TOKEN.read_text().strip() or kept["admin_token"]
    if tls:
        from history_certificate import new_certificate  # Here, since kubernetes_secrets.py runs without libraries.

        pair = [folder / name for name in HISTORY_CERTIFICATE]
        texts = [file.read_text() for file in pair] if all(map(Path.exists, pair)) else new_certificate()
        kept.update(zip(HISTORY_CERTIFICATE, texts, strict=True))
    fill(folder, 0, kept)
    return kept


def read_certificates() -> Files:
    """Empty without compose.tls.yaml."""
    if not CERTIFICATES.is_dir():
        return {}
    try:
        return {name: (CERTIFICATES / name).read_text() for name in ("ca.pem", "cert.pem", "key.pem")}
    except FileNotFoundError as error:
        sys.exit(f"error: DUALPLANE_CERTIFICATES has no {Path(error.filename).name}; see docs/guides/deployment.md")


def rabbitmq_user(name: str, password: str, tag: str) -> dict[str, str]:
    salt = secrets.token_bytes(4)
    return {
        "name": name,
        "password_hash": base64.b64encode(salt + hashlib.sha256(salt + password.encode()).digest()).decode(),
        "hashing_algorithm": "rabbit_password_hashing_sha256",
        "tags": tag,
    }


def rabbitmq_files(kept: Files) -> Files:
    definitions = {
        "users": [
            rabbitmq_user(USER, kept["amqp_password"], "administrator"),
            rabbitmq_user("health", kept["health_password"], "monitoring"),
        ],
        "vhosts": [{"name": "/"}],
        "permissions": [{"user": USER, "vhost": "/", "configure": ".*", "write": ".*", "read": ".*"}],
    }
    return {
        "definitions.json": json.dumps(definitions),
        "health_login": base64.b64encode(f"health:{kept['health_password']}".encode()).decode(),
    }


def hands(kept: Files, certificates: Files) -> dict[str, Files]:
    """By volume."""
    trust = {"ca.pem": certificates["ca.pem"]} if certificates else {}
    nats, amqp = ("tls", "amqps") if certificates else ("nats", "amqp")
    control = {
        role: trust | {"dualplane_nats_url": f"{nats}://{USER}-{role}:{kept[f'nats_{role}_password']}@nats:4222"}
        for role in NATS_USERS
    }
    passwords = "".join(
        f'DUALPLANE_{role.upper()}_PASSWORD: "{kept[f"nats_{role}_password"]}"\n' for role in NATS_USERS
    )
    files = {"dualplane_files_token": kept["files_token"]}
    data = files | {"dualplane_amqp_url": f"{amqp}://{USER}:{kept['amqp_password']}@rabbitmq:5672"}
    # History and outputs derive their logins on RabbitMQ from their keys.
    no_login = {"dualplane_amqp_url": f"{amqp}://rabbitmq:5672"}
    history_tls, trust_history = {}, {}
    if certificates:
        history_tls = {"cert.pem": kept["history_cert.pem"], "key.pem": kept["history_key.pem"]}
        trust_history = {"ca.pem": f"{certificates['ca.pem']}\n{kept['history_cert.pem']}"}
    admin_token = {"dualplane_admin_token": kept["admin_token"]}
    return {
        "nats": certificates | {"passwords.conf": passwords},
        "rabbitmq": certificates | rabbitmq_files(kept),
        **{role: control[role] for role in ("extender", "migrator", "predictor", "scheduler")},
        "ingest": control["ingest"] | data,
        "history": control["history"] | no_login | history_tls,
        "outputs": control["outputs"] | no_login | trust_history,
        "worker": control["worker"] | data,
        "runner": control["runner"] | files,
        "invite": control["worker"] | data | {"runner_nats_url": control["runner"]["dualplane_nats_url"]},
        "gateway": certificates | control["gateway"] | data | admin_token | trust_history,
        "admin": trust | {"dualplane_token": kept["admin_token"]},
        "grafana": {"password": kept["grafana_password"]},
    }


def keys_by_volume(kept: Files) -> dict[str, Files]:
    """A key goes only to those who must read what it seals."""
    readers = {
        "gateway": KEYS,
        "history": ("history_key",),
        "ingest": ("cameras_key",),
        "outputs": ("outputs_key", "history_key"),
        "runner": ("jobs_key",),
        "invite": ("jobs_key",),
    }
    return {volume: {f"dualplane_{key}": kept[key] for key in keys} for volume, keys in readers.items()}


def main() -> None:
    certificates = read_certificates()
    kept = keep_secrets(VOLUMES / "all", tls=bool(certificates))
    keys = keys_by_volume(kept)
    for volume, files in hands(kept, certificates).items():
        if volume != "extender":  # Only Kubernetes runs one.
            fill(VOLUMES / volume, UIDS.get(volume, DUALPLANE_UID), files | keys.get(volume, {}))
    link = VOLUMES / "gateway" / "dualplane_admin_token"
    link.unlink()
    link.symlink_to(ADMIN_TOKEN_IN_GATEWAY)
    # The NATS image has no user of its own, so a new volume would be root's.
    os.chown(NATS_DATA, DUALPLANE_UID, DUALPLANE_UID)
    print("the secrets are in place")


if __name__ == "__main__":
    main()
