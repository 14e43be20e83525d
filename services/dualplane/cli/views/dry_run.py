"""A dry run's verdict, in plain words."""

from collections.abc import Iterator

from dualplane.schemas.api.bodies import LoadFit
from dualplane.schemas.errors import cause_and_fix


def describe_fit(fit: LoadFit) -> Iterator[str]:
    cause, fix = cause_and_fix(fit.reason or "", "")
    yield {
        True: "the load fits",
        False: f"the load does not fit: {cause}",
        None: f"the load cannot be judged: {cause}",
    }[fit.fits]
    if fix:
        yield f"  fix: {fix}"
    for resource, share in sorted(fit.use.items(), key=lambda each: -each[1]):
        note = "  runs out first" if resource == fit.first_to_run_out else ""
        yield f"  {resource.replace('_', ' '):<11}{share:5.0%}{note}"
    if fit.survives_any_box:
        yield "it survives the loss of any one box, if the brokers do"
    for box, why in fit.vital_boxes.items():
        yield f"it does not survive the loss of {box}: {why}"
