"""`dualplane model profile`."""

import asyncio
import os
import time
from pathlib import Path
from typing import Annotated

import typer

from dualplane.cli.asking import ask_gateway
from dualplane.cli.commands.model_flags import MODEL_HELP, Decoder, Size, devices_named, fetch, spec_of
from dualplane.cli.output import Json, print_table, progress_bars, report, report_json, say
from dualplane.cli.views.profiles import HEADINGS, PLOT_FORMATS, plot, rows, summary
from dualplane.inference.sources import sha256_of
from dualplane.policy.profiles.updates import ModelOnDevice, measured_profile
from dualplane.schemas.api.status import Profiles, ProfileStatus
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.site.models import ModelSpec


def profile(
    model: Annotated[str | None, typer.Argument(help=f"{MODEL_HELP} Without one: the cluster's profiles.")] = None,
    decoder: Decoder = None,
    size: Size = None,
    device: Annotated[str, typer.Option(help="auto, or a list such as cuda:0,cpu.")] = "auto",
    seconds: Annotated[float, typer.Option(min=0.1, max=600, help="For how long to time each device.")] = 5,
    plot_file: Annotated[Path | None, typer.Option("--plot", metavar="FILE", help="Plot to a PNG, SVG or PDF.")] = None,
    as_json: Json = False,
) -> None:
    """Time a model on this machine's devices, or show what the cluster has timed."""
    if plot_file and (plot_file.suffix.lower() not in PLOT_FORMATS or not os.access(plot_file.parent, os.W_OK)):
        raise InvalidInput(f"cannot plot to {plot_file}; name a {', '.join(PLOT_FORMATS)} file in a writable folder")
    if model is not None:
        found = _time(spec_of(model, None, decoder=decoder, size=size), device, seconds)
    elif decoder or size or device != "auto":
        raise InvalidInput("--decoder, --size and --device are for timing a model on this machine; name the model")
    else:
        found = ask_gateway(Profiles, "GET", "profiles")
    if as_json:
        report_json(found.model_dump_json())
    else:
        for each in found.profiles:
            report(summary(each))
            print_table(HEADINGS, rows(each.profile))
            report("")
    if not found.profiles:
        say("There is no profile yet. The predictor times each model once a worker has time to spare.")
    elif plot_file:
        plot(found.profiles, plot_file)
        say(f"The plot is in {plot_file}")


def _time(spec: ModelSpec, wanted: str, seconds: float) -> Profiles:
    from dualplane.inference.profiles.process import measure

    devices, path = devices_named(wanted), fetch(spec.source)
    digest, profiles = sha256_of(path), []
    with progress_bars(in_bytes=False) as progress:
        for done, device in enumerate(devices):
            progress("timing devices", done, len(devices))
            samples = asyncio.run(measure(path, spec, device, budget_s=seconds))
            record = measured_profile(ModelOnDevice(digest, device.name), samples, time.time())
            profiles.append(ProfileStatus(models=[spec.source], profile=record))
    return Profiles(profiles=profiles)
