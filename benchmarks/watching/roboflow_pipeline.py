"""Roboflow's `InferencePipeline`, set up to cost as little as it can. It runs in an environment of its own.

python -m benchmarks.watching.roboflow_pipeline MODEL FPS URL...
"""

import os
import sys
import threading

import cv2
from streamvision.stream.configuration import StreamsConfiguration, configure_process

from benchmarks.watching.detector import Detector, OverlapTracker, Tracked, fitted_size, open_model, write_answer


def start(camera: int, url: str, detector: Detector, fps: float) -> None:
    """A pipeline for each camera, since one for all makes each wait for the others, and drops frames."""
    from streamvision.camera.video_source import BufferConsumptionStrategy, BufferFillingStrategy
    from streamvision.stream.pipeline import InferencePipeline

    tracker = OverlapTracker()

    def infer(frames: list) -> list[Tracked]:
        images = (cv2.resize(frame.image, fitted_size(*frame.image.shape[1::-1])) for frame in frames)
        return [tracker.update(detector.detect(image)) for image in images]

    InferencePipeline.init_with_custom_logic(
        video_reference=url,
        on_video_frame=infer,
        on_prediction=lambda tracked, frame: write_answer(camera, frame.frame_timestamp.timestamp(), tracked),
        max_fps=fps,
        # Its defaults would skip some of the sampled frames.
        source_buffer_filling_strategy=BufferFillingStrategy.DROP_OLDEST,
        source_buffer_consumption_strategy=BufferConsumptionStrategy.LAZY,
    ).start(use_main_thread=False)


def main(model: str, fps: str, *urls: str) -> None:
    os.environ.update(OPENCV_FFMPEG_THREADS="1", OPENCV_FFMPEG_CAPTURE_OPTIONS="rtsp_transport;tcp")
    # Only with the second option, whatever its name says, is a camera sampled before its frames are converted.
    # Usage reports and version checks are in the package `inference`, which is not installed.
    configure_process(StreamsConfiguration(offline_mode=True, enable_frame_drop_on_video_file_rate_limiting=True))
    session = open_model(model)
    for camera, url in enumerate(urls):
        start(camera, url, Detector(session), float(fps))
    threading.Event().wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
