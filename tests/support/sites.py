"""Applies site files, and connects to a cluster of either kind."""

import contextlib
import textwrap

from dualplane.cli.site import LocalSite

MODELS = """\
version: 1
models:
  colours: {source: colours.onnx}
  slow: {source: slow.onnx, runtime: onnxruntime}
  squares: {source: squares.onnx}
"""
BASE = """\
version: 1
tenants: {shop: {}}
models:
  colours: {source: colours.onnx}
"""
MARKUP = "<img src=x onerror=alert(1)>"
"""A name that a page must show as text."""


async def apply(local, folder, text, **options):
    """Relative paths start at `folder`."""
    path = folder / "site.yaml"
    path.write_text(textwrap.dedent(text))
    async with contextlib.aclosing(local.gateway()) as gateway:
        return await LocalSite.read(path).apply(gateway, **options)


async def stream_status(cluster, name):
    return next((stream for stream in (await cluster.status()).streams if stream.name == name), None)
