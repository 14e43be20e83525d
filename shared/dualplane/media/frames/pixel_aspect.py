"""The shape of a video's pixels: their width over their height. Pure."""

from fractions import Fraction

from dualplane.schemas.limits import MAX_FRAME_PIXELS, MAX_FRAME_SIDE

SQUARE = Fraction(1)
_MOST_STRETCH = 4  # The widest pixels in use are 32:11. Far past that, the header is wrong.
_LEAST_STRETCH = 0.01  # Less comes from rounding a side to an even number.
_JFIF_NAME, _JFIF_UNIT, _JFIF_X, _JFIF_Y = slice(6, 11), slice(13, 14), slice(14, 16), slice(16, 18)


class PixelAspect:
    """Follows one track's ratio. As in players, the container's word counts before the codec's."""

    def __init__(self, in_container: Fraction | None = None) -> None:
        self.ratio = SQUARE
        self._in_container = in_container
        self._first_in_codec: list[Fraction | None] = []

    def update(self, in_codec: Fraction | None) -> None:
        """The container speaks only of the start, so once the codec's ratio changes, that one counts."""
        self._first_in_codec = self._first_in_codec or [in_codec]
        stated = (self._in_container, in_codec) if in_codec in self._first_in_codec else (in_codec,)
        self.ratio = next((each for each in stated if each and _is_plausible(each)), SQUARE)


def jpeg_aspect(image: bytes) -> Fraction:
    """A JFIF header without a unit states a ratio, which is read as FFmpeg writes it."""
    across, down = int.from_bytes(image[_JFIF_X]), int.from_bytes(image[_JFIF_Y])
    if image[_JFIF_NAME] != b"JFIF\0" or image[_JFIF_UNIT] != b"\0" or not (across and down):
        return SQUARE
    return ratio if _is_plausible(ratio := Fraction(across, down)) else SQUARE


def shown_size(width: int, height: int, aspect: Fraction, turns: int = 0) -> tuple[int, int]:
    """With square pixels and upright. The stored rows stay, and each is stretched or squeezed."""
    if abs(aspect - 1) >= _LEAST_STRETCH:
        stretched = max(round(width * aspect), 1)
        width = stretched if stretched <= MAX_FRAME_SIDE and stretched * height <= MAX_FRAME_PIXELS else width
    return (height, width) if turns % 2 else (width, height)


def _is_plausible(ratio: Fraction) -> bool:
    return 1 / _MOST_STRETCH <= ratio <= _MOST_STRETCH
