"""The shared cluster's workers, and questions about their links."""

import asyncio

WIDE, NARROW = "wide", "narrow"
"""The worker with two data links, and the worker with one."""
MBPS = 10


def on_worker(worker):
    """The streams that `flowing` puts there."""
    return [f"default/{worker}-{delivery}" for delivery in ("lossless", "live")]


def answered_by(traffic, streams, since_s):
    arrivals = [each for name in streams for each in traffic.arrivals[name] if each.sent_s > since_s]
    return {each.result.worker for each in arrivals if each.result.status == "ok"}


async def worker_status(cluster, name):
    return next(worker for worker in (await cluster.status()).workers if worker.name == name)


async def shares(host, of_bytes=2_000_000):
    """How the next bytes from RabbitMQ divide between the host's data links."""
    before = [port.received() for port in host.data]
    while True:
        await asyncio.sleep(0.5)
        carried = [(port.received() - earlier).amqp_bytes for port, earlier in zip(host.data, before, strict=True)]
        if sum(carried) >= of_bytes:
            return [each / sum(carried) for each in carried]
