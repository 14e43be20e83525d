"""Stores the invitation on standard input as the secrets of this box's worker and runner."""

import json
import os
import re
import sys
from pathlib import Path

from private_folder import DUALPLANE_UID, fill

NEEDED = {"dualplane_nats_url", "dualplane_amqp_url", "dualplane_files_url", "dualplane_files_token"}
WORKER_ONLY = ("dualplane_nats_url", "dualplane_amqp_url")
RUNNER_ONLY = ("runner_nats_url", "runner_jobs_key")


def is_invitation(files: object) -> bool:
    return (
        isinstance(files, dict)
        and files.keys() >= NEEDED
        and all(re.fullmatch(r"\w[\w.]*", name) and isinstance(text, str) for name, text in files.items())
    )


def main() -> None:
    try:
        files = json.load(sys.stdin)
    except ValueError:
        files = None
    if not is_invitation(files):
        sys.exit("error: that is no invitation; pipe in what `docker compose run --rm invite` prints on the first box")
    if box := os.environ.get("BOX"):
        files["dualplane_box"] = box
    own = {name.replace("runner", "dualplane", 1): files.pop(name) for name in RUNNER_ONLY if name in files}
    shared = {name: text for name, text in files.items() if name not in WORKER_ONLY}
    fill(Path("/secrets/worker"), DUALPLANE_UID, files)
    fill(Path("/secrets/runner"), 0, shared | own if own else {})


if __name__ == "__main__":
    main()
