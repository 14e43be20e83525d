"""Measures how fast the history stores events and answers questions, with 10 million events of 500 cameras.

    python -m benchmarks.history [--json] [--events N] [--databases sqlite,postgresql]

It needs 10 GB in the temporary folder, and PostgreSQL's programs. docs/developers/benchmarks.md describes the method.
"""

import argparse
import contextlib
import gc
import json
import random
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psycopg

from benchmarks.storing.filling import fill
from benchmarks.storing.site import CAMERAS, FIRST_DAY, RARE_LABEL, TENANT, TIMEZONE, results_of
from dualplane.history.batches import store_batch
from dualplane.history.store.history_store import HistoryStore
from dualplane.schemas.api.history import MAX_EVENTS_A_PAGE, CountQuery, EventQuery
from dualplane.schemas.codec import encode
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.limits import MIB
from dualplane.schemas.site.spec import Retention
from dualplane.schemas.units import DAY_S
from dualplane.schemas.wire.results import ResultBatch
from tests.support.databases.postgresql import running_postgresql

DATABASES = ("sqlite", "postgresql")
DAYS, MONTH = 300, 30
NOW = FIRST_DAY + DAYS * DAY_S
BATCH = 256
"""Messages to a commit. Under load the service has 256 to 512 in hand, and here each has only one event."""
_DAYS_STORED = 2
_STEPS_TRIMMED = 10


@dataclass
class Arm:
    """One database, with one length of past."""

    store: HistoryStore
    url: str | None
    days: range

    def some_period(self, days: int, rng: random.Random) -> dict[str, Any]:
        since = FIRST_DAY + rng.randint(self.days.start, self.days.stop - days) * DAY_S
        return {"since": since, "until": since + days * DAY_S, "timezone": TIMEZONE}


def cameras_day(arm: Arm, camera: str, rng: random.Random) -> int:
    """Each question builds its answer's JSON, and returns how many events or rows that has."""
    query, found = EventQuery(streams=camera, limit=MAX_EVENTS_A_PAGE, **arm.some_period(1, rng)), 0
    while True:
        page = arm.store.events(query)
        page.model_dump_json()
        found += len(page.events)
        if page.next is None:
            return found
        query = query.model_copy(update={"cursor": page.next})


def cameras_month(arm: Arm, camera: str, rng: random.Random) -> int:
    return _count(arm, CountQuery(streams=camera, **arm.some_period(MONTH, rng)))


def sites_month(arm: Arm, _: str, rng: random.Random) -> int:
    return _count(arm, CountQuery(streams=f"{TENANT}/*", total=True, **arm.some_period(MONTH, rng)))


def sites_latest(arm: Arm, _: str, __: random.Random, labels: tuple[str, ...] = ()) -> int:
    page = arm.store.events(EventQuery(streams=f"{TENANT}/*", since=0, until=NOW, labels=labels, timezone=TIMEZONE))
    page.model_dump_json()
    return len(page.events)


def rare_label(arm: Arm, camera: str, rng: random.Random) -> int:
    return sites_latest(arm, camera, rng, (RARE_LABEL,))


def _count(arm: Arm, query: CountQuery) -> int:
    answer = arm.store.counts(query, NOW)
    answer.model_dump_json()
    if not any(row.watched_s for row in answer.rows):
        raise DualplaneError("no camera was watched in these counts; mend the benchmark's reports")
    return len(answer.rows)


QUESTIONS: dict[Callable[[Arm, str, random.Random], int], int] = {
    cameras_day: 1000,
    cameras_month: 300,
    sites_latest: 30,
    rare_label: 30,
    sites_month: 2,
}
"""With how often each is asked of each arm."""
JUDGED = (cameras_day.__name__, cameras_month.__name__)


def time_questions(small: Arm, large: Arm, share: float) -> dict[str, dict[str, float]]:
    rng, figures = random.Random(0), {}
    for question, times in QUESTIONS.items():
        took_ms, sizes = defaultdict[str, list[float]](list), defaultdict[str, list[int]](list)
        for camera in rng.sample(CAMERAS * 2, max(round(times * share), 1)):
            for name, arm in rng.sample([("_tenth", small), ("", large)], 2):
                began = time.perf_counter()
                sizes[name].append(question(arm, camera, rng))
                took_ms[name].append(1000 * (time.perf_counter() - began))
        figures[question.__name__] = {
            f"{key}{name}": round(float(value), 1)
            for name, took in sorted(took_ms.items())
            for key, value in (
                ("p50_ms", np.percentile(took, 50)),
                ("p99_ms", np.percentile(took, 99)),
                ("largest_answer", max(sizes[name])),
            )
        }
    return figures


