"""From a model's `source` to one ONNX file on this machine. Importing this needs only the base install."""

import contextlib
import functools
import hashlib
import mmap
import os
import posixpath
import re
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath

from dualplane.inference.files.cache import cache_dir, locked
from dualplane.inference.files.hub import HubFile, Progress, download
from dualplane.inference.files.processor_config import CONFIG_NAME, options_in_config
from dualplane.schemas.errors import DualplaneError, InvalidInput, NotFound, Unavailable, suggest, validated
from dualplane.schemas.site.models import ModelSpec

_HUB_PREFIX = "hf:"
_FORMS = "an ONNX file, hf:OWNER/REPO/FILE.onnx or a catalog name"
_LOCK_TIMEOUT_S = 1800
_JOINED_KEPT_S = 24 * 3600


@dataclass(frozen=True)
class CatalogEntry:
    """A model that is known by name, and the files that it is made from."""

    summary: str
    weights: HubFile
    class_names: HubFile | None = None
    """A `config.json` with `id2label`, for labels that are not built in."""
    threshold: float | None = None
    """A detector's default, from docs/results/models.md. A classifier reports its best classes at any score."""
    edition: int = 1
    """Part of the cached file's name. Raise it with any change to the files above or to the graph."""


CATALOG: Mapping[str, CatalogEntry] = {
    "detr-resnet-50": CatalogEntry(
        "finds people, vehicles and the other COCO objects",
        HubFile("facebook/detr-resnet-50", "model.safetensors", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"),
        threshold=0.9,
    ),
    "resnet-18": CatalogEntry(
        "sorts whole images into the 1,000 ImageNet classes",
        HubFile("timm/resnet18.a1_in1k", "model.safetensors", "491b427b45c94c7fb0e78b5474cc919aff584bbf"),
        HubFile("microsoft/resnet-50", "config.json", "34c2154c194f829b11125337b98c8f5f9965ff19"),
    ),
}


def is_local(source: str) -> bool:
    """Whether the source is written as a path. A bare word is taken for a catalog name, known or not."""
    if source in CATALOG or source.startswith(_HUB_PREFIX):
        return False
    return bool(re.search(r"[/\\]|\.[A-Za-z]\w*$", source))


def fetch_model(source: str, base: Path = Path(), progress: Progress | None = None) -> Path:
    """Blocks while it downloads or converts. A relative path starts at `base`.

    For a model with external data, the file is a copy that holds the weights too, so its hash follows them.
    """
    progress = progress or (lambda what, done, total: None)
    if not (source in CATALOG or source.startswith(_HUB_PREFIX) or is_local(source)):
        raise NotFound(f"the catalog has no model {source!r}, and a file needs a path; {suggest(source, CATALOG)}")
    try:
        if source in CATALOG:
            return _catalog_file(source, progress)
        path = _local_file(source, base) if is_local(source) else download(_hub_file(source), progress)
        from dualplane.inference.files.onnx_file import data_file_beside, joined_with_weights
    except ModuleNotFoundError as error:
        raise InvalidInput(
            f"fetching a model needs the package {error.name}; install dualplane[cpu] or dualplane[gpu]"
        ) from None
    if is_local(source):
        joined = joined_with_weights(path, functools.partial(data_file_beside, path))
    else:
        joined = joined_with_weights(path, functools.partial(_data_file_on_hub, _hub_file(source), path, progress))
    return _joined_file(path.name, joined) if joined else path


def with_published_options(spec: ModelSpec, base: Path = Path()) -> ModelSpec:
    """Adds what the catalog, or the publisher's configuration beside the file, says of options that were not given."""
    published: dict[str, object] = {}
    if spec.source in CATALOG:
        published = {"threshold": CATALOG[spec.source].threshold}
    elif not (spec.scale or spec.colour or spec.mean or spec.std):
        published = options_in_config(_processor_config(spec.source, base))
    return validated(ModelSpec, **published | spec.given)


def _processor_config(source: str, base: Path) -> bytes:
    """Only for a file that is named as Hugging Face's exporter names it: a folder may hold other models too."""
    path = PurePath(source.removeprefix(_HUB_PREFIX))
    if not path.name.startswith("model"):
        return b""
    # The hub keeps exports in a folder `onnx`, below the configuration.
    for folder in (path.parent, path.parent.parent) if path.parent.name == "onnx" else (path.parent,):
        with contextlib.suppress(OSError, RuntimeError, DualplaneError):
            if is_local(source):
                return (base / Path(folder).expanduser() / CONFIG_NAME).read_bytes()
            config = HubFile(_hub_file(source).repo, posixpath.join(*folder.parts[2:], CONFIG_NAME))
            return download(config, lambda what, done, total: None).read_bytes()
    return b""


def may_have_external_data(path: Path) -> bool:
    """Quick, and needs no ONNX library: each tensor that is kept in another file has this key."""
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(b"location") >= 0


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hub_file(source: str) -> HubFile:
    parts = source.removeprefix(_HUB_PREFIX).split("/")
    if len(parts) < 3 or {"", ".", ".."} & set(parts) or not parts[-1].lower().endswith(".onnx"):
        raise InvalidInput(f"{source!r} does not name an ONNX file on the hub; write hf:OWNER/REPO/FILE.onnx")
    return HubFile("/".join(parts[:2]), "/".join(parts[2:]))


def _data_file_on_hub(model: HubFile, path: Path, progress: Progress, location: str) -> Path:
    found = download(HubFile(model.repo, posixpath.join(posixpath.dirname(model.file), location)), progress)
    if found != path.parent / location:  # The hub's cache has a folder for each revision.
        raise Unavailable(f"{model.repo} changed on the hub while it was downloaded; try again")
    return found


def _joined_file(name: str, data: bytes) -> Path:
    """Each new export adds a copy, so those that nobody has asked for of late are removed."""
    copies = cache_dir().absolute() / "joined"
    path = copies / hashlib.sha256(data).hexdigest() / name
    with locked(copies.with_suffix(".lock"), [copies], f"joining {name} with its weights", _LOCK_TIMEOUT_S):
        path.parent.mkdir(exist_ok=True)
        if not path.is_file():
            _store(path, data)
        os.utime(path.parent)
        for folder in copies.iterdir():
            with contextlib.suppress(OSError):
                if time.time() - folder.stat().st_mtime > _JOINED_KEPT_S:
                    shutil.rmtree(folder)
    return path


def _local_file(source: str, base: Path) -> Path:
    if "://" in source:
        raise InvalidInput(f"a model's source cannot be a URL; give {_FORMS}")
    try:
        path = base / Path(source).expanduser()
        if path.is_dir():
            raise InvalidInput(f"{path} is a folder; name the ONNX file in it")
        if not path.is_file():
            raise NotFound(f"there is no model file {path}; give {_FORMS}")
    except (OSError, RuntimeError) as error:
        raise NotFound(f"cannot look for {source!r} ({error}); check the path") from None
    return path


def _catalog_file(name: str, progress: Progress) -> Path:
    """It is converted once, and then needs no network."""
    path = cache_dir().absolute() / "models" / f"{name}.{CATALOG[name].edition}.onnx"
    if not os.path.isfile(path):  # noqa: PTH113 - `Path.is_file` raises in a folder that cannot be read.
        with locked(path.with_suffix(".lock"), [path.parent], f"fetching {name}", _LOCK_TIMEOUT_S):
            if not path.is_file():  # Whoever held the lock may have built it.
                _store(path, _build(name, progress))
    return path


def _build(name: str, progress: Progress) -> bytes:
    from dualplane.inference.files.convert import convert

    entry = CATALOG[name]
    class_names = download(entry.class_names, progress) if entry.class_names else None
    weights = download(entry.weights, progress)
    progress(f"Converting {name}", 0, None)
    data = convert(name, weights, class_names)
    progress(f"Converting {name}", len(data), len(data))
    return data


def _store(path: Path, data: bytes) -> None:
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # Before the rename, or a power cut could leave a cut-off model in place.
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
