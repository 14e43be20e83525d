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


def test_counts_and_rejected_messages_outlive_the_container(stack):
    def counts():
        [alarm] = json.loads(stack.cli("output", "list", "--json").stdout)["outputs"]
        return alarm["sent"], alarm["kept"]

    stored = (PROJECT / "tests/compatibility/v1/outputs.sql").read_text().replace("shop/hook", "yard/alarm")
    stack.compose("exec", "outputs", "python", "-c", WRITE_DATABASE, stored)
    stack.up("--no-deps", "--force-recreate", "outputs")
    until(lambda: counts() == (40, 2))
    assert stack.cli("output", "discard", "yard/alarm").stdout == "discarded 2\n"
