"""What compose's `site` container decides at its start. tests/system/compose runs it in that container."""

import asyncio
import os
import runpy
import sys
from pathlib import Path

import pytest

from dualplane.cli.local.in_memory import MemoryCluster
from tests.support.paths import PROJECT
from tests.support.sites import apply

MODEL = "version: 1\nmodels: {demo: {source: colours.onnx}}\n"


@pytest.mark.slow
async def test_a_demo_that_was_interrupted_is_finished_but_replaces_nothing(tmp_path, folder, monkeypatch):
    has_only_the_demo = runpy.run_path(str(PROJECT / "docker/tools/apply_site.py"))["has_only_the_demo"]
    has_only_the_demo.__globals__["APPLY"] = ("apply", "--file", folder / "demo.yaml")

    async def would_start(demo):
        (folder / "demo.yaml").write_text(demo + "streams: {demo-1: {model: demo}}\n")
        return await asyncio.to_thread(has_only_the_demo)

    async with MemoryCluster(tmp_path / "state", workers=0).running() as local:
        monkeypatch.setenv("DUALPLANE_URL", local.url)
        monkeypatch.setenv("DUALPLANE_TOKEN", local.token)
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        await apply(local, folder, MODEL)
        assert await would_start(MODEL)
        assert not await would_start(MODEL.replace("colours", "slow"))
        assert not await would_start(MODEL.replace("colours", "unobtainable"))
        await apply(local, folder, MODEL.replace("demo", "mine"))
        assert not await would_start(MODEL)
