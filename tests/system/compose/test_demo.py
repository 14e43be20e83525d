"""Plain `docker compose up`, and the way from its cameras to a real site."""

import json

import pytest

from tests.support.compose.stack import cache_as_the_demo_model
from tests.support.waiting import until

pytestmark = [pytest.mark.docker, pytest.mark.xdist_group("new-stacks")]


def start_site_anew(stack):
    stack.up("--no-deps", "--force-recreate", "site", "ingest")


def streams(stack):
    with stack.connect() as cluster:
        return {stream.name for stream in cluster.status().streams}


def test_the_demo_starts_by_itself_gives_way_to_a_real_site_and_stays_away(new_stack, models, real_site):
    stack = new_stack("demo")
    stack.compose("up", "--detach")
    until(lambda: "cannot download facebook/detr-resnet-50" in stack.compose("logs", "site").stdout, patience_s=180)
    assert json.loads(stack.cli("status", "--json").stdout)["streams"] == []

    cache_as_the_demo_model(stack, models / "squares.onnx")
    with stack.connect() as cluster, cluster.subscribe("default/demo-1") as results:
        first = next(result for result in results if result.status == "ok")
    assert (first.model, first.width, first.height) == ("demo", 640, 272)
    assert streams(stack) == {"default/demo-1", "default/demo-2"}
    until(lambda: stack.containers("site")[0]["State"]["Health"]["Status"] == "healthy")

    stack.variables |= {variable: str(folder) for variable, folder in real_site.items()}
    start_site_anew(stack)
    assert streams(stack) == {"yard/gate"}

    for variable in real_site:
        del stack.variables[variable]
    start_site_anew(stack)
    assert streams(stack) == {"yard/gate"}

    stack.compose(
        "run", "--rm", "-T", "cli", "apply", "--prune", "--erase-history", "-f", "/dev/stdin", input="version: 1\n"
    )
    start_site_anew(stack)
    assert streams(stack) == set()
