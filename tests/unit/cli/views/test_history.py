"""The tables and CSV files of `events`, `counts` and `uptime`."""

import csv
import io

import pytest
from rich.console import Console

from dualplane.cli import terminal
from dualplane.cli.views import history as views
from dualplane.cli.views.spreadsheets import print_csv
from dualplane.schemas.api.history import CountRow, Counts, DownSpell, StoredEvent, StreamUptime, Uptime, ZoneOccupancy

BERLIN = "Europe/Berlin"


@pytest.fixture
def shown(capsys, monkeypatch):
    """The lines on a terminal of 80 columns."""
    monkeypatch.setattr(terminal, "stdout", Console(width=80, force_terminal=True, color_system=None))

    def show(text):
        terminal.report(text)
        return [line.rstrip() for line in capsys.readouterr().out.splitlines()]

    return show


def hour(start, *, down_s=0, off_s=0, **figures):
    watched_s = 3600 - down_s - off_s
    return CountRow(start=start, stream="shop/door", watched_s=watched_s, down_s=down_s, off_s=off_s, **figures)


def visits(entered, dwell_s):
    stays = {"mean_dwell_s": dwell_s, "longest_dwell_s": dwell_s and 3 * dwell_s}
    return {
        "entered": entered,
        "left": entered,
        "mean_occupancy": entered / 10,
        "peak_occupancy": entered // 4,
        **stays,
    }


COUNTS = Counts(
    timezone=BERLIN,
    by="hour",
    rows=[
        hour("2026-05-04T06:00+02:00", zone="porch", off_s=3600),
        hour("2026-05-04T07:00+02:00", zone="porch", **visits(0, None)),
        hour("2026-05-04T08:00+02:00", zone="porch", down_s=3600),
        hour("2026-05-04T09:00+02:00", zone="porch", down_s=720, **visits(12, 4.5)),
        hour("2026-05-04T10:00+02:00", zone="porch", **visits(36, 60)),
        hour("2026-05-04T11:00+02:00", zone="porch", off_s=3600),
    ],
    occupancy=[ZoneOccupancy(stream="shop/door", zone="porch", objects=2)],
)


def event(**fields):
    frame = {"id": "e", "stream": "shop/door", "run": "r", "seq": 1, "captured_at": 1, "time": "2026-05-04T03:10+02:00"}
    return StoredEvent(**frame, **fields)


def test_a_gap_in_the_counts_never_reads_as_zero(shown):
    assert shown(views.counts_tables(COUNTS)) == [
        "times in Europe/Berlin",
        "",
        "shop/door, zone porch (2 inside now)",
        "HOUR              ENTERED  LEFT  INSIDE  PEAK  STAY   LONGEST",
        "2026-05-04 07:00  0        0     0.0     0     -      -",
        "2026-05-04 08:00  down",
        "2026-05-04 09:00  12       12    1.2     3     4.5 s  14 s     down 12 min",
        "2026-05-04 10:00  36       36    3.6     9     60 s   3 min",
        "2026-05-04 11:00  off",
        "total             48       48    1.6     9     46 s   3 min    down 72 min",
    ]


def test_a_gap_is_an_empty_cell_in_csv(capsys):
    print_csv(views.count_rows(COUNTS))
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [(row["entered"], row["down_s"]) for row in rows[1:4]] == [("0", "0"), ("", "3600"), ("12", "720")]
    assert rows[0]["start"] == "2026-05-04T06:00:00+02:00"


def test_an_hour_that_comes_twice_is_told_apart(shown):
    rows = [hour(f"2025-10-26T02:00+0{n}:00", line="gate", left_to_right=n, right_to_left=0) for n in (2, 1)]
    lines = shown(views.counts_tables(Counts(timezone=BERLIN, by="hour", rows=rows)))
    assert [line.split()[-3:] for line in lines[-3:]] == [
        ["02:00+02", "2", "0"],
        ["02:00+01", "1", "0"],
        ["total", "3", "0"],
    ]


def test_a_long_event_folds_and_its_time_does_not(shown):
    leave = event(type="leave", zone="porch", label="person", seconds=4, seen=False, reason="the camera went down")
    assert shown(views.events_table([event(type="enter", zone="porch", occupancy=1, muted=True), leave], BERLIN)) == [
        "times in Europe/Berlin",
        "TIME                 STREAM     EVENT                                     INSIDE",
        "2026-05-04 03:10:00  shop/door  enter porch, muted                        1",
        "2026-05-04 03:10:00  shop/door  person leave porch after at least 4.0 s,  -",
        "                                end not seen: the camera went down",
    ]


@pytest.mark.parametrize("label", ["=1+1", "@home", "007", "=a\nb", "-x"])
def test_what_a_spreadsheet_would_compute_stays_text(capsys, label):
    print_csv([views.EVENT_COLUMNS, views.event_row(event(type="enter", label=label, box=(-1.5, 0, 10, 20)))])
    [row] = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (row["label"], row["x1"], row["x2"], row["zone"]) == ("'" + label.replace("\n", " "), "-1.5", "10", "")


def test_a_stream_that_was_ever_down_is_not_up_for_all_the_time(shown):
    start, end = "2026-05-04T00:00+02:00", "2026-05-11T00:00+02:00"
    spell = DownSpell(start=start, end=end, seconds=6, cause="camera", reason="the camera refused the connection")
    door = StreamUptime(stream="shop/door", start=start, end=end, up_s=604_794, down_s=6, share=0.99999, spells=[spell])
    assert shown(views.uptime_tables(Uptime(timezone=BERLIN, streams=[door]), all_spells=False)) == [
        "from 2026-05-04 00:00:00 to 2026-05-11 00:00:00, in Europe/Berlin",
        "STREAM     UPTIME  UP   DOWN  SPELLS",
        "shop/door  99.99%  7 d  6 s   1",
        "",
        "DOWN FROM            FOR  STREAM     WHY",
        "2026-05-04 00:00:00  6 s  shop/door  the camera refused the connection",
    ]
