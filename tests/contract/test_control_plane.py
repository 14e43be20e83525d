import asyncio

import pytest

from dualplane.runtime.control.plane import Conflict
from dualplane.schemas.errors import Unavailable
from tests.support.waiting import eventually

ODD_NAMES = ["a.b", "a b", "a*", ">", "a=2Eb", "ü/門", "..", "era/"]


def contents(changes):
    return {entry.key: entry.value for entry in changes.entries}


async def test_a_message_reaches_every_subscriber_of_its_subject_and_no_other(control):
    sender, first, second = [await control.connect() for _ in range(3)]
    heard = {name: [] for name in ODD_NAMES}
    for name in ODD_NAMES:
        await first.subscribe(("inbox", name), heard[name].append)
        await second.subscribe(("inbox", name), heard[name].append)
    for name in ODD_NAMES:
        await sender.publish(("inbox", name), name.encode())
    await eventually(lambda: sum(map(len, heard.values())) >= 2 * len(ODD_NAMES))
    assert heard == {name: [name.encode()] * 2 for name in ODD_NAMES}


async def test_a_sender_hears_itself_in_order(control):
    plane, heard = await control.connect(), []
    await plane.subscribe(("beats",), heard.append)
    for number in range(50):
        await plane.publish(("beats",), b"%d" % number)
    await eventually(lambda: len(heard) == 50)
    assert heard == [b"%d" % number for number in range(50)]


async def test_any_text_is_a_key(control):
    plane = await control.connect()
    for name in ODD_NAMES:
        await plane.write(name, name.encode(), None)
    assert contents(await plane.changes(0)) == {name: name.encode() for name in ODD_NAMES}


async def test_of_racing_writers_exactly_one_wins(control):
    planes = [await control.connect() for _ in range(5)]
    revision = None
    for _ in range(2):  # A new key, then an existing one.
        writes = [plane.write("key", b"%d" % number, revision) for number, plane in enumerate(planes)]
        outcomes = await asyncio.gather(*writes, return_exceptions=True)
        [revision] = [outcome for outcome in outcomes if not isinstance(outcome, Conflict)]
        assert contents(await planes[0].changes(0)) == {"key": b"%d" % outcomes.index(revision)}


async def test_changes_has_the_latest_of_each_key_since_a_revision_deletions_included(control):
    plane = await control.connect()
    await plane.write("kept", b"1", None)
    changed, deleted = await plane.write("changed", b"1", None), await plane.write("deleted", b"1", None)
    before = await plane.changes(0)
    deleted = await plane.write("deleted", None, deleted)
    changed = await plane.write("changed", b"3", await plane.write("changed", b"2", changed))

    after = await plane.changes(before.revision)

    assert (before.from_start, after.from_start) == (True, False)
    assert [(e.key, e.value, e.revision) for e in after.entries] == [
        ("deleted", None, deleted),
        ("changed", b"3", changed),
    ]
    assert (await plane.changes(after.revision)).entries == []


async def test_a_long_backlog_is_read_whole_and_in_order(control):
    plane = await control.connect()
    revisions = [await plane.write(f"key {number}", b"%d" % number, None) for number in range(700)]
    revisions.append(await plane.write("key 300", None, revisions.pop(300)))
    changes = await plane.changes(0)
    assert [entry.revision for entry in changes.entries] == revisions
    assert contents(changes) == {f"key {number}": b"%d" % number for number in range(700)} | {"key 300": None}


async def test_a_forgotten_deletion_is_as_if_never_written_and_a_later_write_stays(control):
    plane = await control.connect()
    deletions = {key: await plane.write(key, None, await plane.write(key, b"1", None)) for key in ("gone", "back")}
    await plane.write("back", b"2", deletions["back"])
    for key, revision in deletions.items():
        await plane.forget(key, revision)
    assert [(entry.key, entry.value) for entry in (await plane.changes(0)).entries] == [("back", b"2")]
    assert await plane.write("gone", b"3", None) > deletions["back"]


async def test_a_deleted_key_is_written_again_only_by_who_saw_the_deletion(control):
    plane = await control.connect()
    deletion = await plane.write("key", None, await plane.write("key", b"1", None))
    with pytest.raises(Conflict):
        await plane.write("key", b"2", None)
    assert await plane.write("key", b"2", deletion) > deletion


async def test_revisions_keep_rising_when_the_store_is_lost(control):
    plane = await control.connect()
    old = await plane.write("key", b"1", None)
    await control.lose_store()

    changes = await plane.changes(old)

    assert (changes.from_start, changes.entries) == (True, [])
    with pytest.raises(Conflict):
        await plane.write("key", b"2", old)
    assert await plane.write("key", b"2", None) > old


async def test_without_a_connection_messages_vanish_and_the_store_says_so(control):
    plane = await control.connect()
    await plane.close()
    await plane.publish(("beats",), b"")
    with pytest.raises(Unavailable):
        await plane.changes(0)


@pytest.mark.parametrize("attempt", range(8))
async def test_services_that_start_together_make_one_store(control, attempt):
    planes = [await control.connect() for _ in range(6)]

    async def first_read(number):
        await asyncio.sleep(number * attempt / 10_000)
        return await planes[number].changes(0)

    assert len({changes.revision for changes in await asyncio.gather(*map(first_read, range(6)))}) == 1
