"""Follows results with none of dualplane's code, as docs/wire.md describes. Prints one JSON outcome a line.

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


def news(message: dict, pattern: str, next_seq: dict[tuple[str, str], int]) -> Iterator[dict]:
    """The wire repeats, leaves gaps and mixes streams. This makes one outcome for each frame of that."""
    if message["kind"] != "results":
        return
    if message["v"] != 1:
        sys.exit(f"error: results of version {message['v']} need a newer program")
    for outcome in message["outcomes"]:
        if not re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), outcome["stream"]):
            continue
        stream, run = key = outcome["stream"], outcome["run"]
        is_gap = "before" in outcome
        reached = outcome["before"] if is_gap else outcome["seq"]
        first = outcome.get("first")
        expected = next_seq.get(key, reached if first is None else first)
        if reached < expected:
            continue
        for seq in range(expected, reached):
            yield {"stream": stream, "run": run, "seq": seq, "status": "dropped"}
        if not is_gap:
            yield outcome
        next_seq[key] = reached if is_gap else reached + 1


def main() -> None:
    parser = argparse.ArgumentParser(description="Follows results with a plain AMQP client.")
    parser.add_argument("pattern", help="TENANT/NAME, where * in the name stands for any text")
    parser.add_argument("durable", help="a name under which results are kept while this does not run")
    parser.add_argument("--count", type=int, help="stop after the message that brings so many")
    arguments = parser.parse_args()

    location = subscribe(arguments.pattern, arguments.durable)
    queue, next_seq, seen = location["feeds"][0]["queue"], {}, 0
    inbox = SimpleQueue()  # Filled by pika's threads, and bounded by the prefetch.
    node = parameters(location["broker"], queue["tenant"])
    with pika.Connection(node, on_close_callback=lambda *_: inbox.put(None)) as connection:
        channel = connection.channel()
        channel.basic_qos(prefetch_count=32)
        channel.add_on_cancel_callback(lambda *_: inbox.put(None))
        channel.basic_consume(queue["name"], lambda _channel, delivery, _properties, body: inbox.put((delivery, body)))
        print(f"following {arguments.pattern}", file=sys.stderr)
        for delivery, body in iter(inbox.get, None):
            for outcome in news(msgpack.unpackb(body), arguments.pattern, next_seq):
                print(json.dumps(outcome), flush=True)
                seen += 1
            channel.basic_ack(delivery.delivery_tag)  # Last: a crash above repeats results instead of losing them.
            if arguments.count and seen >= arguments.count:
                return
    sys.exit("error: the connection or the subscription ended; start this again to go on")


if __name__ == "__main__":
    main()
