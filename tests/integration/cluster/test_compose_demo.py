"""What compose's `site` container decides at its start. tests/system/compose runs it in that container."""

import asyncio
import runpy

import pytest

from dualplane.cli.local.in_memory import MemoryCluster
from tests.support.commands import json_lines, run
from tests.support.paths import PROJECT
from tests.support.sites import apply

MODEL = "version: 1\nmodels: {demo: {source: ./colours.onnx}}\n"


@pytest.mark.parametrize(
    ("applied", "goes_on"),
    [(MODEL, True), (MODEL.replace("colours", "slow"), False), (MODEL.replace("demo", "mine"), False)],
    ids=["the demo's model", "another of that name", "another name"],
)
async def test_a_demo_that_was_interrupted_is_finished_but_replaces_nothing(tmp_path, folder, applied, goes_on):
    (folder / "demo.yaml").write_text(MODEL + "streams: {demo-1: {model: demo}}\n")
    decide = runpy.run_path(str(PROJECT / "docker/tools/apply_site.py"))["has_only_the_demo"]
    async with MemoryCluster(tmp_path / "state", workers=0).running() as local:
        env = {"DUALPLANE_URL": local.url, "DUALPLANE_TOKEN": local.token}
        decide.__globals__["APPLY"] = ("apply", "--file", folder / "demo.yaml")
        decide.__globals__["ask"] = lambda *words: json_lines(run(*words, "--json", env=env))[0]
        await apply(local, folder, applied)
        assert await asyncio.to_thread(decide) is goes_on
