"""The one problem that a lost or wrong key makes, however much was sealed with it. Pure."""

from collections.abc import Iterator

from dualplane.policy.cluster.records import Records
from dualplane.schemas.api import causes
from dualplane.schemas.api.status import Problem
from dualplane.schemas.records.cluster import OutputRecord, StreamRecord
from dualplane.schemas.records.keys import Purpose, key_fix


def key_problems(records: Records) -> Iterator[Problem]:
    """The gateway's records are open, unless it lacks their key."""
    sealed: dict[Purpose, list[str]] = {
        "cameras": [name for name, stream in records.of(StreamRecord).items() if stream.sealed],
        "outputs": [name for name, output in records.of(OutputRecord).items() if output.sealed],
    }
    if purposes := [purpose for purpose, names in sealed.items() if names]:
        counts = " and ".join(f"{len(sealed[purpose])} of the {purpose}" for purpose in purposes)
        yield Problem(
            subject="secrets",
            message=f"those of {counts} were sealed with a key that the gateway does not have",
            fix=key_fix(*purposes),
            cause=causes.KEY_LOST,
            streams=sorted(sealed["cameras"]),
        )
