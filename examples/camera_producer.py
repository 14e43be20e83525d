"""Publishes a camera's frames. Needs DUALPLANE_URL, DUALPLANE_TOKEN and OpenCV.

python examples/camera_producer.py retail/till-3 0 --model people
"""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from dualplane.client import DualplaneError
from dualplane.client.blocking import connect


def frames(source: str, fps: float) -> Iterator[np.ndarray]:
    """Reads every frame and keeps some, since a camera that is read slowly hands out old ones."""
    camera = cv2.VideoCapture(int(source) if source.isdigit() else source)
    if not camera.isOpened():
        sys.exit("error: cannot open the camera; give its number, its URL or a video file")
    is_file, started_s, due_s = Path(source).is_file(), time.monotonic(), 0.0
    try:
        while camera.grab():
            now_s = time.monotonic() - started_s
            taken_s = camera.get(cv2.CAP_PROP_POS_MSEC) / 1000 if is_file else now_s
            if taken_s >= due_s:
                time.sleep(max(0.0, taken_s - now_s))  # A file is played at its own pace.
                due_s = max(due_s + 1 / fps, taken_s)
                yield camera.retrieve()[1]
    finally:
        camera.release()


def main() -> None:
    parser = argparse.ArgumentParser(description="Publishes a camera's frames.")
    parser.add_argument("stream", help="TENANT/NAME")
    parser.add_argument("source", help="a camera's number, its URL or a video file")
    parser.add_argument("--model", help="needed for a new stream")
    parser.add_argument("--fps", type=float, default=5)
    arguments = parser.parse_args()

    with connect() as cluster, cluster.publish(arguments.stream, model=arguments.model, fps=arguments.fps) as stream:
        for frame in frames(arguments.source, arguments.fps):
            seq = stream.send(frame, captured_at=time.time())
            print(f"accepted {stream.name} {seq}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except DualplaneError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        pass
