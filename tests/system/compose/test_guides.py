"""The guides to compose and to monitoring, followed block by block. The other tests here check each step in depth."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.compose.engine import DATA_ADDRESS, MANAGEMENT_ADDRESS
from tests.support.compose.images import IMAGES
from tests.support.compose.stack import cache_as_the_demo_model, copy_project
from tests.support.manual import Reader, not_run, output_of

pytestmark = [
    pytest.mark.docker,
    pytest.mark.xdist_group("new-stacks"),
    pytest.mark.skipif(not os.environ.get("DUALPLANE_SLOW_TESTS"), reason="set DUALPLANE_SLOW_TESTS=1 to run it"),
]
NO_GRAFANA = not_run("Grafana's image cannot be pulled")


def test_deployment_and_monitoring(engine, new_stack, real_site, models, tmp_path):
    stack = new_stack("guide")
    second = new_stack("second", COMPOSE_FILE="compose.join.yaml")
    stack.clone = copy_project(tmp_path)  # The guide writes a .env.
    stack.compose("up", "--detach")
    cache_as_the_demo_model(stack, models / "squares.onnx")
    stack.up()

    path = os.pathsep.join([str(Path(sys.executable).parent), engine.env["PATH"]])
    variables = engine.env | IMAGES | stack.variables | {"COMPOSE_PROJECT_NAME": stack.name, "PATH": path}
    reader = Reader(stack.clone, variables)
    ours = {
        "8470": stack.variables["DUALPLANE_PORT"],
        "/srv/site": str(real_site["DUALPLANE_SITE"]),
        "/srv/video": str(real_site["DUALPLANE_FOOTAGE"]),
        "/srv/certificates": str(tmp_path / "certificates"),
        "10.0.0.1": MANAGEMENT_ADDRESS,
        "10.1.0.1": DATA_ADDRESS,
        "ssh box-2 dualplane/": f"COMPOSE_PROJECT_NAME={second.name} ",
    }
    monitored = {}

    def monitor_and_stop():
        grafana = [
            "docker compose --profile monitoring up --wait",
            "docker compose exec grafana cat /run/secrets/password",
        ]
        monitored.update(reader.follow("docs/guides/monitoring.md", special=dict.fromkeys(grafana, NO_GRAFANA)))
        return reader.type("docker compose down")

    special = {
        "docker compose --profile gpu up --wait": not_run("it needs a GPU"),
        "docker compose down": monitor_and_stop,
    }
    printed = reader.follow("docs/guides/deployment.md", ours, special)

    assert output_of(printed, "docker compose run --rm cli tail").count("default/demo-") == 5
    assert output_of(printed, "python examples").count("default/demo-") == 5
    assert second.containers("worker")
    assert "guide-outputs-1" in monitored["docker compose ps"]
    assert stack.compose("ps", "--all", "--quiet").stdout == ""
