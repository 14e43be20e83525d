"""The process that decodes slow images."""

import asyncio
import contextlib

import numpy as np
import psutil
from PIL import Image

from dualplane.inference.decoding_process import DecodeRequest, DecodingProcess
from dualplane.media.errors import BadFrame, SlowImage
from dualplane.media.images.codec import decode_image
from dualplane.schemas.errors import Unavailable
from dualplane.vision.preprocessing import Preprocessing, Preprocessor
from tests.support.samples.worst_images import jpeg_of_scans, run_length_bmp, saved

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))

JPEG = saved(NOISE, "JPEG")

LETTERBOX = Preprocessor(Preprocessing(fit="letterbox"), (32, 32))


@contextlib.asynccontextmanager
async def started():
    process = DecodingProcess()
    try:
        await finish(process, JPEG)
        yield process, psutil.Process(process._child.pid)
    finally:
        process.close()
        await process._child.wait()


async def finish(process, image, **options):
    return await process.work(DecodeRequest(image, LETTERBOX, **options), 120)


async def test_a_process_gives_the_same_inputs_as_a_thread_within_its_limits():
    image, boxes = saved(NOISE, "TIFF"), ((3, 4, 30, 40), (100, 100, 120, 120))
    async with started() as (process, _):
        reply, wanted = await finish(process, image, preview_px=16, keep=True), LETTERBOX.fit(np.asarray(NOISE))
        assert np.array_equal(reply.inputs[0].pixels, wanted.pixels)
        assert (reply.inputs[0].placement, decode_image(reply.preview).shape) == (wanted.placement, (12, 16, 3))
        crop, missed = (await finish(process, b"", boxes=boxes)).inputs
        assert np.array_equal(crop.pixels, LETTERBOX.fit(np.asarray(NOISE)[4:40, 3:30]).pixels)
        assert missed is None
        process.forget()

        largest = saved(Image.new("L", (10_000, 5_000)), "JPEG")
        assert isinstance((await finish(process, largest)).error, SlowImage)
        assert (await finish(process, largest, may_be_huge=True)).inputs[0].placement.frame == (10_000, 5_000)

        spent = (await finish(process, jpeg_of_scans((4000, 4000), 100), most_cpu_s=0.01)).error
        assert (type(spent), "may take 0.01 s at most" in str(spent), process.is_alive) == (BadFrame, True, False)


async def test_a_process_is_paused_between_turns_and_its_death_costs_one_frame():
    request = DecodeRequest(run_length_bmp(4000, 4000), LETTERBOX)
    async with started() as (process, child):
        assert await process.work(request, 0.001) is None
        async with asyncio.timeout(30):
            while child.status() != psutil.STATUS_STOPPED:  # noqa: ASYNC110 - Nothing tells of it.
                await asyncio.sleep(0.01)
        assert child.rlimit(psutil.RLIMIT_DATA)[0] == 512 * 2**20
        child.kill()
        assert isinstance((await process.work(request, 120)).error, Unavailable)
