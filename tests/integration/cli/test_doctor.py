import json

import pytest

from tests.support.commands import one_error, run

pytestmark = pytest.mark.brokers


def test_the_doctor_examines_every_service_and_says_that_one_box_has_one_interface(env):
    done = run("doctor", env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "both planes use lo" in done.stdout
    assert (done.stdout.count("works"), done.stdout.count("Mbit/s")) == (2, 2)

    services = json.loads(run("doctor", "--json", "--no-throughput", env=env).stdout)["services"]
    assert {each["role"] for each in services if each["lanes"]} == {
        "gateway",
        "history",
        "ingest",
        "outputs",
        "worker",
        "client",
    }
    # The event loop's clock, which times the round trip, has whole milliseconds.
    assert all(abs(each["skew_s"]) <= each["round_trip_s"] + 0.002 for each in services if each["role"] != "client")


def test_a_lane_that_cannot_be_used_is_a_problem_and_a_misspelt_one_an_error(env):
    [lane] = json.loads(run("status", "--json", env=env).stdout)["workers"][0]["lanes"]
    done = run("doctor", "--no-throughput", env=env | {"DUALPLANE_LANES": f"{lane['address']}?via=nic9"})
    assert (done.returncode, "cannot send via nic9" in done.stdout) == (1, True)
    misspelt = run("tail", "*", env=env | {"DUALPLANE_LANES": f"{lane['address']}?vai=lo"})
    assert "did you mean 'via'" in one_error(misspelt)
