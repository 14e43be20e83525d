"""What the capacity benchmark reports of its searches. Pure."""

from collections.abc import Mapping
from typing import Any

from benchmarks.intervals import mean_interval, median_interval
from benchmarks.placing.search import Trial, best_held
from benchmarks.placing.sites import JUDGED_S

Searches = Mapping[int, Mapping[str, list[Trial]]]
"""By the site's seed, and then by arm."""


def streams_held(searches: Searches) -> dict[str, list[int]]:
    """By arm, for each site."""
    arms = next(iter(searches.values()))
    return {arm: [best_held(by_arm[arm]).streams for by_arm in searches.values()] for arm in arms}


def ratios(searches: Searches) -> dict[str, list[float]]:
    """Of dualplane to each other arm, for each site. A baseline that holds no stream counts as holding one."""
    held = streams_held(searches)
    ours = held.pop("dualplane", None)
    return {arm: [a / max(b, 1) for a, b in zip(ours, theirs, strict=True)] for arm, theirs in held.items() if ours}


def simulated_figures(searches: Searches) -> dict[str, Any]:
    intervals = {f"vs_{arm}": median_interval(each) for arm, each in ratios(searches).items()}
    held, trials = streams_held(searches), [each for by_arm in searches.values() for each in by_arm.values()]
    return {key: interval["value"] for key, interval in intervals.items()} | {
        "intervals": intervals,
        "worst_site": {f"vs_{arm}": round(min(each), 3) for arm, each in ratios(searches).items()},
        "streams": {arm: median_interval(each) for arm, each in held.items()},
        "moves_per_stream_hour": {
            arm: mean_interval(_moves_per_stream_hour(best_held(by_arm[arm])) for by_arm in searches.values())
            for arm in held
        },
        "trials_crashed": sum(trial.failure == "crashed" for search in trials for trial in search),
        "sites": {
            seed: {arm: _described(search) for arm, search in by_arm.items()} for seed, by_arm in searches.items()
        },
    }


def confirmed_figures(simulated: Searches, on_testbed: Searches) -> dict[str, Any]:
    """An error is the difference between the two numbers of streams, as a share of the simulated one."""
    sites = {
        seed: {arm: _compared(best_held(simulated[seed][arm]).streams, search) for arm, search in by_arm.items()}
        for seed, by_arm in on_testbed.items()
    }
    errors = [abs(each["error"]) for by_arm in sites.values() for each in by_arm.values()]
    return {"testbed_error": max(errors), "testbed": sites} if errors else {}


def _compared(simulated: int, search: list[Trial]) -> dict[str, Any]:
    error = round(best_held(search).streams / max(simulated, 1) - 1, 3)
    return {"error": error, "simulated": simulated} | _described(search)


def _described(search: list[Trial]) -> dict[str, Any]:
    return {"streams": best_held(search).streams, "trials": [trial._asdict() for trial in search]}


def _moves_per_stream_hour(trial: Trial) -> float:
    return trial.moves / max(trial.streams, 1) * 3600 / JUDGED_S
