"""Links that open one picture without a token, until they expire."""

import hmac
from typing import Final

LINK_PATH: Final = "/v1/picture-links"


def signature(key: str, tenant: str, picture: str, expires: int) -> str:
    return hmac.new(key.encode(), f"{tenant}/{picture}/{expires}".encode(), "sha256").hexdigest()


def picture_link(gateway_url: str, key: str, tenant: str, picture: str, expires: int) -> str:
    """It ends as a file's name does, since some apps show only such an address as a picture."""
    signed = signature(key, tenant, picture, expires)
    return f"{gateway_url.rstrip('/')}{LINK_PATH}/{tenant}/{expires}/{signed}/{picture}.jpg"
