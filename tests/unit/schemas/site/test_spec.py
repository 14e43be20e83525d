import pytest

from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.site.site_file import parse_site


def tenant(key, value):
    return parse_site(f"version: 1\ntenants:\n  shop:\n    {key}: {value}\n".encode(), "site.yaml").site.tenants["shop"]


@pytest.mark.parametrize(
    ("key", "value", "meaning"),
    [
        ("guaranteed", "60 %", 0.6),
        ("guaranteed", "0.25", 0.25),
        ("ceiling", "{4090: 1, cpu: 2.5}", {"4090": 1, "cpu": 2.5}),
        ("max_streams", "0", 0),
        ("max_bandwidth", "100Mbps", 12.5e6),
        ("max_bandwidth", "100 MB/sec", 100e6),
        ("max_queued", "1.5 GiB", 3 * 2**29),
        ("max_queued", "500M", 500e6),
    ],
)
def test_a_value_is_read_as_people_write_it(key, value, meaning):
    assert getattr(tenant(key, value), key) == meaning


@pytest.mark.parametrize(
    ("key", "value", "advice"),
    [
        ("guaranteed", "60", "too large; write a share such as 60%"),
        ("guaranteed", "60,5%", "is not a share; write one such as 60%"),
        ("ceiling", "{'?': 1}", "is not a type of device; write cpu, gpu"),
        ("weight", "0", "too small; use 0.01 or more"),
        ("max_streams", "2.5", "not a whole number"),
        ("max_streams", "99999999", "use 1000000 or less"),
        ("max_bandwidth", "100MB", "such as 100Mbit/s"),
        ("max_queued", "500", "write a number and a unit"),
        ("max_queued", "500kB", "use 1MiB or more"),
        pytest.param("max_queued", "9" * 400 + "GB", "is not a size", id="endless"),
    ],
)
def test_a_wrong_value_is_refused_with_its_line_and_the_fix(key, value, advice):
    with pytest.raises(InvalidInput, match=f"^site.yaml:4: .*{advice}"):
        tenant(key, value)
