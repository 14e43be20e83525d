import numpy as np
import pytest
import simplejpeg

from dualplane.client import InvalidInput
from dualplane.client.images import encoded

RED = np.full((8, 8, 3), (255, 0, 0), np.uint8)


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview, lambda data: np.frombuffer(data, np.uint8)])
def test_an_encoded_file_travels_as_it_is(kind):
    assert encoded(kind(b"a file"), "bgr") == b"a file"


@pytest.mark.parametrize(("channels", "brightest"), [("rgb", 0), ("bgr", 2)])
def test_pixels_travel_as_jpeg_with_their_channels_in_the_given_order(channels, brightest):
    assert simplejpeg.decode_jpeg(encoded(RED, channels))[0, 0].argmax() == brightest


def test_a_path_is_no_image():
    with pytest.raises(InvalidInput, match="not str"):
        encoded("door.jpg", "bgr")
