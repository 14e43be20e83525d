"""Applies the site file as the cluster starts. The demo's is applied once, and only to a cluster with nothing else."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

APPLY = ("apply", "--file", "/site/site.yaml")
DEMO = {("model", "demo"), ("stream", "default/demo-1"), ("stream", "default/demo-2")}
DEMO_IS_OVER = Path("/var/lib/dualplane/demo-is-over")
HEALTHY = Path("/tmp/applied")


def dualplane(*words: str, stdout: int | None = None) -> bytes:
    """Ends this process if the command fails. The command has said why, and Docker will try again."""
    done = subprocess.run(["dualplane", *words], check=False, stdout=stdout)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def ask(*words: str) -> Any:
    return json.loads(dualplane(*words, "--json", stdout=subprocess.PIPE))


def has_only_the_demo() -> bool:
    """Whether the cluster is empty, but for a part of the demo that an interrupted first start has left."""
    status = ask("status")
    found = {(kind, each["name"]) for kind in ("model", "stream") for each in status[f"{kind}s"]}
    if found - DEMO or status["subscriptions"] or status["tenants"][1:]:
        return False
    if not found:
        return True
    # The names may be a user's own. Then the dry run would change something, or fails to fetch the demo's model.
    trial = subprocess.run(["dualplane", *APPLY, "--dry-run", "--json"], check=False, capture_output=True)
    return not trial.returncode and all(change["action"] == "add" for change in json.loads(trial.stdout)["changes"])


def apply_demo() -> None:
    if DEMO_IS_OVER.exists() or not has_only_the_demo():
        print("DUALPLANE_SITE is not set, so the cluster stays as it is")
        return
    print("starting the demo cameras; the gateway first downloads their model (167 MB)")
    dualplane(*APPLY)


def apply_real_site() -> None:
    """Pruning is the admin's decision, unless all that it would remove is the demo."""
    dualplane(*APPLY)
    left_over = {tuple(each.split(" ", 1)) for each in ask(*APPLY, "--dry-run")["not_pruned"]}
    if left_over and left_over <= DEMO:
        subprocess.run(["dualplane", *APPLY, "--prune"], check=False)  # Refused while a client's stream uses its model.


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if os.environ.get("DUALPLANE_SITE"):
        apply_real_site()
    else:
        apply_demo()
    DEMO_IS_OVER.touch()
    HEALTHY.touch()
    signal.pause()  # `docker compose up --wait` takes a container that has ended for a failure.


if __name__ == "__main__":
    main()
