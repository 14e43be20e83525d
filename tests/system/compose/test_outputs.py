"""The outputs service in its own container."""

import json

import pytest

from tests.support.paths import PROJECT
from tests.support.waiting import until

pytestmark = pytest.mark.docker

WRITE_DATABASE = """
import os, sqlite3, sys
os.makedirs("/var/lib/dualplane/outputs", exist_ok=True)
sqlite3.connect("/var/lib/dualplane/outputs/draft").executescript(sys.argv[1])
os.rename("/var/lib/dualplane/outputs/draft", "/var/lib/dualplane/outputs/outputs.sqlite")
"""


def test_what_the_gateways_volume_held_moves_to_the_services_own_and_outlives_its_container(stack):
    def counts():
        [alarm] = json.loads(stack.cli("output", "list", "--json").stdout)["outputs"]
        return alarm["sent"], alarm["kept"]

    stored = (PROJECT / "tests/compatibility/v1/outputs.sql").read_text().replace("shop/hook", "yard/alarm")
    stack.compose("exec", "gateway", "python", "-c", WRITE_DATABASE, stored)
    until(lambda: not stack.compose("exec", "gateway", "ls", "/var/lib/dualplane/outputs").stdout)
    stack.up("--no-deps", "--force-recreate", "outputs")
    until(lambda: counts() == (40, 2))
    assert stack.cli("output", "discard", "yard/alarm").stdout == "discarded 2\n"
