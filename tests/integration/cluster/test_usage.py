import asyncio
import contextlib
import csv
import json
from datetime import date

import pytest
import typer
from typer.testing import CliRunner

from dualplane.cli.commands.status import to_csv, usage
from dualplane.client import InvalidInput, UsageReport
from dualplane.schemas.api.usage import UsageRow
from tests.support.api import samples
from tests.support.samples.models import jpeg
from tests.support.waiting import eventually, take

EVER = "2000-01-01"  # A month may end during a test.


async def test_each_tenant_is_shown_what_it_used_and_nothing_of_others(local, cluster, http):
    image = jpeg()
    async with cluster.subscribe("*") as results:
        for name, count in (("shop/cam", 5), ("cam", 2)):
            async with cluster.publish(name, model="colours", delivery="lossless") as stream:
                for _ in range(count):
                    await stream.send(image)
        await take(results, 7)
    for name in ("shop/cam", "cam"):
        await cluster.delete_stream(name, force=True)

    async def booked():
        rows = (await cluster.usage(since=EVER)).rows
        return rows if sum(row.frames for row in rows) >= 7 else None

    default, shop = await eventually(booked)
    assert [(row.tenant, row.frames, row.bytes) for row in (default, shop)] == [
        ("default", 2, 2 * len(image)),
        ("shop", 5, 5 * len(image)),
    ]
    assert shop.device_s > 0

    scraped = await samples((await cluster.status()).workers)
    for metric, expected in (("frames", 5), ("bytes", shop.bytes), ("device_seconds", shop.device_s)):
        own = [
            s.value for s in scraped if s.name == f"dualplane_tenant_{metric}_total" and s.labels["tenant"] == "shop"
        ]
        assert sum(own) == pytest.approx(expected, abs=1e-5)

    token = (await http.post("/v1/tokens", json={"role": "subscriber", "tenant": "shop"})).json()["token"]
    async with contextlib.aclosing(local.client(token)) as tenant:
        assert (await tenant.usage(since=EVER)).rows == [shop]
        assert {row.tenant for row in (await tenant.usage(since=EVER, by_day=True)).rows} == {"shop"}
        with pytest.raises(InvalidInput, match="since: not a day; write YEAR-MONTH-DAY"):
            await tenant.usage(since="01/02/2026")
    assert (await http.get("/v1/usage?until=soon")).status_code == 400

    env = {"DUALPLANE_URL": local.url, "DUALPLANE_TOKEN": token}
    command, printed = typer.Typer(), []
    command.command()(usage)
    for flags in ([], ["--csv"], ["--json"]):
        printed.append(await asyncio.to_thread(CliRunner().invoke, command, ["--since", EVER, *flags], env=env))
    table, as_csv, as_json = (each.stdout for each in printed)
    assert table.splitlines()[-1].split()[:3] == ["shop", f"{shop.device_s:.2f}", "5"]
    assert [(row["tenant"], row["frames"]) for row in csv.DictReader(as_csv.splitlines())] == [("shop", "5")]
    assert json.loads(as_json)["rows"] == [shop.model_dump()]


def test_a_name_stays_text_in_a_spreadsheet():
    cells = {"shop": "shop", "may": "may", "007": "'007", "1e5": "'1e5", "mar-1": "'mar-1", "TRUE": "'TRUE"}
    rows = [UsageRow(tenant=name, device_s=1, by_device={"=A1,": 1}, frames=0, bytes=0) for name in cells]
    report = UsageReport(since=date(2026, 3, 1), until=date(2026, 3, 31), rows=rows)
    read = list(csv.DictReader(to_csv(report).splitlines()))
    assert [(row["tenant"], row["device_s:=A1,"]) for row in read] == [(cell, "1.000000") for cell in cells.values()]
