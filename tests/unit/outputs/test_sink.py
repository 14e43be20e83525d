"""The messages that are made of results, and the pauses between tries."""

import json

from dualplane.outputs import sink
from dualplane.schemas.codec import encode
from dualplane.schemas.site.outputs import Selection
from dualplane.schemas.wire.results import Detection, Result, ResultBatch


def test_a_whole_result_has_its_outlines_and_key_points():
    shapes = {"outline": [[0, 0], [8, 0], [4, 6]], "keypoints": [[4, 2, 0.75]]}
    found = Detection(label="person", score=0.9, box=(0, 0, 8, 6), **shapes)
    batch = ResultBatch(outcomes=[Result(stream="shop/door", run="r", seq=0, status="ok", detections=[found])])
    [message] = sink.messages_in(encode(batch), Selection(pattern="shop/*", send="results"))
    [sent] = json.loads(message.body)["detections"]
    assert {name: sent[name] for name in shapes} == shapes


def test_pauses_double_up_to_a_limit_with_jitter():
    assert [sink.retry_pause_s(failures, 1.0) for failures in (1, 2, 3, 10**6)] == [0.5, 1, 2, 30]
    assert sink.retry_pause_s(3, 0.0) == 1
