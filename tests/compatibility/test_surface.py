"""Nothing leaves the public surface, and nothing joins it unnoticed."""

import inspect
from pathlib import Path

import typer

from dualplane import client
from dualplane.cli.main import _app_for
from dualplane.client import blocking, jobs
from dualplane.gateway.http.app import describe_app
from dualplane.runtime.service.settings import Settings
from dualplane.vision.decoders import api

LISTED = Path(__file__).parent / "surface.txt"


def arguments_of(call):
    """A number is the place of one that may be given by position, and `?` marks one that may be left out."""
    given = [each for each in inspect.signature(call).parameters.values() if each.name != "self"]
    for place, each in enumerate(given):
        position = "" if each.kind is each.KEYWORD_ONLY else f"{place}:"
        yield f"{position}{each.name}{'' if each.default is each.empty else '?'}"


def python_names(name, thing):
    yield name
    if inspect.isfunction(thing):
        yield from (f"{name} {each}" for each in arguments_of(thing))
    elif inspect.isclass(thing):
        fields = getattr(thing, "model_fields", None) or inspect.get_annotations(thing)
        yield from (f"{name}.{field}" for field in fields if not field.startswith("_"))
        for member, value in vars(thing).items():
            if not member.startswith("_") and (inspect.isfunction(value) or isinstance(value, property)):
                yield from python_names(f"{name}.{member}", value)


def python():
    for module in (client, blocking, api):
        for name in module.__all__:
            yield from python_names(f"{module.__name__}.{name}", getattr(module, name))
    yield from python_names("cluster.jobs", jobs.Jobs)


def command_names(name, command):
    yield name
    for each in command.params:
        yield from (f"{name} {flag}" for flag in (*each.opts, *each.secondary_opts) if flag.startswith("-"))
    for word, inner in getattr(command, "commands", {}).items():
        yield from command_names(f"{name} {word}", inner)


def commands():
    yield from command_names("dualplane", typer.main.get_command(_app_for([])))
    yield from (f"DUALPLANE_{field.upper()}" for field in Settings.model_fields)


def routes():
    for path, methods in describe_app().openapi()["paths"].items():
        for method, route in methods.items():
            yield f"{method.upper()} {path}"
            yield from (f"{method.upper()} {path} {each['name']}" for each in route.get("parameters", ()))


def surface():
    return {*python(), *commands(), *routes()}


def test_the_public_surface_is_as_listed():
    listed, found = set(LISTED.read_text().splitlines()), surface()
    now_optional = {each.removesuffix("?") for each in found}  # A call that gives the argument still works.
    assert sorted(listed - found - now_optional) == [], "users' programs may need these; bring them back"
    assert sorted(found - listed) == [], (
        f"these would have to be kept for ever; hide them, or add them to {LISTED.name}"
    )
