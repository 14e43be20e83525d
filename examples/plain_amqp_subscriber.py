"""Follows results with none of dualplane's code, as docs/reference/wire.md describes. Prints one JSON outcome a line.

Needs DUALPLANE_URL, DUALPLANE_TOKEN, and `pip install 'pika>=1.5' msgpack`.

python examples/plain_amqp_subscriber.py 'retail/*' counter
"""

import argparse
import json
import os
import re
import ssl
import sys
from collections.abc import Iterator
from queue import SimpleQueue
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import msgpack
import pika

REMEMBERED = 200_000
MAX_GAP = 1_000_000
TOKEN = os.environ["DUALPLANE_TOKEN"]
TLS = ssl.create_default_context(cafile=os.environ.get("DUALPLANE_TLS_CA"))


def subscribe(pattern: str, name: str) -> dict:
    request = Request(
        f"{os.environ['DUALPLANE_URL']}/v1/subscriptions",
        json.dumps({"pattern": pattern, "durable": name}).encode(),
        {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"},
    )
    try:
        with urlopen(request, timeout=60, context=TLS) as reply:
            return json.load(reply)
    except HTTPError as error:
        sys.exit(f"error: {json.load(error)['error']}")


def parameters(broker: dict, tenant: str) -> pika.URLParameters:
    node = pika.URLParameters(broker["url"].split(",")[0])  # Any node of a cluster will do.
    node.virtual_host = f"dualplane.{tenant}"
    node.credentials = pika.PlainCredentials(broker["username"], TOKEN)
    if node.ssl_options:
        node.ssl_options = pika.SSLOptions(TLS, node.host)
    return node


def news(message: dict, pattern: str, queue: str, handled: dict[tuple[str, str, int], bool]) -> Iterator[dict]:
    """The broker repeats and reorders messages. `handled` says of each recent frame whether it had a result."""
    if message["kind"] != "results":
        return
    if message["v"] != 1:
        sys.exit(f"error: results of version {message['v']} need a newer program")
    for outcome in message["outcomes"]:
        if not re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), outcome["stream"]):
            continue
        if "before" in outcome:
            if queue in (outcome.get("queues") or [queue]):  # Or it is about another subscription.
                yield from dropped(outcome, handled)
        elif not handled.get(frame := (outcome["stream"], outcome["run"], outcome["seq"])):
            handled[frame] = True  # Even after a gap: that may have overtaken it.
            yield outcome
    if len(handled) > 2 * REMEMBERED:  # What is forgotten may be repeated, but is never lost.
        for frame in list(handled)[:-REMEMBERED]:
            del handled[frame]


def dropped(gap: dict, handled: dict[tuple[str, str, int], bool]) -> Iterator[dict]:
    stream, run, first, before = gap["stream"], gap["run"], gap.get("first"), gap["before"]
    if first is None:
        first = max((frame[2] for frame in handled if frame[:2] == (stream, run) and frame[2] < before), default=before)
    for seq in range(max(first, before - MAX_GAP), before):
        if (stream, run, seq) not in handled:
            handled[stream, run, seq] = False
            yield {"stream": stream, "run": run, "seq": seq, "status": "dropped", "reason": gap["reason"]}


def main() -> None:
    parser = argparse.ArgumentParser(description="Follows results with a plain AMQP client.")
    parser.add_argument("pattern", help="TENANT/NAME, where * in the name stands for any text")
    parser.add_argument("durable", help="a name under which results are kept while this does not run")
    parser.add_argument("--count", type=int, help="stop after the message that brings so many")
    arguments = parser.parse_args()

    location = subscribe(arguments.pattern, arguments.durable)
    queue, handled, seen = location["feeds"][0]["queue"], {}, 0
    inbox = SimpleQueue()  # Filled by pika's threads, and bounded by the prefetch.
    node = parameters(location["broker"], queue["tenant"])
    with pika.Connection(node, on_close_callback=lambda *_: inbox.put(None)) as connection:
        channel = connection.channel()
        channel.basic_qos(prefetch_count=32)
        channel.add_on_cancel_callback(lambda *_: inbox.put(None))
        channel.basic_consume(queue["name"], lambda _channel, delivery, _properties, body: inbox.put((delivery, body)))
        print(f"following {arguments.pattern}", file=sys.stderr)
        for delivery, body in iter(inbox.get, None):
            for outcome in news(msgpack.unpackb(body), arguments.pattern, queue["name"], handled):
                print(json.dumps(outcome), flush=True)
                seen += 1
            channel.basic_ack(delivery.delivery_tag)  # Last: a crash above repeats results instead of losing them.
            if arguments.count and seen >= arguments.count:
                return
    sys.exit("error: the connection or the subscription ended; start this again to go on")


if __name__ == "__main__":
    main()
