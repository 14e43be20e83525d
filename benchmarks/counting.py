"""How far dualplane's counts are from the truth on MOTChallenge sequences, beside supervision's and `trackers`.

    pip install --no-deps -r benchmarks/mot/requirements.txt   # for `hota` and the peers
    DUALPLANE_BENCH_DATA=FOLDER python -m benchmarks.counting [--json]

docs/results/tracking.md describes the method.
"""

import argparse
import importlib.util
import json
import statistics
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.data import data_folder
from benchmarks.mot.clips import count_cars
from benchmarks.mot.protocol import error, true_counts
from benchmarks.mot.sequences import MotSequence, read_sequences
from benchmarks.mot.worker import answer
from dualplane.schemas.errors import DualplaneError

RATES = {"full": None, "5_fps": 5, "2_fps": 2}
_PHASES = (0.0, 0.2, 0.4, 0.6, 0.8)
_PACKAGES = ("supervision", "trackers", "trackeval")

Figures = dict[str, Any]


def errors(sequences: Sequence[MotSequence], kind: str, counted: Mapping[str, Counter]) -> dict[str, float]:
    """Of `crossings` or `entries`: for all of the sequences, and for each detector's."""
    pairs = {each.name: (counted[each.name], getattr(true_counts(each), kind)) for each in sequences}
    by_detector = {
        detector: error(pairs[each.name] for each in sequences if each.detector == detector)
        for detector in sorted({each.detector for each in sequences})
    }
    return {"all": error(pairs.values()), **by_detector}


def our_errors(static: Sequence[MotSequence], fps: float | None, threshold: float, phase: float = 0.0) -> Figures:
    counts = {each.name: answer(each, each.sampled(fps, phase), threshold)[1] for each in static}
    return {
        "line_error": errors(static, "crossings", {name: each.crossings for name, each in counts.items()}),
        "zone_error": errors(static, "entries", {name: each.entries for name, each in counts.items()}),
    }


def measure_counts(static: Sequence[MotSequence], fps: float | None, threshold: float) -> Figures:
    """Which frames a camera is sampled at is chance, so the spread over five starts is given too."""
    runs = [our_errors(static, fps, threshold, phase) for phase in (_PHASES if fps else _PHASES[:1])]
    figures = {}
    for name, first in runs[0].items():
        spread = [each[name]["all"] for each in runs]
        figures[name] = first.pop("all")
        figures[f"{name}_by_detector"] = first
        figures[f"{name}_by_start"] = {"mean": round(statistics.mean(spread), 3), "each": spread}
    return figures


def measure_hota(sequences: Sequence[MotSequence], fps: float | None, threshold: float) -> Figures:
    from benchmarks.mot.hota import combined_hota, score_tracks

    scores = [
        score_tracks(each, each.sampled(fps), answer(each, each.sampled(fps), threshold)[0]) for each in sequences
    ]
    return {"hota": combined_hota(scores)}


def measure_peers(sequences: Sequence[MotSequence], fps: float | None, threshold: float) -> Figures:
    """The best setting is chosen afterwards, for each rate and each figure."""
    from benchmarks.mot import peers
    from benchmarks.mot.hota import combined_hota, score_tracks

    static, hota, lines = [each for each in sequences if each.is_static], {}, {}
    for name, tracker, settings in peers.tracker_settings(threshold):
        tracks = {each.name: peers.track(each, each.sampled(fps), tracker, settings) for each in sequences}
        hota[name] = combined_hota(score_tracks(each, each.sampled(fps), tracks[each.name]) for each in sequences)
        for variant, line_settings in peers.LINE_SETTINGS.items():
            counted = {each.name: peers.count_crossings(each, tracks[each.name], line_settings) for each in static}
            lines[f"{name}; {variant}"] = errors(static, "crossings", counted)
    best_tracker, best_line = max(hota, key=hota.get), min(lines, key=lambda name: lines[name]["all"])
    return {
        "hota_trackers": {"best": hota[best_tracker], "setting": best_tracker, "each": hota},
        "line_error_linezone": {
            "defaults": lines["ByteTrack (defaults); defaults"],
            "best": lines[best_line],
            "setting": best_line,
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--threshold", type=float, default=0.6, help="the model's, for every sequence and rate")
    parser.add_argument("--no-peers", action="store_true", help="leave out the peers, which take most of the time")
    arguments, data = parser.parse_args(), data_folder()
    sequences = list(read_sequences(data / "mot"))
    if not (static := [each for each in sequences if each.is_static]):
        sys.exit(f"{data / 'mot'} has no sequence from a fixed camera; see docs/developers/benchmarks.md")
    if missing := [name for name in _PACKAGES if not importlib.util.find_spec(name)]:
        print(f"{', '.join(missing)} not installed, so only dualplane's counts follow; see --help", file=sys.stderr)
    figures: Figures = {"threshold": arguments.threshold}
    for rate, fps in RATES.items():
        at_rate = measure_counts(static, fps, arguments.threshold)
        if not missing:
            at_rate |= measure_hota(sequences, fps, arguments.threshold)
            at_rate |= {} if arguments.no_peers else measure_peers(sequences, fps, arguments.threshold)
        for name, value in at_rate.items():
            figures.setdefault(name, {})[rate] = value
    try:
        figures["cars"] = {f"{fps}_fps": count_cars(data, fps) for fps in (5, 2)}
    except (DualplaneError, OSError) as failure:
        sys.exit(str(failure))
    print(json.dumps(figures, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
