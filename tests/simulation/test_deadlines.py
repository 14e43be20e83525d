"""Live streams of mixed deadlines on a real worker, on virtual time."""

from tests.support.clusters.virtual import Camera, play


def test_an_overloaded_worker_sheds_the_frames_that_it_would_answer_late():
    deadlines_s = {f"t/{number}": (0.15, 0.4)[number % 2] for number in range(12)}
    cameras = [
        Camera(name, 6 + number / 5, {"deadline": deadline_s}, obeys=False)
        for number, (name, deadline_s) in enumerate(deadlines_s.items())
    ]
    played = play(cameras, end_s=12)
    run = [each for each in played.outcomes if each.status == "ok" and each.sent_s > 6]
    on_time = [each for each in run if each.seen_s - each.sent_s <= deadlines_s[each.stream]]
    assert len(on_time) / len(run) > 0.6  # Batches here take 0.3 to 1.7 times their due. Without shedding it is 0.4.
    assert {each.stream for each in on_time} == set(deadlines_s)
    assert played.unanswered == {}
