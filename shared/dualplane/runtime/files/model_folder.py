"""A folder of model files, each named by its SHA-256. A file that is there is whole."""

import asyncio
import hashlib
import re
import tempfile
from collections.abc import AsyncIterable
from pathlib import Path

from dualplane.runtime.files.writing import make_folder, move_into_place
from dualplane.schemas.errors import InvalidInput, TooLarge, Unavailable
from dualplane.schemas.limits import MAX_MODEL_BYTES, MIB


class ModelFolder:
    """The model files that a gateway keeps, or that a worker has cached."""

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir.absolute() / "models"

    def path(self, sha256: str) -> Path:
        if not re.fullmatch(r"[0-9a-f]{64}", sha256):
            raise InvalidInput("a model file is named by its SHA-256, in 64 lower-case hex digits")
        return self._folder / f"{sha256}.onnx"

    async def receive(self, sha256: str | None, chunks: AsyncIterable[bytes]) -> str:
        """Returns the file's hash. If the sender gave one, it must be that."""
        if sha256 is not None:
            self.path(sha256)  # Refuses a malformed hash before the file is read.
        digest = hashlib.sha256()
        try:
            await asyncio.to_thread(make_folder, self._folder)
            with tempfile.TemporaryDirectory(dir=self._folder, prefix=".partial-") as scratch:
                partial = Path(scratch, "model.onnx")
                with await asyncio.to_thread(partial.open, "wb") as file:
                    async for chunk in chunks:
                        if file.tell() + len(chunk) > MAX_MODEL_BYTES:
                            raise TooLarge(f"a model file may have {MAX_MODEL_BYTES // MIB} MiB at most")
                        digest.update(chunk)
                        await asyncio.to_thread(file.write, chunk)
                if sha256 not in (None, digest.hexdigest()):
                    raise InvalidInput("the model file changed on its way, for its hash differs; send it again")
                await asyncio.to_thread(move_into_place, partial, self.path(digest.hexdigest()))
        except OSError as error:
            raise Unavailable(f"cannot write a model file to {self._folder}: {error.strerror}") from None
        return digest.hexdigest()
