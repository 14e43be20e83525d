import json

import pytest

from tests.support.commands import run_afresh
from tests.support.testbed.two_workers import MBPS, NARROW, WIDE

pytestmark = pytest.mark.netns


def doctor(testbed, *flags):
    done = run_afresh("doctor", "--json", *flags, env={"DUALPLANE_URL": testbed.url, "DUALPLANE_TOKEN": testbed.token})
    checkup = json.loads(done.stdout)
    assert (done.returncode, checkup["problems"]) == (0, [])
    sharing = {each["subject"] for each in checkup["warnings"] if "both planes use eth" in each["message"]}
    return {each["name"]: each for each in checkup["services"]}, sharing


@pytest.mark.usefixtures("cluster")
def test_the_doctor_finds_each_planes_interface_and_what_a_lane_carries(testbed):
    services, sharing = doctor(testbed)
    wide = services[WIDE]
    assert (wide["management"]["name"], [lane["nic"]["name"] for lane in wide["lanes"]]) == ("eth0", ["eth1", "eth2"])
    assert all(0 < lane["tested_receive_bytes_per_s"] * 8 / 1e6 < 1.2 * MBPS for lane in wide["lanes"])
    assert sharing == set()


def test_the_doctor_warns_when_a_route_puts_both_planes_on_one_link(testbed):
    testbed.network.use_planes(1)
    assert doctor(testbed, "--no-throughput")[1] == {f"host {WIDE}", f"host {NARROW}"}
