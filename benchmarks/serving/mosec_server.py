"""mosec: a front in Rust that batches, and a Python process for each executor."""

import json
import os
import sys

from mosec import Server, Worker

from benchmarks.serving.figures import Answer
from benchmarks.serving.work import Setup

SETUP = Setup.from_environment()


class Classifier(Worker):
    def __init__(self) -> None:
        super().__init__()
        self._classify = SETUP.load_and_announce()

    def deserialize(self, data: bytearray) -> bytes:
        return bytes(data)

    def forward(self, data: list[bytes] | bytes) -> list[Answer] | Answer:
        return self._classify(data) if SETUP.batch > 1 else self._classify([data])[0]

    def serialize(self, data: Answer) -> bytes:
        return json.dumps(data).encode()


if __name__ == "__main__":
    sys.argv += ["--address", "127.0.0.1", "--port", os.environ["PORT"], "--timeout", "60000", "--log-level", "error"]
    server = Server()
    server.append_worker(
        Classifier, num=SETUP.executors, max_batch_size=SETUP.batch, max_wait_time=SETUP.wait_ms, route="/predict"
    )
    server.run()
