"""What `job wait` and `job show` print of a video job."""

from dualplane.cli.terminal import report
from dualplane.cli.views.videos import job_details
from dualplane.gateway.jobs.views import past_view
from dualplane.schemas.api.jobs import Count, FileReport, VideoReport, VideoWork
from dualplane.schemas.records.jobs import JobRecord, PastJob

TOTALS = [Count(line="door", direction="left_to_right", count=7), Count(zone="till", count=0)]
RECORD = JobRecord(name="j", tenant="t", user="u", work=VideoWork(file="0" * 32, model="m"), submitted_at=0)
JOB = past_view(PastJob(name="j", job=RECORD, state="succeeded", ended_at=1, counts=TOTALS))


def printed(capsys, *arguments, **options):
    report(job_details(JOB, *arguments, **options))
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_the_totals_outlast_the_log(capsys):
    assert printed(capsys, None)[-2:] == ["line door left_to_right 7", "zone till entered 0"]


def test_counts_by_day_have_every_column_and_files_their_local_time(capsys):
    file = FileReport(
        name="a.ts", recording=1, starts_at=86_400, time_from="name", duration_s=9, frames=4, failure=None
    )
    counts = [TOTALS[0].model_copy(update={"group": "1970-01-02"})]
    lines = printed(capsys, VideoReport(timezone="+05:30", files=[file], counts=counts), "day", all_files=True)
    assert "a.ts 1 1970-01-02 05:30:00+05:30 name 9 s 4 -" in lines
    assert lines[-2:] == ["DAY door left_to_right till entered", "1970-01-02 7 0"]
