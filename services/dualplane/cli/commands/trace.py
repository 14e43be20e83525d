"""`dualplane trace`: try the predictor or the queue on a job trace, with no cluster."""

from importlib import import_module

import typer

app = typer.Typer(no_args_is_help=True, help="Try the predictor or the job queue on a trace, with no cluster.")

_PASS_FLAGS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}


@app.command(add_help_option=False, context_settings=_PASS_FLAGS_ON)
def evaluate(context: typer.Context) -> None:
    """Train the duration predictor on a trace, and score it."""
    _run("evaluate", context)


@app.command(add_help_option=False, context_settings=_PASS_FLAGS_ON)
def replay(context: typer.Context) -> None:
    """Run the job queue's policy over a trace, and plot the result."""
    _run("replay", context)


def _run(name: str, context: typer.Context) -> None:
    """Imports `trace_NAME.NAME` only now, since each needs packages that the other does without."""
    command = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    command.command()(getattr(import_module(f"dualplane.cli.commands.trace_{name}"), name))
    command(context.args, prog_name=context.command_path)
