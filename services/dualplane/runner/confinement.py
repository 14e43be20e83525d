"""All that a job's container gets, in the terms of Docker's API."""

import io
import tarfile
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any, Literal

from dualplane.schemas.control.jobs import JobAssignment
from dualplane.schemas.errors import Refused

RUNNER_LABEL = "dualplane.runner"
ASSIGNMENT_LABEL = "dualplane.duty.v1"
NETWORK = "dualplane-jobs"
VOLUME_PATH = PurePosixPath("/tenant")

_DATA_PATH = VOLUME_PATH / "data"
_NOBODY = 65534
_MOST_PROCESSES = 4096
_LEAST_CPU_SHARES = 2
_FIRST_TO_BE_KILLED = 1000


def name_of(part: Literal["job", "guard", "signalled"], runner: str, assignment: JobAssignment) -> str:
    """Docker refuses a second container of a name, whoever asks.

    `signalled` is an empty volume, since Docker keeps no record of a signal, and a container's labels cannot change.
    """
    return f"dualplane-{part}-{assignment.job}-{assignment.attempt.number}-{runner}"


def labels(runner: str, assignment: JobAssignment) -> dict[str, str]:
    return {
        RUNNER_LABEL: runner,
        ASSIGNMENT_LABEL: assignment.model_dump_json(exclude={"work": {"command", "env"}, "sealed": True}),
    }


def container_config(
    runner: str, assignment: JobAssignment, gpu_uuids: Mapping[str, str], volumes: Iterable[str], *, networked: bool
) -> dict[str, Any]:
    work = assignment.work
    if missing := [gpu for gpu in assignment.attempt.gpus if gpu not in gpu_uuids]:
        raise Refused(f"the runner {runner} no longer has {missing[0]}; submit the job again")
    gpus = [gpu_uuids[gpu] for gpu in assignment.attempt.gpus]
    variables = {
        "HOME": "/tmp",
        **work.env,
        "DUALPLANE_JOB": assignment.job,
        "DUALPLANE_ATTEMPT": str(assignment.attempt.number),
        "DUALPLANE_DATA": str(_DATA_PATH),
        # CUDA's images say `all`, which an engine whose default runtime is NVIDIA's would obey.
        "NVIDIA_VISIBLE_DEVICES": ",".join(gpus) or "void",
    }
    # In memory, and so within its limit. A volume that the image declares would be on disk, with none.
    scratch = {PurePosixPath("/", path) for path in ("/tmp", *volumes)}
    scratch = {path for path in scratch if not path.is_relative_to(VOLUME_PATH)}
    return {
        "Image": work.image,
        "Cmd": list(work.command) or None,
        "Env": [f"{name}={value}" for name, value in variables.items()],
        "User": f"{_NOBODY}:{_NOBODY}",
        "Labels": labels(runner, assignment),
        # When Docker itself stops, a program that saves its work and exits with 0 would seem to have succeeded.
        "StopSignal": "SIGKILL",
        "Healthcheck": {"Test": ["NONE"]},
        "HostConfig": {
            "PidMode": f"container:{name_of('guard', runner, assignment)}",
            "CapDrop": ["ALL"],
            "SecurityOpt": ["no-new-privileges:true"],
            "ReadonlyRootfs": True,
            "IpcMode": "private",
            "NetworkMode": NETWORK if networked else "none",
            "NanoCpus": round(work.cpus * 1e9),
            "CpuShares": _LEAST_CPU_SHARES,
            "Memory": work.memory,
            "MemorySwap": work.memory,
            "ShmSize": work.memory,
            "OomScoreAdj": _FIRST_TO_BE_KILLED,
            "PidsLimit": _MOST_PROCESSES,
            "Ulimits": [{"Name": "core", "Soft": 0, "Hard": 0}],
            "DeviceRequests": [{"Driver": "nvidia", "DeviceIDs": gpus, "Capabilities": [["gpu"]]}] if gpus else [],
            "Tmpfs": {str(path): f"exec,mode=1777,size={work.memory}" for path in sorted(scratch)},
            "Mounts": [_tenant_volume(assignment.tenant)],
            # The driver `local` is smaller, but loses the end of a line that is over 16 kB.
            "LogConfig": {"Type": "json-file", "Config": {"max-size": "128m", "max-file": "2"}},
        },
    }


def data_folder_archive() -> bytes:
    """To unpack in the volume. Its top belongs to root, and Docker has no call that changes that."""
    folder, archive = tarfile.TarInfo(_DATA_PATH.name), io.BytesIO()
    folder.type, folder.mode, folder.uid, folder.gid = tarfile.DIRTYPE, 0o755, _NOBODY, _NOBODY
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(folder)
    return archive.getvalue()


def _tenant_volume(tenant: str) -> dict[str, Any]:
    source = f"dualplane-tenant-{tenant}"
    return {"Type": "volume", "Source": source, "Target": str(VOLUME_PATH), "VolumeOptions": {"NoCopy": True}}
