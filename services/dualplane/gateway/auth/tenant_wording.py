"""What a tenant is told in place of a line that was written for the cluster's admin. Pure.

A line is recognised, and answered in words that are known to be the tenant's own business. One that is not recognised
gets a general answer, so a new line, or one that an earlier release stored, gives nothing away.
"""

import re
from collections.abc import Sequence

from dualplane.policy.placement.pool import BEING_MEASURED
from dualplane.schemas.api import causes
from dualplane.schemas.errors import DualplaneError, Forbidden, NotFound, Refused, Unauthorized, Unavailable
from dualplane.schemas.wire.reasons import HELD_BACK, LOSES_RESULTS

Rules = Sequence[tuple[str, str]]
"""A pattern for the whole line, and what is said instead. The first that matches counts."""

_SAME = r"\g<0>"
_TELL = "if this lasts, tell the cluster's admin"
_OUT_OF_ORDER = f"a part of the cluster is out of order; {_TELL}"

_WRONG_KEY = (r"(its secrets were sealed with another key); .*", r"\1; tell the cluster's admin")

_MOVES: Rules = (
    (r"\S+ (is draining|was gone|turned out to hold it|could not load the model)", _SAME),
    (r"there was room again", _SAME),
    (r"(\S+) cannot reach .*", r"\1 had lost its link to the frames"),
    (r"(\S+?)(?: was needed for a tenant's guarantee|'s GPU memory was needed)", r"the room on \1 was needed"),
    (
        r"\S+'s (compute|link) w.*|\S+ had \d+ streams .*|it made room .*",
        "the load had to be evened out",
    ),
)

_PLACEMENT: Rules = (
    (rf"model \S+ ({BEING_MEASURED}|is gone; apply it again)", _SAME),
    (r"tenant \S+ has a ceiling of \d+%, and [^/()]*", _SAME),
    (r"it is paused, because another tenant needs the [\w ]+ that it borrowed; [^/()]*", _SAME),
    (r"no worker is running; .*", "no worker is running; tell the cluster's admin"),
    (r"it needs a worker, but no scheduler .*", f"the cluster places no streams at the moment; {_TELL}"),
    (
        r".*? has room for \S+ of (the \S+ frames/s asked of [^\s;]+).*",
        r"the cluster has no room for \1; lower fps, or ask the cluster's admin for more",
    ),
    (r"\S+ (cannot run .* within \S+ s; raise the deadline, [\w ,]*or use a quicker model)", r"the cluster \1"),
    (r".*? cannot load (model [^\s:]+):.*", rf"no worker can load \1; {_TELL}"),
    (r".*? has (no device that the ceiling of tenant \S+ allows).*", r"there is \1; ask the cluster's admin for one"),
    (r".*; resume or mend one of them, .*", f"no worker takes streams at the moment; {_TELL}"),
    (r".*; lower fps, or add a worker", "the cluster has no room for it; lower fps, or ask the cluster's admin"),
)

_RECORDING_FAULT = (
    r"(?:has no video track|is not a video|has no frame that can be read|has over \d+ million pixels"
    r"|is damaged|is cut off)[^/()]*"
)
_STREAMS: Rules = (
    (f"{re.escape(HELD_BACK)}|{re.escape(LOSES_RESULTS)}", _SAME),
    (r"(another worker still holds it).*", rf"\1; {_TELL}"),
    *_PLACEMENT,
    _WRONG_KEY,
    (r"no ingest service is running .*", f"the cluster reads no sources at the moment; {_TELL}"),
    (r"the rest of the recording was removed [^/()]*", _SAME),
    (rf".*? ({_RECORDING_FAULT})", r"its recording \1"),
    (r".* (has another producer; [^/()]*)", r"it \1"),
    (r"its tracks cannot be saved: .*", f"its tracks cannot be saved; {_TELL}"),
)
_BY_CAUSE = {
    causes.UNPLACED: f"no worker can take it at the moment; {_TELL}",
    causes.MODEL: f"its worker cannot load its model; {_TELL}",
    causes.SOURCE: f"its source cannot be read, or its frames cannot be passed on; {_TELL}",
    causes.NOT_RUNNING: f"its worker cannot run it at the moment; {_TELL}",
}

_SPOOLS: Rules = ((r"its spool is full; .*", "its spool is full; ask the cluster's admin for a larger one"),)

