import random
import subprocess
import sys

import pytest

from dualplane.policy.profiles.fitting import fit
from dualplane.schemas.records.profiles import Sample, Workload

# Seconds for a batch and for each unit, to transfer and to compute.
DEVICES = {
    "core": lambda w: (0, 1e-3 + w.input_bytes / 1e9, 2e-4, w.operations / 8e10),
    "gpu": lambda w: (1e-4, w.input_bytes / 1e10, 5e-3, w.operations / 1e13),
    "bound by its weights": lambda w: (0, w.input_bytes / 1e9, w.operations / 2e10, w.operations / 1e11),
    "faster on large work": lambda w: (0, w.input_bytes / 1e9, 0, w.operations**0.85 / 3e9),
}


def square(side):
    return Workload(operations=7e4 * side**2, input_bytes=12 * side**2)


def timed(device, workload, count, factor=1.0):
    a, b, c, d = DEVICES[device](workload)
    return Sample(
        workload=workload, count=count, transfer_s=factor * (a + count * b), compute_s=factor * (c + count * d)
    )


def worst_error(model, device, sides, counts):
    truths = [timed(device, square(side), count) for side in sides for count in counts]
    return max(abs(model.cost(t.workload).of(t.count) / (t.transfer_s + t.compute_s) - 1) for t in truths)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(5))
def test_it_estimates_counts_and_sizes_that_were_not_measured(device, seed):
    noise = random.Random(seed)
    samples = [timed(device, square(s), n, noise.uniform(0.96, 1.04)) for s in (96, 160, 256) for n in (1, 4, 16)]
    assert worst_error(fit(samples), device, sides=(80, 128, 224, 320), counts=(2, 8, 24)) < 0.15


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("spoilt", range(12))
def test_one_sample_that_took_five_times_too_long_changes_little(device, spoilt):
    cases = [(side, count) for side in (96, 160, 256) for count in (1, 2, 4, 16)]
    samples = [timed(device, square(s), n, 5 if at == spoilt else 1) for at, (s, n) in enumerate(cases)]
    assert worst_error(fit(samples), device, sides=(96, 128, 224, 256), counts=(1, 3, 8, 16)) < 0.15


def test_one_sample_is_scaled_by_count_and_size():
    model = fit([Sample(workload=square(100), count=2, transfer_s=0.002, compute_s=0.018)])
    assert model.cost(square(100)).of(2) == pytest.approx(0.02)
    assert model.cost(square(200)).of(4) == pytest.approx(0.16, rel=0.05)


@pytest.mark.parametrize("device", DEVICES)
def test_one_workload_tells_the_cost_of_a_batch_from_that_of_a_unit(device):
    model = fit([timed(device, square(128), count) for count in (1, 4, 16)])
    assert worst_error(model, device, sides=[128], counts=(1, 2, 8, 32)) < 0.05


def test_a_workload_that_suits_the_device_badly_keeps_its_own_cost():
    awkward = Workload(operations=2e9, input_bytes=2e6)
    samples = [timed("core", square(side), count) for side in (96, 160, 256) for count in (1, 4, 16)]
    own = [timed("core", awkward, count, 3) for count in (1, 4, 16)]
    model = fit(samples + own)
    assert model.cost(awkward).of(4) == pytest.approx(own[1].transfer_s + own[1].compute_s, rel=0.05)
    assert worst_error(model, "core", sides=(96, 160, 256), counts=(1, 8)) < 0.1


def test_work_with_no_transfer_and_no_known_size_still_has_a_cost():
    nothing = Workload(operations=0, input_bytes=0)
    model = fit([Sample(workload=nothing, count=count, transfer_s=0, compute_s=0.01 * count) for count in (1, 4)])
    assert model.cost(nothing).of(2) == pytest.approx(0.02, rel=0.02)


def test_no_samples_are_refused():
    with pytest.raises(ValueError, match="at least one sample"):
        fit([])


def test_fitting_does_not_import_numpy():
    check = "import sys, dualplane.policy.profiles.fitting; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
