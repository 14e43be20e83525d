"""Two tenants ask one `dualplane up` what happened: by command, SDK and HTTP."""

import csv
import io
import json
import time
from types import SimpleNamespace

import httpx
import pytest
import simplejpeg

from dualplane.client import Forbidden, NotFound, blocking
from dualplane.runtime.control.keys import Keys
from dualplane.schemas.api.picture_links import picture_link
from tests.support.commands import json_lines, one_error, run
from tests.support.samples.models import square_jpeg
from tests.support.sites import MODELS
from tests.support.waiting import PATIENCE_S, until

pytestmark = pytest.mark.brokers

STREAM = {
    "model": "squares",
    "delivery": "lossless",
    "zones": {"dock": {"points": [[0.5, 0], [1, 0], [1, 1], [0.5, 1]]}},
    "lines": {"fence": {"points": [[0.5, 0], [0.5, 1]]}},
}
THERE_AND_BACK = [*range(0, 96, 8), *range(96, -8, -8), 0, 0, 0, 0]
WALKS = {"shop/porch": 2, "yard/porch": 1}


def walk(cluster, stream, times):
    """Returns the events, as a subscriber got them."""
    places = THERE_AND_BACK * times
    start = time.time() - len(places) / 4
    with cluster.subscribe(stream) as results, cluster.publish(stream) as sending:
        for number, x in enumerate(places):
            sending.send(square_jpeg(x, 48), captured_at=start + number / 4)
        return [event for _ in places for event in results.get(PATIENCE_S).events]


def connect(env):
    return blocking.connect(env["DUALPLANE_URL"], env["DUALPLANE_TOKEN"])


def get(env, path, **query):
    headers = {"Authorization": f"Bearer {env['DUALPLANE_TOKEN']}"}
    return httpx.get(f"{env['DUALPLANE_URL']}/v1/{path}", params=query, headers=headers, trust_env=False, timeout=60)


@pytest.fixture(scope="module")
def past(env, models):
    (models / "history.yaml").write_text(f"{MODELS}streams: {json.dumps(dict.fromkeys(WALKS, STREAM))}\n")
    assert (applied := run("apply", "-f", models / "history.yaml", env=env)).returncode == 0, applied.stderr

    def as_subscriber(tenant):
        [created] = json_lines(run("token", "create", "--role", "subscriber", "--tenant", tenant, "--json", env=env))
        return env | {"DUALPLANE_TOKEN": created["token"]}

    with connect(env) as cluster:
        live = {stream: walk(cluster, stream, times) for stream, times in WALKS.items()}
        until(lambda: len(list(cluster.events("*/porch"))) == sum(map(len, live.values())))
        yield SimpleNamespace(live=live, shop=as_subscriber("shop"), yard=as_subscriber("yard"))
        for stream in WALKS:
            cluster.delete_stream(stream, force=True)


def test_the_sdk_gives_the_events_that_a_subscriber_got_with_their_pictures(past):
    live = past.live["shop/porch"]
    with connect(past.shop) as cluster:
        stored = list(cluster.events("porch", since="1h", order="oldest"))
        assert [(each.id, each.box) for each in stored] == [(each.id, each.box) for each in live]
        assert [each.type for each in cluster.events("porch", zone="dock", limit=3)] == ["leave", "enter", "leave"]
        assert list(cluster.events("porch", until="1h")) == []
        for event in stored:
            pixels = simplejpeg.decode_jpeg(cluster.picture(event))
            assert pixels[64, THERE_AND_BACK[event.seq % len(THERE_AND_BACK)] :][2:30].min() > 200
        assert cluster.picture(live[0], stream="shop/porch") == cluster.picture(stored[0])


