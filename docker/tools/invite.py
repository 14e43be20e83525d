"""Prints, as JSON, the files that a worker on another box needs. They hold passwords."""

import argparse
import contextlib
import ipaddress
import json
import os
import sys
from pathlib import Path

SECRETS = Path("/run/secrets")


def reachable(host: str, variable: str, flag: str) -> str:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host.strip("[]"))
        if address.is_loopback:
            sys.exit(f"error: no other box can reach {host}; set {variable} in .env and run `docker compose up -d`")
        if address.is_unspecified:
            sys.exit(f"error: {host} stands for every address of this box; name one with {flag}")
        return f"[{address}]" if address.version == 6 else host
    return host


def moved(url_file: Path, host: str, port: str) -> str:
    scheme_and_login = url_file.read_text().rpartition("@")[0]
    return f"{scheme_and_login}@{host}:{port}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="invite", description=__doc__)
    parser.add_argument("--management", default=os.environ["MANAGEMENT_ADDRESS"], help="this box, on that network")
    parser.add_argument("--data", default=os.environ["DATA_ADDRESS"], help="this box, on that network")
    parser.add_argument("--runner", action="store_true", help="the box may also run jobs, and read their variables")
    asked = parser.parse_args()
    management = reachable(asked.management, "DUALPLANE_MANAGEMENT_ADDRESS", "--management")
    data = reachable(asked.data, "DUALPLANE_DATA_ADDRESS", "--data")
    authority = SECRETS / "ca.pem"
    files = {
        "dualplane_nats_url": moved(SECRETS / "dualplane_nats_url", management, os.environ["NATS_PORT"]),
        "dualplane_amqp_url": moved(SECRETS / "dualplane_amqp_url", data, os.environ["AMQP_PORT"]),
        "dualplane_files_url": f"{'https' if authority.exists() else 'http'}://{data}:{os.environ['GATEWAY_PORT']}",
        "dualplane_files_token": (SECRETS / "dualplane_files_token").read_text(),
    }
    if asked.runner:
        files["runner_nats_url"] = moved(SECRETS / "runner_nats_url", management, os.environ["NATS_PORT"])
        files["runner_jobs_key"] = (SECRETS / "dualplane_jobs_key").read_text()
    if authority.exists():
        files |= {authority.name: authority.read_text(), "dualplane_tls_ca": str(authority)}
    print(json.dumps(files))


if __name__ == "__main__":
    main()
