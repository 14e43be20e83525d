import pytest

from dualplane.runtime.net.addresses import admin_urls_of, apply_lanes, by_broker, shareable_urls, without_credentials
from dualplane.schemas.errors import InvalidInput

TWO = "amqp://ann:s%2Fecret@a:5672?broker=a, amqp://bob:secret@b:5672?broker=b&via=eth2&connections=4&mbps=100"


def test_lanes_replace_the_addresses_and_keep_each_brokers_credentials():
    lanes = apply_lanes(TWO, "amqp://b2?broker=b,amqp://a1?broker=a&via=eth1, amqp://[fd00::1]:5673?broker=a")
    assert by_broker(lanes) == {
        "a": "amqp://ann:s%2Fecret@a1/?broker=a&via=eth1,amqp://ann:s%2Fecret@[fd00::1]:5673/?broker=a",
        "b": "amqp://bob:secret@b2/?broker=b",
    }


def test_clients_are_told_nothing_secret_and_nothing_local():
    assert shareable_urls(TWO) == "amqp://a:5672?broker=a,amqp://b:5672?broker=b&connections=4"


def test_each_broker_has_its_own_management_address():
    assert admin_urls_of("b", "http://a:1?broker=a, http://b:1?broker=b").rstrip("/") == "http://b:1"
    with pytest.raises(InvalidInput, match=r"add http://HOST:PORT\?broker=b"):
        admin_urls_of("b", "http://a:1")


@pytest.mark.parametrize(
    ("lanes", "words"),
    [
        ("eth1", "must read amqp://HOST:PORT; check DUALPLANE_LANES"),
        ("amqp://a?conections=2", "did you mean 'connections'"),
        ("amqp://a?connections=0", "connections: too small; use 1 or more"),
        ("amqp://a?mbps=fast", "mbps: not a number"),
        ("amqp://a?broker=a", "broker=a, broker=b"),
        ("amqp://u:1?secret@a", "unknown option"),
        (",".join(["amqp://a"] * 33), "keep to 32"),
    ],
)
def test_a_mistake_names_its_fix_and_no_secret(lanes, words):
    with pytest.raises(InvalidInput) as raised:
        apply_lanes(TWO, lanes)
    assert words in str(raised.value)
    assert "ecret" not in str(raised.value)


def test_a_lane_cannot_take_the_password_out_of_tls():
    with pytest.raises(InvalidInput, match="write amqps://"):
        apply_lanes("amqps://ann:secret@a", "amqp://a?via=eth1")


@pytest.mark.parametrize(
    ("urls", "shown"),
    [
        ("amqp://user:secret@host:5672", "amqp://host:5672"),
        ("nats://u:a@one,nats://u:b@two", "nats://one,nats://two"),
        ("amqp://user:p@ss/w,o#rd@host", "amqp://host"),
        ("user:secret@host", "host"),
    ],
)
def test_an_address_is_shown_without_its_password(urls, shown):
    assert without_credentials(urls) == shown
