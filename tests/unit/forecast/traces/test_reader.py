import gzip
import io
import json
import tarfile

import pytest

from dualplane.forecast.traces import files, tables
from dualplane.forecast.traces.reader import read_trace
from dualplane.policy.jobs.facts import JobFacts
from dualplane.schemas.errors import InvalidInput, TooLarge

PLAIN = (
    "job_id,submit_s,duration_s,user,tenant,gpus,cpus\nb,5,97.5,Zoë,vc1,1,4\na,5,10,ben,vc2,0.5,\nc,0,3,007,vc1,8,1\n"
)
JOBS = [
    JobFacts("c", 0, 3, "007", "vc1", gpus=8, cpus=1),
    JobFacts("b", 5, 97.5, "Zoë", "vc1", gpus=1, cpus=4),
    JobFacts("a", 5, 10, "ben", "vc2", gpus=0.5),
]
HELIOS = """job_id,user,vc,gpu_num,cpu_num,node_num,state,submit_time,start_time,end_time,duration,queue
2,u1,vcA,4,16,1,FAILED,1970-01-01 08:00:00,1970-01-01 08:01:00,1970-01-01 08:05:09,249,60
3,u1,vcA,4,16,1,CANCELLED,1970-01-01 08:00:01,,,,
1,u2,vcB,0,1,1,COMPLETED,1970-01-01 00:00:10,1970-01-01 00:00:10,1970-01-01 00:00:10,0,0
"""
ALIBABA = {
    "pai_job_table": "j1,i1,u1,Terminated,100.0,460.0\nj2,i2,u1,Failed,110.0,120.0\nj3,i3,u2,Running,120.0,\n"
    "j4,i4,u2,Terminated,50.0,\nj5,i5,u2,Terminated,60.0,70.0\n",
    "pai_task_table": "j1,ps,2.0,Terminated,150.0,450.0,600.0,29.3,,\n"
    "j1,worker,4.0,Terminated,160.0,400.0,400.0,2,50.0,V100\n"
    "j2,worker,1.0,Failed,111.0,120.0,100.0,2,100.0,T4\nj3,worker,1.0,Running,121.0,,100.0,2,100.0,T4\n"
    "j4,worker,1.0,Terminated,55.0,75.0,50.0,2,25.0,MISC\n",
    "pai_group_tag_table": "i1,u1,V100,g1,bert\ni2,u1,,g2,\n",
    "pai_machine_spec": "m1,T4,96,512,2\n",
}
ALIBABA_JOBS = [
    JobFacts("j4", 50, 20, "u2", gpus=0.25, cpus=0.5, device="MISC"),
    JobFacts("j1", 100, 300, "u1", image="g1", gpus=2, cpus=28, device="V100"),
]


def attempt(start, end, *gpus):
    times = [f"1970-01-01 00:{each:02}:00" if isinstance(each, int) else each for each in (start, end)]
    return {"start_time": times[0], "end_time": times[1], "detail": [{"ip": "m", "gpus": ["g"] * n} for n in gpus]}


def philly_job(name, *attempts):
    about = {"status": "Pass", "vc": "v", "user": "u", "submitted_time": "1970-01-01 00:00:30"}
    return about | {"jobid": name, "attempts": attempts}


def tarred(name, text):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for member, data in ((f"._{name}", b"\0\5"), (name, text.encode())):
            info = tarfile.TarInfo(member)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return packed.getvalue()


