import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualplane.policy.tenancy.guarantees import ceiling_parts, guaranteed_parts, is_of_type, overbooking
from dualplane.schemas.site.spec import TenantSpec

A100, T4 = "NVIDIA A100-SXM4-40GB", "Tesla-T4"


def tenants(**guarantees):
    return {name: TenantSpec(guaranteed=guaranteed) for name, guaranteed in guarantees.items()}


def counts(guarantees, devices, capacity=None):
    parts = guaranteed_parts(guarantees, devices, capacity)
    return {name: pytest.approx([own[kind] * count for kind, count in devices.items()]) for name, own in parts.items()}


@pytest.mark.parametrize(
    ("device_type", "kinds"),
    [("a100", [A100]), ("A100 40GB", [A100]), ("A10", []), ("Tesla T4", [T4]), ("GPU", [A100, T4]), ("cpu", ["cpu"])],
)
def test_a_type_is_whole_words_of_a_name(device_type, kinds):
    assert [kind for kind in (A100, T4, "cpu") if is_of_type(kind, device_type)] == kinds


def test_a_percentage_is_met_from_what_named_devices_leave():
    guarantees = tenants(any_gpu={"gpu": 2}, named={"A100": 2}, share="25%")
    assert counts(guarantees, {A100: 2, T4: 6}) == {"any_gpu": [0, 2], "named": [2, 0], "share": [0, 2]}
    assert overbooking(guarantees, {A100: 2, T4: 6}) is None


def test_guarantees_shrink_in_proportion_with_the_pool():
    guarantees = tenants(a={"T4": 4}, b={"T4": 2}, c="25%")
    assert counts(guarantees, {T4: 8}) == {"a": [4], "b": [2], "c": [2]}
    assert counts(guarantees, {T4: 4}) == {"a": [16 / 7], "b": [8 / 7], "c": [4 / 7]}


@pytest.mark.parametrize(
    ("guarantees", "reason"),
    [
        (tenants(a={"H100": 1}), "H100 is guaranteed, but the pool has none; it has NVIDIA A100-SXM4-40GB, Tesla-T4"),
        (tenants(a={"A100": 2}, b={"a100": 1}), "the guarantees add up to 3 A100, but the pool has 2"),
        (tenants(a={"A100": 2}, b={"gpu": 3}), "the guarantees add up to 5 gpu, but the pool has 4"),
        (tenants(a={"A100": 2}, b="30%"), "the guarantees add up to 110% of the pool"),
    ],
)
def test_too_much_has_a_reason(guarantees, reason):
    assert overbooking(guarantees, {A100: 2, T4: 2}, capacity={A100: 8, T4: 2}) == reason


def test_a_ceiling_by_type_allows_nothing_else():
    assert ceiling_parts({"A100": 1}, {A100: 4, T4: 2}) == {A100: 0.25, T4: 0}


shares = st.floats(0, 1) | st.dictionaries(st.sampled_from(["A100", "T4", "gpu", "cpu", "H100"]), st.integers(0, 9))


@given(st.lists(shares, max_size=5), st.dictionaries(st.sampled_from([A100, T4, "cpu"]), st.integers(0, 16)))
def test_no_device_is_promised_twice_and_what_fits_is_met_in_full(guarantees, devices):
    specs = {str(number): TenantSpec(guaranteed=share) for number, share in enumerate(guarantees)}
    parts = guaranteed_parts(specs, devices)
    for kind in devices:
        assert sum(own.get(kind, 0) for own in parts.values()) <= 1 + 1e-9
    if overbooking(specs, devices) is None:
        for name, spec in specs.items():
            share = spec.guaranteed
            promised = sum(share.values()) if isinstance(share, dict) else share * sum(devices.values())
            assert sum(part * devices[kind] for kind, part in parts[name].items()) == pytest.approx(promised, abs=1e-6)
