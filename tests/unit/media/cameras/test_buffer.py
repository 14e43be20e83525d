import pytest

from dualplane.media.cameras.buffer import CameraBuffer
from dualplane.schemas.wire.frames import Origin


@pytest.mark.parametrize(("live", "left"), [(True, [3, 10, 97, 98, 99]), (False, list(range(100)))])
def test_a_slow_broker_costs_a_live_camera_frames_but_no_delay_and_no_event(live, left):
    buffer = CameraBuffer(live=live)
    for number in range(100):
        origin = Origin(camera_state="frozen" if number == 3 else None, status="still" if number > 10 else None)
        buffer.put(b"" if origin.status else b"image", number, origin, number / 5)
    assert [frame.seq for frame in iter(buffer.take, None)] == left
    assert buffer.skipped == 100 - len(left)