def test_an_export_that_was_limited_says_so_and_goes_on_from_its_cursor(past):
    words = "events", "--stream", "porch", "--since", "1h", "--order", "oldest"
    first = run(*words, "--json", "--limit", 3, env=past.shop)
    [page] = json_lines(first)
    assert f"--cursor {page['next']}" in first.stderr
    rest = csv.DictReader(io.StringIO(run(*words, "--csv", "--cursor", page["next"], env=past.shop).stdout))
    assert [each["id"].lstrip("'") for each in (*page["events"], *rest)] == [
        each.id for each in past.live["shop/porch"]
    ]


def test_the_command_lists_events_and_saves_their_pictures(past, tmp_path):
    done = run("events", "--stream", "porch", "--type", "enter", "--pictures", tmp_path / "new", env=past.shop)
    assert done.stdout.count("person enter dock") == 2, done.stderr
    wanted = {each.picture for each in past.live["shop/porch"] if each.type == "enter"}
    assert {file.stem.rpartition("_")[2] for file in (tmp_path / "new").iterdir()} == wanted
    misspelt = run("events", "--stream", "porch", "--zone", "dok", "--json", env=past.shop)
    assert (json_lines(misspelt)[0]["events"], "did you mean 'dock'?" in misspelt.stderr) == ([], True)
    assert "did you mean 'shop/porch'?" in one_error(run("events", "--stream", "prch", env=past.shop))


def test_each_tenant_counts_its_own_and_the_admin_all(past, env):
    for asker, visits in ((past.shop, 2), (past.yard, 1), (env, 3)):
        done = run("counts", "--stream", "*/porch", "--since", "1h", "--by", "day", "--total", "--csv", env=asker)
        rows = list(csv.DictReader(io.StringIO(done.stdout)))
        fields = "entered", "left", "left_to_right", "right_to_left"
        assert [sum(int(row[field] or 0) for row in rows) for field in fields] == [visits] * 4, done


def test_uptime_and_outcomes_are_of_the_tenants_own_streams(past):
    with connect(past.yard) as cluster:
        until(lambda: sum(row.frames for row in cluster.outcomes("porch", since="1h").rows) == len(THERE_AND_BACK))
        assert [each.stream for each in cluster.uptime("*/porch", since="1h").streams] == ["yard/porch"]
    assert "yard/porch" in run("uptime", "--since", "1h", env=past.yard).stdout


def test_one_tenant_reaches_nothing_of_another(past):
    theirs = past.live["shop/porch"][0]
    for topic in ("events", "counts", "uptime", "outcomes"):
        for pattern in ("", "*/*", "*/porch"):
            reply = get(past.yard, topic, stream=pattern, since="1h")
            assert (reply.status_code, "shop" in reply.text) == (200, False)
        assert get(past.yard, topic, stream="shop/porch").status_code == 403
    assert len(get(past.shop, "events", id=theirs.id).json()["events"]) == 1
    assert get(past.yard, "events", id=theirs.id).json()["events"] == []
    assert get(past.yard, "events", cursor=get(past.shop, "events", limit=1).json()["next"]).status_code == 400
    assert get(past.yard, f"pictures/yard/{theirs.picture}", wait_s=0).status_code == 404
    with connect(past.yard) as cluster:
        with pytest.raises(Forbidden):
            cluster.picture(theirs, stream="shop/porch")
        with pytest.raises(NotFound):
            cluster.picture(theirs.model_copy(update={"picture": None}), stream="yard/porch")


def test_a_link_opens_one_picture_without_a_token(past, env, state):
    picture, key = past.live["shop/porch"][0].picture, Keys({"history": None}, state / "keys").link_key()
    link = picture_link(env["DUALPLANE_URL"], key, "shop", picture, int(time.time()) + 3600)
    assert httpx.get(link, trust_env=False).content == get(past.shop, f"pictures/shop/{picture}").content
    assert httpx.get(link.replace("/shop/", "/yard/"), trust_env=False).status_code == 403
    assert not [log for log in (state / "logs").iterdir() if link.split("/")[-2] in log.read_text()]
