from benchmarks.accuracy import count_matches
from dualplane.schemas.wire.results import Detection


def test_a_match_needs_the_class_and_half_the_area_and_counts_once():
    labelled = [("cat", (0, 0, 10, 10)), ("dog", (20, 0, 30, 10)), ("cow", (40, 0, 50, 10))]
    found = [
        ("cat", (0, 0, 10, 10)),
        ("cat", (1, 0, 10, 10)),
        ("cat", (20, 0, 30, 10)),
        ("cow", (40, 0, 44, 10)),
    ]
    assert count_matches([Detection(label=label, score=0.5, box=box) for label, box in found], labelled) == 1
