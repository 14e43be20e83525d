"""Made-up histories of jobs."""

import random
from pathlib import Path

from dualplane.policy.jobs.facts import JobFacts

SLOWDOWN = {"fast": 1.0, "slow": 3.0}
TRAINED_NETWORK = Path(__file__).with_name("durations.onnx")
"""Trained on `workload(500)`, for tests without PyTorch. tests/system/training says how to write it again."""


def workload(count, seed=0):
    """Each user's jobs alternate between short and thirty times as long, which a median of the last few misses."""
    chance, jobs, turns, at_s = random.Random(seed), [], [0, 0, 0], 0
    for number in range(count):
        user, device = chance.randrange(3), chance.choice(list(SLOWDOWN))
        turns[user] += 1
        at_s += chance.choice((0, 2000, 4000, 6000, 8000))
        duration_s = 10 * (user + 1) * 30 ** (turns[user] % 2) * SLOWDOWN[device] * chance.lognormvariate(0, 0.1)
        jobs.append(JobFacts(f"job-{number}", at_s, duration_s, f"user-{user}", "lab", "trainer", 1, 4, device))
    return jobs


def crowd(count, seed=0):
    """Many run at once, and some wait, share their second of submit, or take no time."""
    chance, jobs, at_s = random.Random(seed), [], 0
    for number in range(count):
        at_s += chance.choice((0, 0, 1, 10, 300))
        duration_s, wait_s = chance.choice((0, 10, 30, chance.lognormvariate(6, 2))), chance.choice((0, 0, 50))
        user, tenant, image, device = (chance.choice("ab") for _ in range(4))
        gpus = chance.choice((1, 8))
        jobs.append(JobFacts(f"job-{number}", at_s, duration_s, user, tenant, image, gpus, 4, device, wait_s))
    return jobs


def with_another_future(jobs, last, seed):
    """The same up to the submit of `jobs[last]`. What had not finished ends at another time, and other jobs follow."""
    chance, now_s = random.Random(seed), jobs[last].submit_s

    def changed(job):
        age_s = now_s - job.submit_s - job.wait_s
        if age_s < 0:
            return job._replace(wait_s=job.wait_s + chance.uniform(1, 99), duration_s=chance.uniform(0, 1e4))
        if job.submit_s < now_s and job.duration_s <= age_s:
            return job
        return job._replace(duration_s=age_s + chance.lognormvariate(5, 3))

    later = [job._replace(id=f"other-{job.id}", submit_s=now_s + job.submit_s) for job in crowd(len(jobs), seed + 1)]
    return [*map(changed, jobs[: last + 1]), *later[last + 1 :]]


def write_trace(folder, rows):
    """A trace file with one job for each time of submit and duration."""
    lines = [f"{number},{submit_s},{duration_s}" for number, (submit_s, duration_s) in enumerate(rows)]
    (folder / "trace.csv").write_text("\n".join(["job_id,submit_s,duration_s", *lines]) + "\n")
    return folder / "trace.csv"
