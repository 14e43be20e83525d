"""How the capacity benchmark judges a trial, searches, and sums up."""

from dataclasses import replace

import pytest

from benchmarks.capacity import attempt
from benchmarks.placing import trial
from benchmarks.placing.figures import confirmed_figures, simulated_figures
from benchmarks.placing.in_simulator import try_in_simulator
from benchmarks.placing.search import Trial, best_held, bisect, bracket
from benchmarks.placing.sites import MOST_CAMERAS, CameraPlan, Shift, SitePlan, WorkerPlan

WORKER = WorkerPlan("worker-0", speed=0.2, mbps=2, stated_mbps=2, throttling=Shift(), degrading=Shift())
CAMERA = CameraPlan("default/camera", "heavy", 2, 50_000, Shift(), group=None, awake=(), seed=0)
AT_ONCE = Shift(0.1, at_s=1)


def holding(most):
    return lambda streams: Trial(streams, "shed" if streams > most else None)


@pytest.mark.parametrize(
    ("worker", "camera", "failure"),
    [
        (WORKER, CAMERA, None),
        (replace(WORKER, degrading=AT_ONCE), CAMERA, "shed"),
        (replace(WORKER, throttling=AT_ONCE), CAMERA, "shed"),
        (WORKER, replace(CAMERA, dusk=Shift(10, at_s=1)), "shed"),
        (replace(WORKER, speed=0.05), CAMERA, "refused"),
    ],
)
def test_each_shift_reaches_the_simulated_cluster_and_fails_the_trial(monkeypatch, worker, camera, failure):
    monkeypatch.setattr(trial, "JUDGED_S", 12.0)
    monkeypatch.setattr("benchmarks.placing.sites.JUDGED_S", 12.0)
    assert try_in_simulator(SitePlan(0, (worker,), (camera,)), "dualplane", 1).failure == failure


def test_a_trial_that_crashes_has_failed():
    def crash(site, arm, streams):
        raise RuntimeError("a worker died")

    assert attempt(crash, 1000, "static", 7) == Trial(7, "crashed")


def test_bisection_ends_with_one_number_that_held_and_the_next_that_did_not():
    for most in range(1, MOST_CAMERAS):
        trials = bisect(holding(most))
        assert best_held(trials).streams == most
        assert Trial(most + 1, "shed") in trials


@pytest.mark.parametrize(
    ("most", "tried"), [(40, [40, 43]), (44, [40, 43, 47]), (35, [40, 38, 34]), (0, [40, 38, 34, 28])]
)
def test_the_testbed_steps_from_the_simulated_answer_until_the_outcome_changes(most, tried):
    assert [each.streams for each in bracket(holding(most), 40)] == tried


def test_a_gain_is_the_median_of_the_sites_own_ratios():
    held = {0: (30, 20), 1: (18, 20), 2: (44, 40)}
    searches = {
        seed: {"dualplane": bisect(holding(ours)), "static": bisect(holding(theirs))}
        for seed, (ours, theirs) in held.items()
    }
    figures = simulated_figures(searches)
    assert (figures["vs_static"], figures["worst_site"]) == (1.1, {"vs_static": 0.9})
    on_testbed = {0: {"dualplane": [Trial(30), Trial(33), Trial(35, "shed")], "static": [Trial(20, "slow"), Trial(17)]}}
    assert confirmed_figures(searches, on_testbed)["testbed_error"] == 0.15
