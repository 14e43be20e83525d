"""Replacing the model of running streams, on the in-memory planes."""

import pytest

from dualplane.client import Refused
from tests.support.samples.models import jpeg, write_classifier
from tests.support.sites import apply

SITE = "version: 1\nstreams: {gate: {model: %s, fps: %s, deadline: 30s}}"


async def test_a_heavier_model_is_refused_until_the_rate_is_lowered(local, folder, cluster):
    write_classifier(folder / "heavy.onnx", work=60, batch=1)
    await apply(local, folder, SITE % ("colours", 100) + "\nmodels: {heavy: {source: heavy.onnx}}")
    async with cluster.subscribe("gate") as results, cluster.publish("gate") as gate:
        with pytest.raises(Refused, match=r"yaml:2: .*default/gate .* of the 100 frames/s asked of heavy; lower fps"):
            await apply(local, folder, SITE % ("heavy", 100))
        fit = (await apply(local, folder, SITE % ("heavy", 100), dry_run=True)).fit
        assert (fit.fits, "default/gate was not admitted" in fit.reason) == (False, True)
        await gate.send(jpeg())
        assert (await anext(results)).model == "colours"
    assert (await apply(local, folder, SITE % ("heavy", 0.01))).changes
