"""Takes a site file from this machine to the cluster: its model files, its labels and its paths."""

import asyncio
import os
from collections.abc import AsyncIterator
from pathlib import Path

from dualplane.cli.output import progress_bars
from dualplane.client.gateway import MODEL_TIMEOUT_S, GatewayClient
from dualplane.schemas.api import UPLOADED_MODEL_PREFIX, Applied
from dualplane.schemas.errors import DualplaneError, InvalidInput, NotFound, TooLarge
from dualplane.schemas.limits import MAX_MODEL_BYTES, MAX_SITE_BYTES, MIB
from dualplane.schemas.model_options import ModelSpec
from dualplane.schemas.site import Site, StreamSpec
from dualplane.schemas.sitefile import SiteFile, parse_site
from dualplane.vision.labels import resolve_labels
from dualplane.vision.sources import CATALOG, Progress, fetch_model, is_local, sha256_of


class LocalSite:
    """A site whose local references have been checked. Making one needs no cluster."""

    def __init__(self, site: Site, base: Path, file: SiteFile | None = None) -> None:
        self._file = file
        self._uploads: dict[str, Path] = {}
        try:
            models = {name: self._model(name, spec, base) for name, spec in site.models.items()}
            streams = {name: _stream(name, spec, base) for name, spec in site.streams.items()}
        except DualplaneError as error:
            raise self._located(error) from None
        self.site = site.model_copy(update={"models": models, "streams": streams})

    @classmethod
    def read(cls, path: Path) -> "LocalSite":
        try:
            with path.open("rb") as source:
                file = parse_site(source.read(MAX_SITE_BYTES + 1), str(path))
        except OSError as error:
            raise NotFound(f"cannot read the site file {path} ({error.strerror}); check the path") from None
        return cls(file.site, path.absolute().parent, file)

    def prefetch(self) -> None:
        """For a gateway on this machine, which shares our cache but could show no progress."""
        used = {model for stream in self.site.streams.values() for model in stream.models} - set(self.site.models)
        sources = {name: name for name in used & set(CATALOG)} | {
            name: model.source
            for name, model in self.site.models.items()
            if not model.source.startswith(UPLOADED_MODEL_PREFIX)
        }
        with progress_bars(in_bytes=True) as progress:
            for name, source in sources.items():
                try:
                    fetch_model(source, progress=progress)
                except DualplaneError as error:
                    raise self._located(type(error)(str(error), ("models", name, "source"))) from None

    async def apply(self, gateway: GatewayClient, *, dry_run: bool = False, prune: bool = False) -> Applied:
        with progress_bars(in_bytes=True) as progress:
            for sha256, path in self._uploads.items():
                try:
                    await gateway.call("HEAD", f"model-files/{sha256}")
                except DualplaneError:  # The reply to HEAD has no reason in it. The upload's will.
                    await gateway.call("GET", "status")
                    await gateway.call("PUT", f"model-files/{sha256}", _chunks(path, progress))
        try:
            query = {"dry_run": dry_run, "prune": prune}
            return await gateway.ask(Applied, "PUT", "site", self.site, query=query, timeout_s=MODEL_TIMEOUT_S)
        except DualplaneError as error:
            raise self._located(error) from None

    def _located(self, error: DualplaneError) -> DualplaneError:
        return self._file.locate(error) if self._file and error.path else error

    def _model(self, name: str, spec: ModelSpec, base: Path) -> ModelSpec:
        try:
            labels = resolve_labels(spec.labels, base)
        except DualplaneError as error:
            raise type(error)(str(error), ("models", name, "labels")) from None
        if not is_local(spec.source):
            return spec.model_copy(update={"labels": labels})
        path, where = _locate(spec.source, base), ("models", name, "source")
        try:
            if path.stat().st_size > MAX_MODEL_BYTES:
                raise TooLarge(f"a model file may have {MAX_MODEL_BYTES // MIB} MiB at most", where)
            sha256 = sha256_of(path)
        except OSError as error:
            raise NotFound(f"cannot read the model file {path} ({error.strerror}); check the path", where) from None
        self._uploads[sha256] = path
        return spec.model_copy(update={"labels": labels, "source": UPLOADED_MODEL_PREFIX + sha256})


def _locate(source: str, base: Path) -> Path:
    return base / os.path.expanduser(source)  # noqa: PTH111 - pathlib raises for a user that does not exist.


def _stream(name: str, spec: StreamSpec, base: Path) -> StreamSpec:
    """An absolute source is left alone, since it may exist only where the ingest service runs."""
    if spec.source is None or spec.source.startswith("/"):
        return spec
    where = ("streams", name, "source")
    if "://" in spec.source:
        raise InvalidInput("a source must be a video file or a folder of images, not a URL", where)
    path = (_locate(spec.source, base)).resolve()
    if not path.exists():
        raise NotFound(f"there is no file or folder {path}; a relative path starts at the site file", where)
    return spec.model_copy(update={"source": str(path)})


async def _chunks(path: Path, progress: Progress) -> AsyncIterator[bytes]:
    with await asyncio.to_thread(path.open, "rb") as file:
        size_bytes = file.seek(0, 2)
        file.seek(0)
        while chunk := await asyncio.to_thread(file.read, MIB):
            yield chunk
            progress(f"uploading {path.name}", file.tell(), size_bytes)
