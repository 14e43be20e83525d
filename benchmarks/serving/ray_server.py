"""Ray Serve in its throughput mode: a replica for each executor, which the client asks directly, with no proxy."""

import asyncio
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

# Ray reads these as it is imported.
os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": os.environ["PORT"],
    "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": "32767",
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # The model finds its own device.
}

import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from benchmarks.serving.figures import Answer
from benchmarks.serving.work import Setup

SETUP = Setup.from_environment()
_QUIET = {"enable_access_log": False, "log_level": "ERROR"}
_OUTLASTS_A_PAUSE_S = 3600


@serve.deployment(
    num_replicas=SETUP.executors,
    max_ongoing_requests=1024,
    ray_actor_options={"num_cpus": 1},
    health_check_timeout_s=_OUTLASTS_A_PAUSE_S,
    logging_config=_QUIET,
)
class Classifier:
    def __init__(self) -> None:
        self._classify = SETUP.load_and_announce()
        self._executor = ThreadPoolExecutor(1)

    @serve.batch(max_batch_size=SETUP.batch, batch_wait_timeout_s=SETUP.wait_ms / 1000)
    async def classify(self, images: list[bytes]) -> list[Answer]:
        return await asyncio.get_running_loop().run_in_executor(self._executor, self._classify, images)

    async def __call__(self, request: Request) -> Response:
        return Response(json.dumps(await self.classify(await request.body())), media_type="application/json")


if __name__ == "__main__":
    ray.init(
        "local", num_cpus=SETUP.executors, include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1"
    )
    serve.start(http_options={"host": "127.0.0.1", "port": int(os.environ["PORT"]) - 1}, logging_config=_QUIET)
    serve.run(Classifier.bind())
    signal.pause()
