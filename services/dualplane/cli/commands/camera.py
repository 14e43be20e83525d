"""`dualplane camera`: looks at a camera without a cluster."""

import os
from typing import Annotated, Literal

import typer

from dualplane.cli.output import Json, report, report_json
from dualplane.schemas.errors import InvalidInput, validated
from dualplane.schemas.site.cameras import SourceOptions

app = typer.Typer(no_args_is_help=True, help="Check cameras.")

Username = Annotated[str | None, typer.Option(help="The camera's user.")]
PasswordEnv = Annotated[str | None, typer.Option(metavar="VARIABLE", help="Holds the camera's password.")]


def source_options(source: str, username: str | None, password_env: str | None, **others: object) -> SourceOptions:
    if password_env is not None and password_env not in os.environ:
        # Not named: it may be the password itself, given here by mistake.
        raise InvalidInput("the variable that --password-env names is not set; export it, and give its name")
    password = None if password_env is None else os.environ[password_env]
    return validated(SourceOptions, source=source, username=username, password=password, **others)


@app.command()
def probe(
    source: Annotated[str, typer.Argument(help="A camera's URL, a USB device, a video or a folder of images.")],
    username: Username = None,
    password_env: PasswordEnv = None,
    transport: Annotated[Literal["tcp", "udp"], typer.Option(help="For RTSP.")] = "tcp",
    verify_tls: Annotated[bool, typer.Option(help="Require a trusted certificate.")] = True,
    as_json: Json = False,
) -> None:
    """Say what a source delivers, or what is wrong with it."""
    from dualplane.media.probe import probe as look_at

    found = look_at(source_options(source, username, password_env, transport=transport, verify_tls=verify_tls))
    if as_json:
        report_json(found.model_dump_json())
        return
    facts = [found.format, f"{found.width}x{found.height}"]
    facts += [f"{found.fps:g} frames/s"] if found.fps else []
    facts += [f"{found.frames} frames"] if found.frames else []
    report(f"{found.source} works: {', '.join(facts)}")
