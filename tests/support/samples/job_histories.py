"""Made-up histories of jobs."""

import random

from dualplane.policy.jobs.facts import JobFacts

SLOWDOWN = {"fast": 1.0, "slow": 3.0}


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
