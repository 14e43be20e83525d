"""The SQLite file of counts and rejected messages."""

import contextlib
import sqlite3
from collections import Counter

import pytest

from dualplane.outputs import stats
from dualplane.outputs.holds import LastSent
from dualplane.outputs.sink import OutputMessage, Subject
from dualplane.outputs.stats import OutputsDatabase
from dualplane.schemas.errors import Unavailable
from tests.support.services.outputs import write_sample_database


@pytest.mark.parametrize(("bound", "value"), [("MAX_KEPT", 3), ("MAX_KEPT_BYTES", 30)])
def test_past_its_bound_an_output_sheds_its_own_oldest_with_a_count(tmp_path, monkeypatch, bound, value):
    monkeypatch.setattr(stats, bound, value)
    for output, name in [("yard/other", "z"), *(("shop/hook", name) for name in "abcdee")]:
        OutputsDatabase(tmp_path).keep(output, OutputMessage(name, "shop/door", "enter", b"0123456789"), "no", 5.0)
    totals = OutputsDatabase(tmp_path).update({})
    assert [each.message.id for each in OutputsDatabase(tmp_path).rejected("shop/hook", 0, 10, None)] == ["c", "d", "e"]
    assert totals["shop/hook"].counts == Counter(rejected=5, shed=2)
    assert (totals["shop/hook"].losses, totals["yard/other"].kept) == ({"rejected_full": 5.0}, 1)


def test_the_file_of_a_later_release_is_left_alone(tmp_path):
    OutputsDatabase(tmp_path).handled_ids("shop/hook")
    with contextlib.closing(sqlite3.connect(tmp_path / "outputs" / "outputs.sqlite")) as db:
        db.execute(f"PRAGMA user_version = {stats.VERSION + 1}")
    with pytest.raises(Unavailable, match="of a later release; upgrade"):
        OutputsDatabase(tmp_path).update({})


def test_a_lost_queue_is_one_gap_however_many_services_count_it(tmp_path):
    for lost_at, now in [(1.0, 2.0), (1.0, 3.0), (9.0, 4.0), (9.0, 5.0)]:  # The gateway's clock may be ahead.
        OutputsDatabase(tmp_path).count_lost_queue("shop/hook", lost_at, now)
    assert OutputsDatabase(tmp_path).update({})["shop/hook"].counts == Counter(gaps=2)


def test_a_file_of_version_1_opens_whole(tmp_path):
    write_sample_database(tmp_path)
    db = OutputsDatabase(tmp_path)
    db.update({"shop/hook": stats.StatsChange(Counter(sent=2))})
    totals = db.update({})
    assert totals["shop/hook"].counts == Counter(sent=42, shed=3, gaps=1, failures=7, rejected=2)
    assert (totals["shop/hook"].losses, totals["shop/old"].counts) == ({"backlog_full": 1.7e9}, {"discarded": 5})
    assert db.handled_ids("shop/hook") == ["aa", "r1", "r2"]
    assert [row[1:] for row in db.rejected("shop/hook", 0, 10, None)] == [
        (OutputMessage(f"r{n}", "shop/door", "enter", b'{"seq":%d}' % n), 1.7e9, "it answers 422; see its log")
        for n in (1, 2)
    ]


def test_a_file_of_version_1_gains_cool_downs_and_keeps_the_newest(tmp_path, monkeypatch):
    monkeypatch.setattr(stats, "MAX_SUBJECTS", 2)
    path = write_sample_database(tmp_path)
    for at, zone in enumerate("abac"):
        change = stats.StatsChange(last_sent={Subject("shop/door", zone, "enter"): LastSent(at, None)})
        OutputsDatabase(tmp_path).update({"shop/hook": change})
    kept = OutputsDatabase(tmp_path).last_sent("shop/hook")
    assert {subject.place: last.at for subject, last in kept.items()} == {"a": 2, "c": 3}
    with contextlib.closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (1,), "an earlier release must still open it"
