import pytest

from dualplane.cli.local.brokers import Brokers
from dualplane.runtime.data.rabbit.topology import RabbitTopology
from tests.support.waiting import eventually


async def test_a_sound_broker_has_no_alarm(data):
    assert await data.topology.alarms() == []


@pytest.mark.brokers
@pytest.mark.slow
async def test_a_broker_that_is_short_of_disk_says_so(tmp_path):
    brokers = Brokers(tmp_path, disposable=True)
    brokers.reserve()
    with (tmp_path / "rabbitmq" / "rabbitmq.conf").open("a") as configuration:
        configuration.write("disk_free_limit.absolute = 1000000GB\n")
    with brokers:
        topology = RabbitTopology(brokers.amqp_url, brokers.amqp_admin_url)
        [alarm] = await eventually(topology.alarms)
        await topology.close()
    assert (alarm.kind, alarm.stops_frames) == ("disk", True)
