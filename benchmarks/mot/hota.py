"""HOTA, by TrackEval's own reader and metric. So boxes on mannequins and the like are left out, as in the challenge."""

import contextlib
import io
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from trackeval.datasets import MotChallenge2DBox
from trackeval.metrics import HOTA

from benchmarks.mot.sequences import MotSequence, Rows


def score_tracks(sequence: MotSequence, frames: range, tracks: Sequence[Rows]) -> dict[str, Any]:
    """`tracks` has, for each of the frames, rows of corners and an id."""
    labelled = sequence.labelled[np.isin(sequence.labelled[:, 0], frames), :8]
    labelled[:, 0] = (labelled[:, 0] - frames.start) // frames.step + 1
    rows = [
        (number, track_id, x1, y1, x2 - x1, y2 - y1, 1, -1)
        for number, each in enumerate(tracks, 1)
        for x1, y1, x2, y2, track_id in each.tolist()
    ]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        np.savetxt(Path(folder, "truth.txt"), labelled, "%.10g", delimiter=",")
        np.savetxt(Path(folder, "sequence.txt"), np.array(rows).reshape(-1, 8), "%.10g", delimiter=",")
        dataset = MotChallenge2DBox(
            {
                "BENCHMARK": "MOT20" if sequence.name.startswith("MOT20") else "MOT17",
                "SEQ_INFO": {"sequence": len(frames)},
                "SKIP_SPLIT_FOL": True,
                "GT_FOLDER": folder,
                "GT_LOC_FORMAT": "{gt_folder}/truth.txt",
                "TRACKERS_FOLDER": folder,
                "TRACKERS_TO_EVAL": ["."],
                "TRACKER_SUB_FOLDER": ".",
            }
        )
        data = dataset.get_preprocessed_seq_data(dataset.get_raw_seq_data(".", "sequence"), "pedestrian")
    return HOTA().eval_sequence(data)


def combined_hota(scores: Iterable[dict[str, Any]]) -> float:
    return round(100 * float(HOTA().combine_sequences(dict(enumerate(scores)))["HOTA"].mean()), 1)
