"""Uploaded videos, and jobs' plans and logs, on the gateway's disk. These calls block."""

import os
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dualplane.policy.videos.tally import Tally, TallyState
from dualplane.runtime.files.writing import move_into_place, sync_path
from dualplane.schemas.api.jobs import VideoWork
from dualplane.schemas.codec import Malformed, decode, encode
from dualplane.schemas.control.jobs import VideoPlan
from dualplane.schemas.errors import Refused, Unavailable
from dualplane.schemas.limits import MAX_CONTAINER_LOG_BYTES, MAX_TENANT_VIDEO_BYTES, MIB
from dualplane.schemas.records.jobs import JobRecord

_RESERVE_BYTES = 4096 * MIB
"""More than RabbitMQ wants free, which often has the same disk. Of a small disk, a quarter."""
UNUSED_VIDEO_S = 3600.0
_LONGEST_UPLOAD_S = 86_400.0
_LOG_KEPT_S = 30 * 86_400.0
_PIECE_BYTES = MIB


class JobFiles:
    """Where jobs' videos and logs lie, and how much of the disk they may take."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir.absolute()
        self._videos = self._state_dir / "jobs" / "videos"
        self._logs = self._state_dir / "jobs" / "logs"

    def video(self, tenant: str, file: str) -> Path:
        return self._videos / f"{file}.{tenant}"

    @contextmanager
    def new_video(self, tenant: str, size_bytes: int) -> Iterator[tuple[str, BinaryIO]]:
        """It has its whole size from the start, so that uploads under way count towards their tenant's limits.

        They do not count against other tenants, or one that never ended would keep the disk from them all.
        """
        path = self.video(tenant, file := secrets.token_hex(16))
        with _writing(self._videos):
            self.check_room_for_videos(tenant, size_bytes)
            try:
                with path.open("xb") as target:
                    target.truncate(size_bytes)
                    yield file, target
            except BaseException:
                path.unlink(missing_ok=True)
                raise

    def check_room_for_videos(self, tenant: str, size_bytes: int) -> None:
        with _writing(self._videos):
            own = []
            for each in os.scandir(self._videos):
                with suppress(FileNotFoundError):  # It has just been swept.
                    own += [each.stat()] if each.name[33:] == tenant else []
            if sum(stat.st_size for stat in own) + size_bytes > MAX_TENANT_VIDEO_BYTES:
                raise Refused(
                    f"a tenant's videos may have {MAX_TENANT_VIDEO_BYTES // 1024 // MIB} GiB together; "
                    "let its jobs finish, or cancel some"
                )
            self._require_room_for(sum(max(stat.st_size - 512 * stat.st_blocks, 0) for stat in own) + size_bytes)

    def write_video(self, target: BinaryIO, chunk: bytes) -> None:
        self._require_room_for(len(chunk))
        target.write(chunk)

    def sync_video(self, target: BinaryIO) -> None:
        target.flush()
        self._sync(Path(target.name))

    def sync_log(self, job: str) -> None:
        with _writing(self._logs / job):
            self._sync(*self._parts(job))

    def log(self, job: str, attempt: int) -> Path:
        return self._logs / job / f"{attempt:06}.log"

    def append_log(self, job: str, attempt: int, offset: int, data: bytes, *, succeeded: bool = False) -> int:
        """Safe to repeat. Returns the size that the attempt's log then has.

        Once a later attempt has begun, only one that has `succeeded` may add the rest of its output.
        """
        first = self.log(job, attempt)
        with _writing(first.parent):
            first.touch()
            self.check_room()
            parts = self._parts(job)
            size = sum(part.stat().st_size for part in parts if _attempt_of(part) == attempt)
            latest = max(map(_attempt_of, parts))
            room = max(MAX_CONTAINER_LOG_BYTES - sum(part.stat().st_size for part in parts), 0)
            if offset <= size and (succeeded or attempt == latest) and (fresh := data[size - offset :][:room]):
                # To add to an earlier part would shift what a follower has already read.
                path = parts[-1]
                if _attempt_of(path) != attempt:
                    path = first.with_name(f"{latest:06}_{len(parts):06}_{attempt:06}.log")
                with path.open("ab") as log:
                    size += log.write(fresh)
        return size

    def read_log(self, job: str, offset: int) -> bytes:
        """The next piece, over all attempts. Empty at the end."""
        for part in self._parts(job):
            if offset < (size := part.stat().st_size):
                with part.open("rb") as log:
                    log.seek(offset)
                    return log.read(min(_PIECE_BYTES, size - offset))
            offset -= size
        return b""

    def open_results(self, job: str) -> BinaryIO:
        path = self.log(job, 1)
        with _writing(path.parent):
            return path.open("a+b")

    def save_plan(self, job: str, plan: VideoPlan) -> None:
        self._replace(job, "plan", encode(plan))

    def plan(self, job: str) -> VideoPlan | None:
        try:
            return decode((self._logs / job / "plan").read_bytes(), VideoPlan)
        except FileNotFoundError:
            return None

    def save_tally(self, job: str, tally: Tally) -> None:
        self.sync_log(job)  # First, so that no power cut leaves the tally with lines that the log has lost.
        self._replace(job, "tally", encode(tally.state()))

    def tally(self, job: str, plan: VideoPlan) -> Tally:
        """Of the whole lines in the log."""
        tally, log = Tally.empty(plan), self.log(job, 1)
        with suppress(FileNotFoundError, Malformed):
            if (
                saved := decode((self._logs / job / "tally").read_bytes(), TallyState)
            ).size_bytes <= log.stat().st_size:
                tally = Tally(plan, saved)
        # What follows a line that a power cut has spoilt is run again.
        with suppress(FileNotFoundError, ValueError), log.open("rb") as lines:
            lines.seek(tally.size_bytes)
            while (line := lines.readline()).endswith(b"\n"):
                tally.add(line)
        return tally

    def save_failure(self, job: str, file: int, reason: str) -> None:
        self._replace(job, f"{file}.failure", reason.encode())

    def failures(self, job: str, plan: VideoPlan) -> dict[int, str]:
        """By its place in the plan, why a file could not be read in full."""
        found = {int(path.stem): path.read_bytes().decode() for path in (self._logs / job).glob("*.failure")}
        return {at: why for at, each in enumerate(plan.segments) if (why := each.failure or found.get(at))}

    def discard(self, tenant: str, files: Iterable[str], jobs: Iterable[JobRecord]) -> None:
        """Except for those that one of `jobs` needs."""
        for path in {self.video(tenant, file) for file in files}.difference(*map(self.videos_of, jobs)):
            path.unlink(missing_ok=True)

    def videos_of(self, job: JobRecord) -> set[Path]:
        if not isinstance(job.work, VideoWork):
            return set()
        segments = plan.segments if (plan := self.plan(job.name)) else []
        return {self.video(job.tenant, file) for file in (job.work.file, *(each.file for each in segments)) if file}

    def check_room(self) -> None:
        if _spare_bytes(self._logs) < 0:
            raise Unavailable("the gateway's disk is too full for jobs' files; free some")

    def sweep(self, jobs: Collection[str], videos: Collection[Path], used: Collection[Path], now: float) -> None:
        """Keeps the logs of `jobs` and the `videos`. One that was `used` goes at once, and all else when it is old."""
        ages_s = {path: now - path.stat().st_mtime for path in self._videos.glob("*") if path not in videos}
        # The first files of a large folder wait for as long as their tenant goes on uploading.
        uploading = {path.name[33:] for path, age_s in ages_s.items() if age_s <= UNUSED_VIDEO_S and path not in used}
        for path, age_s in ages_s.items():
            if path in used or path.name[33:] not in uploading or age_s > _LONGEST_UPLOAD_S:
                path.unlink(missing_ok=True)
        for folder in self._logs.glob("*"):
            if folder.name not in jobs and now - max(map(os.path.getmtime, (folder, *folder.iterdir()))) > _LOG_KEPT_S:
                shutil.rmtree(folder, ignore_errors=True)

    def _replace(self, job: str, name: str, data: bytes) -> None:
        path = self._logs / job / name
        with _writing(path.parent):
            (temporary := path.with_name(f"{secrets.token_hex(4)}.new")).write_bytes(data)
            move_into_place(temporary, path)
            self._sync(path)

    def _sync(self, *files: Path) -> None:
        """With the folders that lead to them, which may be new too."""
        folders = {folder for file in files for folder in file.parents if folder.is_relative_to(self._state_dir)}
        for path in (*files, *folders):
            sync_path(path)

    def _require_room_for(self, size_bytes: int) -> None:
        if _spare_bytes(self._videos) < size_bytes:
            raise Refused("the gateway's disk has no room for this video; let other jobs finish, or free some")

    def _parts(self, job: str) -> list[Path]:
        return sorted((self._logs / job).glob("*.log"))


def _spare_bytes(folder: Path) -> int:
    disk = shutil.disk_usage(folder)
    return disk.free - min(disk.total // 4, _RESERVE_BYTES)


def _attempt_of(part: Path) -> int:
    return int(part.stem.rpartition("_")[2])


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise Unavailable(f"the gateway cannot write a job's file ({error.strerror}); check its disk") from None