@pytest.fixture
def read(tmp_path):
    def read_content(content):
        (tmp_path / "trace").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(tmp_path / "trace")

    return read_content


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        gzip.compress(PLAIN.encode()),
        tarred("jobs.csv", PLAIN),
        "\ufeff" + PLAIN.replace("\n", "\r\n\r\n"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        ("Jobs of May\n\n" + PLAIN.replace(",", ";").replace(".", ",") + ";;;\n").encode("cp1252"),
        "".join('"' + line.replace(",", '","') + '"\n' for line in PLAIN.splitlines()),
        PLAIN.replace("job_id", "Job ID").replace(",", ", "),
    ],
    ids=["plain", "gzip", "tar", "windows", "utf-16", "spreadsheet", "quoted", "typed"],
)
def test_jobs_come_by_submit_time_and_then_in_the_files_order_however_it_was_saved(read, content):
    assert read(content) == JOBS


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("d,1,soon,u,t,1,1", "duration_s is 'soon'; write a number"),
        ("d,1,-4,u,t,1,1", "duration_s is '-4'"),
        ("d,1,inf,u,t,1,1", "duration_s is 'inf'"),
        ("d,1,nan,u,t,1,1", "duration_s is empty"),
        ("d,,4,u,t,1,1", "submit_s is empty"),
        ('d,"1,234",4,u,t,1,1', "submit_s is '1,234'"),
        (",1,4,u,t,1,1", "job_id is empty"),
        ("Total,10,110.5,,,9.5,5", "a total and no job"),
        ("d,1,4", "3 cells, not 7"),
        ("d,1,4,Smith,Ann,t,1,1", "8 cells, not 7"),
        ('d,1,4,"u,t,1,1', "quote is not closed"),
    ],
)
def test_a_bad_row_is_reported_by_its_line(read, row, words):
    with pytest.raises(InvalidInput, match=f"trace, line 6: .*{words}"):
        read(f"{PLAIN}\n{row}\n")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "this is no trace"),
        ("job_id,submit_s,seconds\n1,2,3\n", "line 1: the header lacks duration_s"),
        ("job_id,submit_s,duration_s,gpus,GPUs\n", "gpus twice"),
        ("job_id,submit_s,duration_s\n", "holds no finished job"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:-12], "cut short"),
        ("job_id;submit_s;duration_s\n1;0;3.600\n", "line 2: .*a fraction or thousands"),
        (b"PK\x03\x04", "unpack it"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (HELIOS.replace("1970-01-01 08:00:01", "1/9/20 8:00"), "line 3: submit_time is '1/9/20 8:00'; write a time"),
        ('[\n{"jobid": "a", "attempts": []},\n{"jobid": "b"\n', "line 3: bad JSON"),
        ('[\n{"jobid": "a", "attempts": []},\n\n7]', "line 4: this is not a job"),
        ('[{"jobid":' + "[" * 100_000, "line 1: this is not a job"),
        (ALIBABA["pai_job_table"], "put pai_task_table.tar.gz or .csv beside it"),
    ],
    ids=lambda each: repr(each)[:30],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_fix(read, content, words):
    with pytest.raises(InvalidInput, match=words):
        read(content)


def test_a_missing_file_and_a_folder_without_a_trace_are_named(tmp_path):
    with pytest.raises(InvalidInput, match=r"cannot read .*absent"):
        read_trace(tmp_path / "absent")
    with pytest.raises(InvalidInput, match="name the trace's file"):
        read_trace(tmp_path)


def test_input_past_a_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 2000)
    for content in (PLAIN * 30, gzip.compress(b"\n" * 100_000), tarred("jobs.csv", "\n" * 100_000)):
        with pytest.raises(TooLarge):
            read(content)
    monkeypatch.setattr(tables, "MAX_JOBS", 2)
    with pytest.raises(InvalidInput, match="line 4: a trace may have 2 rows"):
        read(PLAIN)


def test_helios_by_its_folder(tmp_path, caplog):
    (tmp_path / "cluster_log.csv").write_text(HELIOS)
    assert read_trace(tmp_path) == [
        JobFacts("1", 10, 0, "u2", "vcB", cpus=1),
        JobFacts("2", 8 * 3600, 249, "u1", "vcA", gpus=4, cpus=16),
    ]
    assert "skipped 1 of 3 jobs" in caplog.text


@pytest.mark.parametrize("indent", [None, 2])
def test_philly_adds_up_attempts_and_skips_jobs_that_never_ended(read, caplog, indent):
    log = [
        philly_job("retried", attempt(1, 2, 8, 8), attempt("None", 3, 8, 8), attempt(5, 9, 8, 8)),
        philly_job("never started"),
        philly_job("still running", attempt(1, 2, 1), attempt(3, None, 1)),
        philly_job("no times", {"detail": []}),
    ]
    assert read(json.dumps(log, indent=indent)) == [JobFacts("retried", 30, 300, "u", "v", gpus=16)]
    assert "skipped 3 of 4 jobs" in caplog.text


@pytest.mark.parametrize("ending", [".csv", ".tar.gz"])
def test_alibaba_by_its_folder_or_any_of_its_tables(tmp_path, caplog, ending):
    for table, text in ALIBABA.items():
        (tmp_path / f"{table}{ending}").write_bytes(text.encode() if ending == ".csv" else tarred(f"{table}.csv", text))
    for path in (tmp_path, *tmp_path.iterdir()):
        assert read_trace(path) == ALIBABA_JOBS
    assert "skipped 3 of 5 jobs" in caplog.text


def test_alibaba_with_a_header_added_and_a_mistake_in_another_table(tmp_path):
    jobs, tasks = tmp_path / "renamed.csv", tmp_path / "pai_task_table.csv"
    jobs.write_text("job_name,inst_id,user,status,start_time,end_time\n" + ALIBABA["pai_job_table"])
    tasks.write_text(ALIBABA["pai_task_table"].replace(",", ";"))
    assert read_trace(jobs) == [job._replace(image="") for job in ALIBABA_JOBS]
    tasks.write_text(ALIBABA["pai_task_table"].replace("160.0", "x"))
    with pytest.raises(InvalidInput, match=r"pai_task_table\.csv, line 2: start_time is 'x'"):
        read_trace(jobs)