def time_storing(arm: Arm, events_a_day: int) -> float:
    """From the broker's bytes to the commit, as the service does it."""
    results = [result for day in range(DAYS, DAYS + _DAYS_STORED) for result in results_of(day, events_a_day)]
    bodies, before = [encode(ResultBatch(outcomes=[result])) for result in results], _stored(arm)
    began = time.perf_counter()
    for start in range(0, len(bodies), BATCH):
        store_batch(arm.store, TENANT, "events", bodies[start : start + BATCH], results[start].captured_at)
    took_s = time.perf_counter() - began
    return (_stored(arm) - before) / took_s


def time_trimming(arm: Arm) -> float:
    def oldest() -> int:
        with arm.store.database.reading() as connection:
            return connection.exec_driver_sql("SELECT min(number) FROM events").scalar()

    before, began = oldest(), time.perf_counter()
    for _ in range(_STEPS_TRIMMED):
        arm.store.trim({TENANT: Retention(max_size=2**20 * MIB)}, NOW)
    return (oldest() - before) / (time.perf_counter() - began)


def _stored(arm: Arm) -> int:
    return sum(each.events for each in arm.store.totals().events)


def _size_bytes(arm: Arm) -> int:
    if file := arm.store.database.file:
        return file.stat().st_size
    with arm.store.database.reading() as connection:
        return connection.exec_driver_sql("SELECT pg_database_size(current_database())").scalar()


@contextlib.contextmanager
def empty_arms(database: str) -> Iterator[list[Arm]]:
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(running_postgresql()) if database == "postgresql" else None
        arms = []
        for days in (range(DAYS - DAYS // 10, DAYS), range(DAYS)):
            url, folder = server and server.new_database(), stack.enter_context(tempfile.TemporaryDirectory())
            arms.append(Arm(stack.enter_context(contextlib.closing(HistoryStore(url, Path(folder)))), url, days))
        yield arms


def _fill(arm: Arm, events_a_day: int) -> None:
    fill(arm.store, arm.days, events_a_day)
    if arm.url:
        with psycopg.connect(arm.url, autocommit=True) as connection:
            connection.execute("VACUUM ANALYZE")  # As the server would have, over those days.
            connection.execute("CHECKPOINT")


def measure(events: int, databases: Sequence[str], share: float) -> dict[str, Any]:
    events_a_day, by_database = -(-events // DAYS), {}
    with contextlib.ExitStack() as stack:
        arms = {database: stack.enter_context(empty_arms(database)) for database in databases}
        began = time.perf_counter()
        with ThreadPoolExecutor(2) as threads:
            largest_first = [pair[n] for n in (1, 0) for pair in arms.values()]
            list(threads.map(lambda arm: _fill(arm, events_a_day), largest_first))
        fill_s = time.perf_counter() - began
        gc.collect()
        gc.freeze()  # As a service does once it has started.
        for database, (small, large) in arms.items():
            sizes = {"events": _stored(large), "events_tenth": _stored(small), "size_mib": _size_bytes(large) // MIB}
            questions = time_questions(small, large, share)
            judged = [questions[name] for name in JUDGED]
            by_database[database] = {
                "events_per_s": round(time_storing(large, events_a_day)),
                "query_p99_ms": max(each["p99_ms"] for each in judged),
                "growth_10x": round(max(each["p99_ms"] / each["p99_ms_tenth"] for each in judged), 2),
                "trimmed_per_s": round(time_trimming(large)),
                **sizes,
                **questions,
            }
    worst = {"events_per_s": min, "query_p99_ms": max, "growth_10x": max}
    figures = {key: pick(each[key] for each in by_database.values()) for key, pick in worst.items()}
    return {**figures, **by_database, "fill_s": round(fill_s)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--events", type=int, default=10_000_000, help="in the larger database")
    parser.add_argument("--databases", default=",".join(DATABASES), help="some of the default's, with commas")
    parser.add_argument("--quick", action="store_true", help="ask a tenth of the questions")
    arguments = parser.parse_args()
    if unknown := set(databases := arguments.databases.split(",")) - set(DATABASES):
        parser.error(f"there is no database {unknown.pop()!r}; choose from {', '.join(DATABASES)}")
    if arguments.events < 10 * DAYS:
        parser.error(f"--events must be at least {10 * DAYS}")
    try:
        figures = measure(arguments.events, databases, 0.1 if arguments.quick else 1.0)
    except (DualplaneError, OSError) as error:
        sys.exit(str(error))
    print(json.dumps(figures, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
