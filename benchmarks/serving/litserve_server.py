"""LitServe: Uvicorn in front, and a process for each executor that batches from a shared queue."""

import json
import os
from typing import Annotated

from fastapi import Depends, Request, Response
from litserve import LitAPI, LitServer

from benchmarks.serving.figures import Answer
from benchmarks.serving.work import Setup

SETUP = Setup.from_environment()


class Upload:
    """Not plain bytes, since LitServe formats each payload for its log, even when that is off."""

    def __init__(self, image: bytes) -> None:
        self.image = image


async def read_body(request: Request) -> Upload:
    return Upload(await request.body())


class Classifier(LitAPI):
    def setup(self, device: str) -> None:
        self._classify = SETUP.load_and_announce()

    def decode_request(self, request: Annotated[Upload, Depends(read_body)]) -> bytes:
        return request.image

    def predict(self, images: list[bytes] | bytes) -> list[Answer] | Answer:
        return self._classify(images) if SETUP.batch > 1 else self._classify([images])[0]

    def encode_response(self, output: Answer) -> Response:
        return Response(json.dumps(output), media_type="application/json")


if __name__ == "__main__":
    api = Classifier(max_batch_size=SETUP.batch, batch_timeout=SETUP.wait_ms / 1000)
    # The model finds its own device, so LitServe need not know of a GPU.
    server = LitServer(
        api,
        accelerator="cpu",
        devices=1,
        workers_per_device=SETUP.executors,
        timeout=False,
        fast_queue=True,
    )
    server.run(
        host="127.0.0.1",
        port=os.environ["PORT"],
        num_api_servers=SETUP.workers,
        log_level="error",
        generate_client_file=False,
        access_log=False,
    )
