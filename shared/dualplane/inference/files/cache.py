"""The folder in which converted models and TensorRT's engines are kept, and which processes share."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path

from dualplane.schemas.errors import Unavailable

AROUND_WAITS: ContextVar[Callable[[], contextlib.AbstractContextManager[None]]] = ContextVar(
    "around_waits", default=contextlib.nullcontext
)
"""Is entered while a lock is awaited, so that a worker does not take another process's work for a hang of its own."""


def cache_dir() -> Path:
    import platformdirs

    return Path(os.environ.get("DUALPLANE_CACHE") or platformdirs.user_cache_dir("dualplane")).expanduser()


@contextlib.contextmanager
def locked(lock: Path, folders: Sequence[Path], activity: str, timeout_s: float) -> Iterator[None]:
    """Makes the folders, and keeps other processes out of them."""
    import filelock

    try:
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as held:
            with AROUND_WAITS.get()():
                held.enter_context(filelock.FileLock(lock, timeout=timeout_s))
            yield
    except filelock.Timeout:
        raise Unavailable(f"another process is still {activity}; wait for it, or stop it") from None
    except OSError as error:
        raise Unavailable(
            f"cannot write to {folders[0]} ({error.strerror}); set DUALPLANE_CACHE to a folder with room"
        ) from None
