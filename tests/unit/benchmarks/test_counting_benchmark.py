from collections import Counter

import numpy as np

from benchmarks.mot.protocol import error, true_counts
from benchmarks.mot.sequences import MotSequence
from benchmarks.mot.worker import answer


def sequence_of(*paths):
    """Each path is one person's feet, frame by frame, in a picture of 1000 by 1000 pixels."""
    rows = [
        (frame, n, x - 40, y - 200, 80, 200, 1, 1)
        for n, path in enumerate(paths)
        for frame, (x, y) in enumerate(path, 1)
    ]
    return MotSequence("made-up", "perfect", True, 10, (1000, 1000), max(map(len, paths)), *[np.array(rows, float)] * 2)


def test_the_truth_counts_feet_that_come_clear_of_a_line_and_into_a_strip():
    counts = true_counts(sequence_of([(320, 500), (360, 500), (340, 500), (450, 500), (390, 500), (450, 700)]))
    assert counts.crossings == {("x35", True): 1, ("y60", True): 1}
    assert +counts.entries == {"middle": 1}


def test_too_many_in_one_place_do_not_make_up_for_too_few_in_another():
    assert error([(Counter(a=3, b=1), Counter(a=2, b=2)), (Counter(), Counter(a=4))]) == 0.75


def test_perfect_detections_give_the_true_counts():
    sequence = sequence_of([(x, 500) for x in range(150, 750, 10)], [(850, y) for y in range(900, 300, -10)])
    truth = true_counts(sequence)
    assert (truth.crossings.total(), truth.entries.total()) == (7, 4)
    assert answer(sequence, sequence.sampled(5), 0.6)[1] == truth