_FRAMES_FAILED = r"\d+ of its \d+ frames failed; their lines in `dualplane job logs` say why"
_JOBS: Rules = (
    (rf"the file {_RECORDING_FAULT}|frame \d+ cannot be converted \(\w+\)[^/()]*|{_FRAMES_FAILED}", _SAME),
    (r"\d+ of its \d+ files could not be read in full .*", _SAME),
    (r"it (is being cancelled|is being preempted: |waits for the streams of tenant |alone would pass )[^/()]*", _SAME),
    (r"it (exited with code|could not be started|ran out of its|needs \d|needs GPUs)[^/()]*", _SAME),
    (r"its (command |container was removed|runner fell silent|tenant \S+ was removed)[^/()]*", _SAME),
    (r"(many of )?tenant \S+ (is at its ceiling|runs \d+ videos|jobs are ahead)[^/()]*", _SAME),
    (r"(the devices that it needs|streams use the devices|jobs that borrowed|restarts and outages)[^/()]*", _SAME),
    (r"no (runner|scheduler|ingest service) (is running|has a GPU)[^/()]*|runner \S+ is silent[^/()]*", _SAME),
    (r"the gateway has lost its video[^/()]*|model \S+ was removed", _SAME),
    (r"the image \S+ is (not|no longer) allowed[^/()]*", _SAME),
    (r"the runner \S+ no longer has .*", "its runner no longer has its GPU; submit the job again"),
    (r"runner \S+ .*", f"no runner that could run it takes jobs at the moment; {_TELL}"),
    (r"(cannot pull \S+|cannot (?:make|start) its \w+) \(.*\); ([^/()]*)", r"\1; \2"),
    (r"the gateway(?:'s disk| cannot write) .*", f"the cluster cannot store its results at the moment; {_TELL}"),
    *_STREAMS,
)

# An endpoint's faults are in our own words, and never quote its address.
_OUTPUTS: Rules = (
    _WRONG_KEY,
    (r"(.*its certificate is not trusted); .*", r"\1; check the host's name, or have the cluster's admin trust it"),
    (r"(it holds a rejected message), because .*", rf"\1, because the cluster cannot store it; {_TELL}"),
    (r"(RabbitMQ lacked its queue|its queue filled).*", "it may have lost messages; tell the cluster's admin"),
    (r"none of its streams .*|its alarms go with the link alone, because the endpoint .*", _SAME),
    (r"(its alarms go [\w ]+), because .*|(its links to pictures lack [^;]*); .*", rf"\1\2; {_TELL}"),
    (r".*(DUALPLANE_|outputs service|NATS|RabbitMQ).*", f"the cluster cannot send it at the moment; {_TELL}"),
    (r".*", _SAME),
)

_FAULTS: Rules = (
    (r"no worker answered within .*|the queue of .* is full or out of reach; .*|the page was silent .*", _SAME),
    (r"the request's body stopped .*|tenant \S+ may have .* at once; .*|the server is too busy .*", _SAME),
    (r"(the token is revoked here), .*", r"\1, and will be on the broker once that answers"),
    (r"(output \S+ keeps what it has not sent), since .*", r"\1; `dualplane output list` says why"),
    (r"the gateway(?:'s disk| cannot write) .*", f"the cluster cannot store this at the moment; {_TELL}"),
    (r"the links of tenant \S+ may have .* at once; .*", _SAME),
    (r"the history's database (did not answer in \S+ s; ask for a shorter period .*)", r"the history \1"),
    (r"(?i).*history.*", f"the cluster's history does not answer at the moment; {_TELL}"),
    (r".*outputs service.*", f"the cluster cannot reach its outputs at the moment; {_TELL}"),
    (r".*\bNATS\b.*", f"the cluster cannot store or look up changes at the moment; {_TELL}"),
    (r".*\bRabbitMQ\b.*", f"the cluster's broker does not answer at the moment; {_TELL}"),
)


def move_reason(line: str) -> str:
    return _reworded(line, _MOVES) or "the cluster had a better place for it"


def stream_reason(line: str, cause: str) -> str:
    """A camera's fault is written for its tenant already, since its results carry it."""
    return line if cause == causes.CAMERA else _reworded(line, _STREAMS) or _BY_CAUSE.get(cause, _OUT_OF_ORDER)


def spool_trouble(line: str) -> str:
    return _reworded(line, _SPOOLS) or "the cluster's disk takes no more of them; tell the cluster's admin"


def job_reason(line: str) -> str:
    return _reworded(line, _JOBS) or "the cluster cannot run it as it should; tell the cluster's admin"


def output_problem(line: str) -> str:
    return _reworded(line, _OUTPUTS) or _OUT_OF_ORDER


def request_error(error: DualplaneError) -> DualplaneError:
    """What is wrong with the request itself is said as it is. What is wrong with the cluster is not."""
    line = str(error)
    if isinstance(error, Unavailable):
        return type(error)(_reworded(line, _FAULTS) or _OUT_OF_ORDER)
    if isinstance(error, Unauthorized) and not isinstance(error, Forbidden) and not line.startswith("the token "):
        return Unavailable(_OUT_OF_ORDER)  # A broker has refused the gateway, and not the caller.
    if isinstance(error, Refused) and (refusal := re.fullmatch("(.*? was not admitted): (.*)", line, re.DOTALL)):
        return Refused(f"{refusal[1]}: {stream_reason(refusal[2], causes.UNPLACED)}")
    if isinstance(error, NotFound) and line.startswith("there is no tenant "):
        return NotFound("this token's tenant has been removed; ask the cluster's admin")
    if isinstance(error, NotFound) and line.startswith("RabbitMQ has no "):
        return NotFound(f"the broker has no such queue or tenant at the moment; {_TELL}")
    if line.startswith("the history's database "):
        return type(error)("the history cannot look for such a value; check the filters")
    return error


def _reworded(line: str, rules: Rules) -> str | None:
    for pattern, words in rules:
        if match := re.fullmatch(pattern, line, re.DOTALL):
            return match.expand(words)
    return None
