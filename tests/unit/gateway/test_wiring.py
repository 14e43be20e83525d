"""The composition root gives every route what it asks for."""

import importlib
import pkgutil
from typing import Annotated, get_args, get_origin

from dualplane.gateway import http
from tests.support.services.gateways import Gateways


def services_asked_for():
    """By module of routes."""
    names = [each.name for each in pkgutil.iter_modules(http.__path__) if each.name.endswith("_routes")]
    asked = {}
    for name in names:
        values = vars(importlib.import_module(f"{http.__name__}.{name}")).values()
        annotated = [get_args(each) for each in values if get_origin(each) is Annotated]
        finders = [(kind, getattr(extra, "dependency", None)) for kind, extra, *_ in annotated]
        asked[name] = {kind for kind, find in finders if find and find.__qualname__.startswith("provide.")}
    return asked


async def test_routes_are_offered_just_the_services_that_they_ask_for(tmp_path):
    gateway = await Gateways(tmp_path).start("one")
    assert set().union(*services_asked_for().values()) == set(map(type, gateway.for_routes))
