"""Which fields are secret, and what stands in their place for those who hold no key."""

import re
from typing import Any

from dualplane.schemas.api.jobs import ContainerWork
from dualplane.schemas.site.cameras import is_camera
from dualplane.schemas.site.outputs import OutputSpec
from dualplane.schemas.site.spec import StreamSpec

Fields = dict[str, Any]

_AFTER_THE_HOST = re.compile(r"(?P<host>\w+://[^/?]*)[/?].+", re.DOTALL)


def secret_fields(spec: object) -> tuple[Fields, Fields]:
    """The values to hide, if there are any, and what is stored in their place."""
    placeholders = {name: value for name, value in _placeholders(spec).items() if getattr(spec, name) != value}
    return {name: getattr(spec, name) for name in placeholders}, placeholders


def without_camera_secrets(spec: StreamSpec) -> StreamSpec:
    return spec.model_copy(update=_placeholders(spec))


def _placeholders(spec: object) -> Fields:
    match spec:
        case StreamSpec(source=source):
            # Some cameras take a token as their whole path, and nothing tells it from a channel's name.
            url = _AFTER_THE_HOST.fullmatch(source) if source and is_camera(source) else None
            return {"source": f"{url['host']}/..." if url else source, "username": None, "password": None}
        case OutputSpec():
            # The host too: some services give each webhook a name that is its only protection.
            placeholder = "mqtt://sealed.invalid" if spec.endpoint.is_mqtt else "http://sealed.invalid"
            return {"url": placeholder, "secret": None, "username": None, "password": None}
        case ContainerWork():
            return {"env": {}}
    return {}
