"""`dualplane output`: what became of the events that outputs send."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, TypeVar
from urllib.parse import urlencode

import typer

from dualplane.cli.gateway_calls import ask_gateway
from dualplane.cli.terminal import Json, report_reply, table
from dualplane.cli.views.tables import describe_problem
from dualplane.client.gateway import route
from dualplane.schemas.api.outputs import Discarded, OutputList, RejectedPage, Resent
from dualplane.schemas.api.status import Problem
from dualplane.schemas.errors import Refused
from dualplane.schemas.names import checked, scoped_name

app = typer.Typer(no_args_is_help=True, help="List outputs, and send again what their endpoints rejected.")

Page = TypeVar("Page", RejectedPage, Resent)
Name = Annotated[str, typer.Argument(metavar="TENANT/NAME", help="The output.")]
OnlyId = Annotated[str | None, typer.Option("--id", help="Only the message with this id.")]


@app.command("list")
def list_outputs(as_json: Json = False) -> None:
    """List the outputs, with how many messages each has sent, held back, kept and lost."""
    listed = ask_gateway(OutputList, "GET", "outputs")
    headings = ("OUTPUT", "STATE", "BACKLOG", "SENT", "KEPT", "SHED", "DISCARDED", "GAPS", "OFF-SCHEDULE", "COOLDOWN")
    rows = [
        (o.name, o.state, o.backlog, o.sent, o.kept, o.shed, o.discarded, o.gaps, o.off_schedule, o.in_cooldown)
        for o in listed.outputs
    ]
    problems = (describe_problem(Problem.of(o.name, problem)) for o in listed.outputs for problem in o.problems)
    report_reply(listed, [table(headings, rows), problems], as_json=as_json)


@app.command()
def rejected(name: Name, as_json: Json = False) -> None:
    """List the messages that the endpoint rejected and the output keeps. The JSON has their bodies."""
    messages = [message for page in _pages(RejectedPage, "GET", name) for message in page.messages]
    rows = [
        (m.id, f"{datetime.fromtimestamp(m.rejected_at, UTC):%Y-%m-%d %H:%M:%S} UTC", m.stream, m.type, m.reason)
        for m in messages
    ]
    text = table(("ID", "REJECTED", "STREAM", "TYPE", "REASON"), rows)
    report_reply(RejectedPage(messages=messages), text, as_json=as_json, exclude={"next"})


@app.command()
def resend(name: Name, only_id: OnlyId = None, as_json: Json = False) -> None:
    """Send the rejected messages again, under the same ids. Fails if any is rejected again."""
    pages = list(_pages(Resent, "POST", name, "resend", only_id=only_id))
    total = Resent(
        sent=sum(page.sent for page in pages),
        rejected=sum(page.rejected for page in pages),
        reason=next((page.reason for page in reversed(pages) if page.reason), None),
    )
    report_reply(total, f"sent {total.sent}", as_json=as_json, exclude={"next"})
    if total.rejected:
        raise Refused(f"{total.rejected} rejected again and still kept, the last because {total.reason}")


@app.command()
def discard(name: Name, only_id: OnlyId = None, as_json: Json = False) -> None:
    """Delete the rejected messages for good. They are counted as discarded."""
    done = ask_gateway(Discarded, "DELETE", _path(name, id=only_id))
    report_reply(done, f"discarded {done.discarded}", as_json=as_json)


def _pages(reply: type[Page], method: str, name: str, *rest: str, only_id: str | None = None) -> Iterator[Page]:
    after: int | None = 0
    while after is not None:
        page = ask_gateway(reply, method, _path(name, *rest, after=after, id=only_id))
        yield page
        after = page.next


def _path(name: str, *rest: str, **query: str | int | None) -> str:
    given = urlencode({key: value for key, value in query.items() if value is not None})
    return f"{route('outputs', checked(scoped_name, name), 'rejected', *rest)}?{given}"
