"""A container job as prediction and replay see it, whether it comes from the history or from a trace."""

from typing import NamedTuple


class JobFacts(NamedTuple):
    """What is known of one job. Unknown text is empty, and an unknown number is 0."""

    id: str
    submit_s: float
    duration_s: float | None
    """None until it has finished."""
    user: str = ""
    tenant: str = ""
    image: str = ""
    """Or whatever else names its program."""
    gpus: float = 0.0
    cpus: float = 0.0
    device: str = ""
    """The kind that it ran on."""
    wait_s: float = 0.0
    """Until it started. In a trace it counts as 0, so that a job finishes at `submit_s + duration_s`."""
