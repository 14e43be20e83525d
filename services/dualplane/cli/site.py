"""Takes a site file from this machine to the cluster: its model files, labels, camera list, secrets and paths."""

import asyncio
import importlib.util
import os
from collections.abc import AsyncIterator
from pathlib import Path

from dualplane.cli.terminal import progress_bars, say, stderr
from dualplane.client.gateway import MODEL_TIMEOUT_S, GatewayClient
from dualplane.inference.files.hub import Progress
from dualplane.inference.sources import (
    CATALOG,
    fetch_model,
    is_local,
    may_have_external_data,
    sha256_of,
    with_published_options,
)
from dualplane.schemas.api.bodies import UPLOADED_MODEL_PREFIX, Applied
from dualplane.schemas.errors import DualplaneError, InvalidInput, KeyPath, NotFound, TooLarge
from dualplane.schemas.limits import MAX_MODEL_BYTES, MAX_SITE_BYTES, MIB
from dualplane.schemas.site.camera_list import parse_cameras
from dualplane.schemas.site.cameras import is_camera
from dualplane.schemas.site.models import ModelSpec
from dualplane.schemas.site.secrets import resolve_secrets
from dualplane.schemas.site.site_file import SiteFile, parse_site
from dualplane.schemas.site.spec import Site, StreamSpec
from dualplane.vision.labels import resolve_labels


class LocalSite:
    """A site whose local references have been checked. Making one needs no cluster."""

    def __init__(self, site: Site, base: Path, file: SiteFile | None = None, list_base: Path | None = None) -> None:
        """Relative paths start at `base`, and those of the camera list at `list_base`."""
        self._file = file
        self._uploads: dict[str, Path] = {}
        try:
            models = {name: self._model(name, spec, base) for name, spec in site.models.items()}
            rows = [name for name in file.listed if not file.template_of(("streams", name, "source"))] if file else []
            bases = dict.fromkeys(rows, list_base or base)
            streams = {name: _stream(name, spec, bases.get(name, base)) for name, spec in site.streams.items()}
            outputs = {
                name: resolve_secrets(spec, os.environ, ("outputs", name)) for name, spec in site.outputs.items()
            }
        except DualplaneError as error:
            raise self._located(error) from None
        self.site = site.model_copy(update={"models": models, "streams": streams, "outputs": outputs})

    @classmethod
    def read(cls, path: Path) -> "LocalSite":
        file, base = parse_site(_read(path, "site file"), str(path)), path.absolute().parent
        if file.site.cameras is None:
            return cls(file.site, base, file)
        list_path = _locate(file.site.cameras, path.parent)
        try:
            data = _read(list_path, "camera list", ("cameras",))
        except NotFound as error:
            raise file.locate(error) from None
        cameras = parse_cameras(data, str(list_path), file.templates)
        for warning in cameras.warnings:
            say(f"warning: {warning}")
        file = file.with_cameras(cameras)
        return cls(file.site, base, file, list_path.absolute().parent)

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

    async def apply(
        self, gateway: GatewayClient, *, dry_run: bool = False, prune: bool = False, erase_history: bool = False
    ) -> Applied:
        with progress_bars(in_bytes=True) as progress:
            for sha256, path in self._uploads.items():
                try:
                    await gateway.call("HEAD", f"model-files/{sha256}")
                except DualplaneError:  # The reply to HEAD has no reason in it. The upload's will.
                    await gateway.call("GET", "status")
                    await gateway.call("PUT", f"model-files/{sha256}", _chunks(path, progress))
        try:
            query = {"dry_run": dry_run, "prune": prune, "erase_history": erase_history}
            with stderr.status("waiting for the cluster, which first loads and times any new model"):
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
        if "://" in spec.source:  # Not repeated, since it may hold a login.
            raise InvalidInput(
                "a model's source cannot be a URL; download the file, and give its path", ("models", name, "source")
            )
        if not is_local(spec.source):
            return spec.model_copy(update={"labels": labels})
        path, where = _locate(spec.source, base), ("models", name, "source")
        try:
            if path.stat().st_size > MAX_MODEL_BYTES:
                raise TooLarge(f"a model file may have {MAX_MODEL_BYTES // MIB} MiB at most")
            # The base install cannot join them. It sends the file as it is, and the gateway says what is missing.
            if may_have_external_data(path) and importlib.util.find_spec("onnx"):
                path = fetch_model(spec.source, base)
            sha256 = sha256_of(path)
        except DualplaneError as error:
            raise type(error)(str(error), where) from None
        except OSError as error:
            raise NotFound(f"cannot read the model file {path} ({error.strerror}); check the path", where) from None
        self._uploads[sha256] = path
        spec = with_published_options(spec, base)  # The gateway gets only the model's own file.
        return spec.model_copy(update={"labels": labels, "source": UPLOADED_MODEL_PREFIX + sha256})


def _read(path: Path, what: str, where: KeyPath = ()) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_SITE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise NotFound(f"cannot read the {what} {path} ({cause}); check the path", where) from None


def _locate(source: str, base: Path) -> Path:
    return base / os.path.expanduser(source)  # noqa: PTH111 - pathlib raises for a user that does not exist.


def _stream(name: str, spec: StreamSpec, base: Path) -> StreamSpec:
    """An absolute source is left alone, since it may exist only where the ingest service runs."""
    spec = resolve_secrets(spec, os.environ, ("streams", name))
    if spec.source is None or spec.source.startswith("/") or is_camera(spec.source):
        return spec
    where = ("streams", name, "source")
    if "://" in spec.source:
        raise InvalidInput("this kind of URL cannot be read; a camera's starts with rtsp://, rtmp:// or http://", where)
    path = _locate(spec.source, base)
    if os.path.exists(path):  # noqa: PTH110 - pathlib raises for a name that is too long.
        return spec.model_copy(update={"source": str(path.resolve())})
    if any(mark in spec.source for mark in "@?=:"):  # Likely a URL that lacks its scheme, so it is not repeated.
        raise NotFound("the source is no file or folder; if it is a camera, start it with rtsp:// or http://", where)
    raise NotFound(f"there is no file or folder {path}; a relative path starts at the file that names it", where)


async def _chunks(path: Path, progress: Progress) -> AsyncIterator[bytes]:
    with await asyncio.to_thread(path.open, "rb") as file:
        size_bytes = file.seek(0, 2)
        file.seek(0)
        while chunk := await asyncio.to_thread(file.read, MIB):
            yield chunk
            progress(f"uploading {path.name}", file.tell(), size_bytes)
