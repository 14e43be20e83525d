"""Problems, explanations and dry runs through the gateway, on the in-memory planes."""

import contextlib

import pytest

from dualplane.client import Forbidden, NotFound
from tests.support.samples.models import jpeg
from tests.support.sites import apply
from tests.support.waiting import eventually, take


async def test_a_tenant_is_told_why_its_own_stream_fares_badly_and_nothing_of_others(local, cluster, http):
    async with cluster.subscribe("shop/*") as results, cluster.publish("shop/till #1", model="colours") as stream:
        for image in (jpeg((250, 0, 0)), *[b"no image"] * 5):
            await stream.send(image)
        await take(results, 6)
    token = (await http.post("/v1/tokens", json={"role": "subscriber", "tenant": "shop"})).json()["token"]
    async with contextlib.aclosing(local.client(token)) as shop:

        async def once_all_are_counted():
            told = await shop.explain("shop/till #1")
            return told if told.stages and any("bad images" in each.message for each in told.problems) else None

        told = await eventually(once_all_are_counted)
        assert {each.reason: each.frames for each in told.not_ok}["bad image"] >= 3
        assert (told.stream.worker in told.placement, told.elsewhere, told.stages.frames >= 1) == (True, [], True)
        assert list(told.stages.by_stage_ms) == ["decode", "detect"]
        assert [each.streams for each in (await shop.status()).problems if "bad" in each.message] == [["shop/till #1"]]
        with pytest.raises(NotFound, match="did you mean 'shop/till #1'"):
            await shop.explain("shop/till 1")
        with pytest.raises(Forbidden, match="may not see tenant default"):
            await shop.explain("anything")
    [other] = (await cluster.explain("shop/till #1")).elsewhere
    assert other.name != told.stream.worker


async def test_a_dry_run_has_a_new_model_timed_and_stores_nothing(local, folder, cluster):
    site = "version: 1\nmodels: {new: {source: colours.onnx, threshold: 0.3}}\nstreams: {gate: {model: new, fps: 1}}"

    async def once_judged():
        fit = (await apply(local, folder, site, dry_run=True)).fit
        return None if fit.fits is None else fit

    fit = await eventually(once_judged)
    assert (fit.fits, fit.first_to_run_out, fit.survives_any_box) == (True, "compute", False)
    assert "new" not in [model.name for model in (await cluster.status()).models]
