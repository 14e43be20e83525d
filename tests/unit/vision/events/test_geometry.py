import math

from hypothesis import given
from hypothesis import strategies as st

from dualplane.vision.events.geometry import is_inside, way_from_edge


@given(st.floats(0, 1), st.floats(0, 1))
def test_a_concave_polygon_holds_the_points_that_it_should(x, y):
    corners = [(0.1, 0.1), (0.9, 0.1), (0.9, 0.5), (0.5, 0.5), (0.5, 0.9), (0.1, 0.9)]
    if math.hypot(*way_from_edge((x, y), corners)) > 1e-9:
        assert is_inside((x, y), corners) == (0.1 < x < 0.9 and 0.1 < y < 0.9 and (x < 0.5 or y < 0.5))
