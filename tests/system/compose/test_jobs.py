"""Jobs in the stack, with a runner on the stack's own engine."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from dualplane.schemas.limits import MIB
from tests.support.compose.stack import Stack
from tests.support.examples import COLOURS
from tests.support.waiting import PATIENCE_S, until

pytestmark = pytest.mark.docker

IMAGE = "stand-in/python"
TRAINING = """
checkpoint=$DUALPLANE_DATA/$DUALPLANE_JOB
trap 'echo kept >$checkpoint; echo saved; exit 1' TERM
trap 'echo done; exit 0' USR1
echo attempt $DUALPLANE_ATTEMPT $(cat $checkpoint 2>/dev/null)
while true; do sleep 0.2; done
"""
SELF_PORTRAIT = """
import json, os, pathlib
def first(*names):
    paths = (pathlib.Path("/sys/fs/cgroup", name) for name in names)
    return next(path.read_text().split()[0] for path in paths if path.exists())
status = dict(line.split(":\\t") for line in open("/proc/self/status").read().splitlines())
print(json.dumps({
    "user": os.getuid(),
    "capabilities": int(status["CapBnd"], 16),
    "no_new_privileges": status["NoNewPrivs"],
    "interfaces": os.listdir("/sys/class/net"),
    "read_only": [path for path in ("/", "/tmp", "/var/tmp") if os.statvfs(path).f_flag & os.ST_RDONLY],
    "scratch": os.statvfs("/tmp").f_blocks * os.statvfs("/tmp").f_frsize,
    "data": os.listdir(os.environ["DUALPLANE_DATA"]),
    "word": os.environ["WORD"],
    "quota": first("cpu.max", "cpu/cpu.cfs_quota_us"),
    "is_lightest": first("cpu.weight", "cpu/cpu.shares") in ("1", "2"),
    "processes": first("pids.max", "pids/pids.max"),
}), flush=True)
bytearray(b"x") * 200_000_000
"""


class NoImages(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)

    def do_HEAD(self):
        self.send_error(404)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def with_runner(stack):
    socket = {"DUALPLANE_DOCKER_SOCKET": stack.engine.folder / "socket", "DUALPLANE_JOB_CORES": 2}
    same = Stack(stack.engine, stack.clone, stack.name, **stack.variables, **socket)
    same.compose("up", "--detach", "--no-deps", "runner")
    yield same
    same.compose("rm", "--stop", "--force", "runner")


@pytest.fixture(scope="module")
def jobs(with_runner):
    with with_runner.connect() as cluster:
        yield cluster.jobs


@pytest.fixture
def empty_registry():
    with HTTPServer(("127.0.0.1", 0), NoImages) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def log_of(jobs, job):
    return b"".join(jobs.logs(job.id)).decode()


def containers_of(stack, job):
    return stack.engine.docker("ps", "--all", "--quiet", "--filter", f"name=dualplane-job-{job.id}").stdout.split()


def metrics_url(stack, service):
    networks = stack.containers(service)[0]["NetworkSettings"]["Networks"]
    return f"http://{networks[f'{stack.name}_management']['IPAddress']}:9470/metrics"


def history_size(url):
    return float(re.search(r"(?m)^dualplane_job_history (.+)", httpx.get(url, trust_env=False).text)[1])


def test_a_video_job_answers_every_frame_in_order(jobs, real_site):
    job = jobs.submit_video(real_site["DUALPLANE_FOOTAGE"] / "gate.mp4", model="colours", tenant="shop")
    assert jobs.wait(job.id, timeout_s=PATIENCE_S).state == "succeeded"
    labels = [json.loads(line)["classes"][0]["label"] for line in log_of(jobs, job).splitlines()]
    assert labels == [colour for colour in COLOURS for _ in range(10)]


def test_a_job_is_preempted_runs_again_outlives_its_runner_and_is_learned_from(with_runner, jobs):
    def train():
        return jobs.submit_container(IMAGE, ["sh", "-c", TRAINING], cpus=1.2, memory="64MiB", tenant="shop")

    borrower = train()
    until(lambda: log_of(jobs, borrower) == "attempt 1\n")
    owner = jobs.submit_container(IMAGE, ["sleep", "0.5"], cpus=0.9, memory="64MiB", tenant="lab")
    assert jobs.wait(owner.id, timeout_s=PATIENCE_S).state == "succeeded"
    until(lambda: "attempt 2" in log_of(jobs, borrower))
    [container] = containers_of(with_runner, borrower)

    with_runner.compose("up", "--detach", "--no-deps", "--force-recreate", "runner")
    with_runner.engine.docker("kill", "--signal", "USR1", container)

    ended = jobs.wait(borrower.id, timeout_s=PATIENCE_S)
    assert (ended.state, ended.exit_code, ended.preemptions) == ("succeeded", 0, 1)
    assert log_of(jobs, borrower) == "attempt 1\nsaved\nattempt 2 kept\ndone\n"
    predictor = metrics_url(with_runner, "predictor")
    until(lambda: history_size(predictor) >= 2)
    again = train()
    predicted = until(lambda: jobs.get(again.id).predicted_duration)
    assert predicted.low_s <= ended.ended_at - ended.started_at <= predicted.high_s

    assert jobs.wait(jobs.cancel(again.id).id, timeout_s=PATIENCE_S).state == "cancelled"
    until(lambda: not containers_of(with_runner, borrower) + containers_of(with_runner, again))
    with with_runner.connect() as cluster:
        until(lambda: any(row.tenant == "lab" and row.by_device["cpu"] > 0 for row in cluster.usage().rows))


def test_a_job_has_its_limits_and_no_privileges(jobs):
    needs = {"cpus": 0.5, "memory": "64MiB", "tenant": "yard", "env": {"WORD": "a 'b' $c"}}
    job = jobs.submit_container(IMAGE, ["python", "-c", SELF_PORTRAIT], **needs)
    ended = jobs.wait(job.id, timeout_s=PATIENCE_S)
    assert json.loads(log_of(jobs, job)) == {
        "user": 65534,
        "capabilities": 0,
        "no_new_privileges": "1",
        "interfaces": ["lo"],
        "read_only": ["/", "/var/tmp"],
        "scratch": 64 * MIB,
        "data": [],  # Nothing of the other tenant's.
        "word": "a 'b' $c",
        "quota": "50000",
        "is_lightest": True,
        "processes": "4096",
    }
    assert (ended.state, ended.reason) == ("failed", "it ran out of its 64 MiB of memory; submit it with more")


def test_a_missing_image_or_command_ends_the_job_with_the_fix(jobs, empty_registry):
    asked = {f"{empty_registry}/missing": "pull it by hand", IMAGE: "check that the image has it"}
    submitted = {image: jobs.submit_container(image, ["missing"], memory="64MiB") for image in asked}
    for image, fix in asked.items():
        ended = jobs.wait(submitted[image].id, timeout_s=PATIENCE_S)
        assert (ended.state, fix in ended.reason) == ("failed", True), ended.reason


def test_the_runner_is_on_the_workers_box_and_holds_no_more_than_it_needs(with_runner):
    with with_runner.connect() as cluster:
        assert {worker.host for worker in cluster.status().workers} == {"dualplane"}
    look = 'check-ready; echo "$DUALPLANE_BOX"; ls /run/secrets'
    found = until(
        lambda: re.fullmatch(r"(?s)ready\n(.*)", with_runner.compose("exec", "runner", "sh", "-c", look).stdout)
    )
    assert found[1].split() == ["dualplane", "dualplane_files_token", "dualplane_jobs_key", "dualplane_nats_url"]


def test_no_runner_starts_without_its_profile_and_the_one_for_gpus_would_not_do_without_them(engine, clone):
    def runners(file, *profile):
        config = Stack(engine, clone, "profiles").compose("-f", file, *profile, "config", "--format", "json").stdout
        services = json.loads(config)["services"]
        return {name: each["environment"]["DUALPLANE_DEVICE"] for name, each in services.items() if "runner" in name}

    for file in ("compose.yaml", "compose.join.yaml"):
        assert runners(file) == {}
        assert runners(file, "--profile", "jobs") == {"runner": "cpu"}
        assert runners(file, "--profile", "jobs-gpu") == {"runner-gpu": "cuda"}
