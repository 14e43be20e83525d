"""Writes schemas/generated from the pydantic models and the gateway's routes, and NATS's users from their table."""

import json
from pathlib import Path
from typing import Any

from pydantic.json_schema import models_json_schema

from dualplane.gateway.http.app import describe_app
from dualplane.runtime.control.nats.users import accounts_block
from dualplane.runtime.data.rabbit import layout
from dualplane.schemas.api import status
from dualplane.schemas.codec import Message
from dualplane.schemas.control import checkup, outputs
from dualplane.schemas.control import messages as control
from dualplane.schemas.records.cluster import RECORDS
from dualplane.schemas.site.templates import SiteDocument
from dualplane.schemas.wire import batches, checkpoint, frames, history, previews, results

FOLDER = Path(__file__).parent.parent / "schemas" / "generated"
NATS_USERS = Path(__file__).parent.parent / "docker" / "nats" / "users.conf"
DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}

CHANNELS: dict[str, tuple[str, str, list[type[Message]]]] = {
    "results": (layout.RESULTS_EXCHANGE, "RabbitMQ, public.", [results.ResultBatch, results.RunNotice]),
    "frames": (
        layout.FRAMES_EXCHANGE,
        "RabbitMQ, internal.",
        [frames.Frame, batches.FrameBatch, frames.EndOfRun, frames.Allowance, checkpoint.Checkpoint],
    ),
    "previews": (layout.RESULTS_EXCHANGE, "RabbitMQ, internal.", [previews.Preview]),
    "history": (layout.RESULTS_EXCHANGE, "RabbitMQ, internal.", [history.EventPicture, history.OutcomeReport]),
    "control": (
        "dualplane.>",
        "NATS, internal.",
        [
            *control.MESSAGES,
            checkup.CheckupRequest,
            checkup.CheckupReply,
            status.ExplainRequest,
            status.ExplainReply,
            previews.WatchPreviews,
            outputs.OutputRequest,
            outputs.OutputReply,
        ],
    ),
}


def definitions(messages: list[type[Message]], where: str) -> dict[str, Any]:
    """Each message's schema, with the `kind` and `v` that the codec adds."""
    _, schema = models_json_schema([(each, "validation") for each in messages], ref_template=where + "{model}")
    for message in messages:
        own = schema["$defs"][message.__name__]
        version = {"const": 1} if message.v == 1 else {"enum": list(range(1, message.v + 1))}
        own["properties"] = {"kind": {"const": message.kind}, "v": version} | own["properties"]
        own["required"] = ["kind", "v", *own.get("required", [])]
    return dict(schema["$defs"])


def asyncapi() -> dict[str, Any]:
    messages = [message for _, _, carried in CHANNELS.values() for message in carried]
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "dualplane", "version": "1"},
        "defaultContentType": layout.CONTENT_TYPE,
        "channels": {
            name: {
                "address": address,
                "description": description,
                "messages": {m.kind: {"payload": {"$ref": f"#/components/schemas/{m.__name__}"}} for m in carried},
            }
            for name, (address, description, carried) in CHANNELS.items()
        },
        "operations": {"receiveResults": {"action": "receive", "channel": {"$ref": "#/channels/results"}}},
        "components": {"schemas": definitions(messages, "#/components/schemas/")},
    }


def documents() -> dict[str, str]:
    contents = {
        "site.schema.json": DIALECT | SiteDocument.model_json_schema(),
        "result.schema.json": DIALECT | results.Result.model_json_schema(),
        "records.schema.json": DIALECT | {"$defs": definitions(list(RECORDS), "#/$defs/")},
        "asyncapi.json": asyncapi(),
        "openapi.json": describe_app().openapi(),
    }
    return {name: json.dumps(content, indent=2) + "\n" for name, content in contents.items()}


def nats_users() -> str:
    return f"""\
# Written by scripts/generate_schemas.py. NATS takes every included path as relative to this file.
include "../../run/secrets/passwords.conf"

{accounts_block()}"""


if __name__ == "__main__":
    NATS_USERS.write_text(nats_users())
    for name, text in documents().items():
        (FOLDER / name).write_text(text)
