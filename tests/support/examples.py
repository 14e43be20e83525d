"""Runs the examples against a cluster, which tests/system does too."""

import contextlib
import json
import os
import subprocess
import sys

import av
import numpy as np

from dualplane.client import blocking
from tests.support.paths import PROJECT
from tests.support.samples.models import jpeg

EXAMPLES = PROJECT / "examples"
COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}


def command(name, *words):
    return [*([sys.executable] if name.endswith(".py") else []), str(EXAMPLES / name), *map(str, words)]


def run(env, name, *words):
    return subprocess.run(command(name, *words), env=os.environ | env, capture_output=True, text=True, timeout=120)


@contextlib.contextmanager
def following(env, name, *words):
    """Enters once the subscriber has subscribed. The list gets its lines when it has ended."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command(name, *words), env=os.environ | env, **pipes) as process:
        try:
            first = process.stderr.readline()
            assert first.startswith("following"), first + _end(process)
            lines = []
            yield lines
            output, errors = process.communicate(timeout=120)
            assert process.returncode == 0, errors
            lines += output.splitlines()
        finally:
            process.kill()


def _end(process):
    process.kill()
    return process.stderr.read()


def write_colours_video(path):
    """A second of each colour, at 10 frames a second."""
    with av.open(str(path), "w") as container:
        video = container.add_stream("mpeg4", rate=10, width=64, height=48)
        for colour in COLOURS.values():
            for _ in range(10):
                container.mux(video.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), colour, np.uint8))))
        container.mux(video.encode())
    return path


def check_examples(folder, producer, subscriber):
    """Both subscribers see what both producers send. The cluster has the tenant `shop` and the model `colours`."""
    video, photo = write_colours_video(folder / "colours.mp4"), folder / "photo.jpg"
    photo.write_bytes(jpeg(COLOURS["blue"]))
    # Lossless, so that a busy machine sheds nothing.
    for name in ("camera", "curl"):
        _open_stream(producer, f"shop/example-{name}")
    with (
        following(subscriber, "result_subscriber.py", "shop/example-*", "--count", 4) as described,
        following(subscriber, "plain_amqp_subscriber.py", "shop/example-*", "plain", "--count", 4) as plain,
    ):
        camera = run(producer, "camera_producer.py", "shop/example-camera", video, "--model", "colours", "--fps", 1)
        assert camera.stdout.splitlines() == [f"accepted shop/example-camera {seq}" for seq in range(3)], camera.stderr
        curl = run(producer, "with_curl.sh", "shop/example-curl", "colours", photo)
        assert curl.returncode == 0, curl.stderr + curl.stdout

    inferred, accepted = map(json.loads, curl.stdout.splitlines())
    assert (inferred["classes"][0]["label"], accepted["stream"], accepted["seq"]) == ("blue", "shop/example-curl", 0)
    expected = [
        *(f"shop/example-camera {seq} {label}" for seq, label in enumerate(COLOURS)),
        "shop/example-curl 0 blue",
    ]
    assert sorted(described) == expected
    outcomes = map(json.loads, plain)
    assert sorted(f"{each['stream']} {each['seq']} {each['classes'][0]['label']}" for each in outcomes) == expected


def _open_stream(env, name):
    with (
        blocking.connect(env["DUALPLANE_URL"], env["DUALPLANE_TOKEN"], tls_ca=env.get("DUALPLANE_TLS_CA")) as cluster,
        cluster.publish(name, model="colours", delivery="lossless"),
    ):
        pass
