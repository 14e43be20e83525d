"""Keeps TensorRT's engines, which take minutes to build, and the kernel timings that shorten the next build."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from dualplane.inference.devices import Device
from dualplane.schemas.errors import Unavailable

_LOCK_TIMEOUT_S = 3600


@dataclass(frozen=True)
class EngineCache:
    engines: Path
    timings: Path
    """Shared by all models on GPUs of one make."""

    @classmethod
    def under(cls, root: Path, device: Device, versions: str, recipe: Mapping[str, object]) -> "EngineCache":
        """`recipe` is all else that the engine depends on. ONNX Runtime's own names ignore even the weights."""
        make = root.absolute() / "tensorrt" / _digest([device.name, versions])
        return cls(make / _digest([device.uuid, recipe]), make / "timings")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """ONNX Runtime writes these files in place, so no other process may read them meanwhile."""
        import filelock

        try:
            self._make_folders()
            with filelock.FileLock(self.timings.with_suffix(".lock"), timeout=_LOCK_TIMEOUT_S):
                yield
        except filelock.Timeout:
            raise Unavailable("another process is still building a TensorRT engine; wait for it, or stop it") from None
        except OSError as error:
            raise Unavailable(
                f"cannot write to {self.engines} ({error.strerror}); set DUALPLANE_CACHE to a folder with room"
            ) from None

    def discard(self) -> bool:
        """Empties both folders. Returns whether there was an engine or a timing."""
        folders = [folder for folder in (self.engines, self.timings) if any(folder.iterdir())]
        for folder in folders:
            shutil.rmtree(folder)
        self._make_folders()
        return bool(folders)

    def _make_folders(self) -> None:
        for folder in (self.engines, self.timings):
            folder.mkdir(parents=True, exist_ok=True)


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
