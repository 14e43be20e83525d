"""Editing a camera that runs, on the in-memory planes."""

import asyncio

import httpx
import pytest
import yaml

from dualplane.client import Refused
from dualplane.gateway.dashboard.cameras import CameraService
from dualplane.schemas.records.cluster import StreamRecord
from tests.support.fakes.cameras import PASSWORD, HttpCamera
from tests.support.samples.models import square_jpeg
from tests.support.secrets import opened_records
from tests.support.sites import MODELS, apply
from tests.support.waiting import PATIENCE_S, eventually

CAMERA = "/dashboard/api/cameras/default/cam"
ALL_OF_IT = [[0, 0], [1, 0], [1, 1], [0, 1]]
CORNER = [[0, 0], [0.1, 0], [0, 0.1]]


def site(**stream):
    return MODELS + yaml.safe_dump({"streams": {"cam": {"model": "squares"} | stream}})


def zone_events(result):
    return [event.type for event in result.events if event.zone]


async def stored(local):
    return (await opened_records(local)).of(StreamRecord)["default/cam"]


async def test_a_visit_and_its_track_go_on_through_every_edit(local, folder, http, cluster):
    async def read_until(check):
        async with asyncio.timeout(PATIENCE_S):
            while not (seen and check(seen[-1])):
                seen.append(await anext(results))

    seen = []
    with HttpCamera("Basic") as first, HttpCamera("Basic") as second:
        first.picture = second.picture = lambda number: square_jpeg(40, 40)
        await apply(local, folder, site(source=first.url("stream"), username="admin", password=PASSWORD, fps=10))
        async with cluster.subscribe("cam") as results:
            (await http.post(f"{CAMERA}/zones", json={"name": "hall", "points": ALL_OF_IT})).raise_for_status()
            await read_until(zone_events)
            entered = len(seen) - 1

            refused = await http.patch(CAMERA, json={"source": second.url("stream")})
            assert (refused.status_code, "type the password again" in refused.text, second.asked) == (400, True, [])
            for method, path, body in [
                ("PATCH", "", {"fps": 8, "deadline": 5, "threshold": 0.4, "motion": True, "pictures": False}),
                ("POST", "/lines", {"name": "gate", "points": [[0.9, 1], [0.9, 0]]}),
                ("POST", "/masks", {"name": "sky", "points": CORNER}),
                ("PATCH", "", {"source": second.url("stream"), "password": PASSWORD, "motion": False}),
            ]:
                (await http.request(method, CAMERA + path, json=body)).raise_for_status()
            await read_until(lambda result: result.run != seen[entered].run and result.detections)
            change = {"points": [[0.1, 0.1], *ALL_OF_IT[1:]], "labels": ["person"], "dwell": 0.1}
            (await http.patch(f"{CAMERA}/zones/hall", json=change)).raise_for_status()
            await read_until(zone_events)

    assert [kind for result in seen for kind in zone_events(result)] == ["enter", "dwell"]
    assert len({found.track_id for result in seen[entered:] for found in result.detections}) == 1


async def test_apply_keeps_an_edit_says_so_and_takes_it_over_when_it_is_pasted_in(local, folder, http):
    declared = {"source": str(folder), "fps": 1, "motion": True, "zones": {"hall": {"points": CORNER}}}
    await apply(local, folder, site(**declared))
    await http.patch(CAMERA, json={"fps": None, "deadline": 0.25, "threshold": 0.4, "motion": False})
    await http.patch(f"{CAMERA}/zones/hall", json={"points": ALL_OF_IT, "dwell": "2min"})
    edited = await stored(local)

    applied = await apply(local, folder, site(**declared))
    assert (applied.changes, await stored(local)) == ([], edited)
    assert applied.notes[-1].endswith("edited in the dashboard: motion, fps, deadline, zone hall, thresholds")

    pasted = yaml.safe_load((await http.get(CAMERA)).json()["site_text"])["streams"]["default/cam"]
    applied = await apply(local, folder, site(**declared | pasted))
    assert await stored(local) == StreamRecord(name="default/cam", spec=edited.spec, from_site=True)
    assert not any("dashboard" in note for note in applied.notes)


async def test_a_model_that_was_chosen_in_the_dashboard_is_not_pruned(local, folder, http):
    await apply(local, folder, site(source=str(folder)))
    (await http.patch(CAMERA, json={"model": "colours"})).raise_for_status()
    without_colours = site(source=str(folder)).replace("  colours: {source: colours.onnx}\n", "")
    with pytest.raises(Refused, match="model colours cannot be pruned while stream default/cam uses it"):
        await apply(local, folder, without_colours, prune=True)
    (await http.delete(f"{CAMERA}/edits")).raise_for_status()
    await apply(local, folder, without_colours, prune=True)


async def test_an_edit_that_is_cancelled_while_it_waits_changes_nothing(local, folder, http, monkeypatch):
    async def edit_once_dropped(service, stream, edit, is_cancelled):
        steps.append("arrived")
        await eventually(is_cancelled)
        await real_edit(service, stream, edit, is_cancelled)
        steps.append("ended")

    steps, real_edit = [], CameraService.edit
    await apply(local, folder, site())
    monkeypatch.setattr(CameraService, "edit", edit_once_dropped)
    async with httpx.AsyncClient(base_url=local.url, headers=http.headers, trust_env=False) as page:
        request = asyncio.create_task(page.patch(CAMERA, json={"pictures": False}))
        await eventually(lambda: steps)
        request.cancel()
    await eventually(lambda: "ended" in steps)
    assert (await stored(local)).spec.pictures
