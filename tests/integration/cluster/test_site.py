"""Applying site files, on the in-memory planes."""

import pytest

from dualplane.client import DualplaneError, Refused
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.site.outputs import Selection
from dualplane.schemas.wire.queues import selection_queue
from tests.support.samples.models import jpeg
from tests.support.secrets import opened_records
from tests.support.sites import apply, stream_status
from tests.support.waiting import eventually, take

SITE = """\
version: 1
tenants: {shop: {}, yard: {guaranteed: 60%}}
models:
  colours: {source: colours.onnx}
streams:
  yard/gate: {model: colours, fps: 2}
subscriptions:
  yard/log: {streams: "g*"}
"""


def told(applied):
    return [f"{change.action} {change.kind} {change.name}" for change in applied.changes]


@pytest.fixture
def pictures(folder):
    (folder / "pictures").mkdir()
    for name, colour in (("1.jpg", (250, 0, 0)), ("2.jpg", (0, 250, 0)), ("10.jpg", (0, 0, 250))):
        (folder / "pictures" / name).write_bytes(jpeg(colour))


async def test_apply_changes_only_what_differs_and_removes_only_when_pruning(local, folder, cluster):
    additions = ["add tenant yard", "add subscription yard/log", "add stream yard/gate"]
    assert told(await apply(local, folder, SITE, dry_run=True)) == additions
    assert told(await apply(local, folder, SITE)) == additions
    assert told(await apply(local, folder, SITE)) == []
    assert told(await apply(local, folder, SITE.replace("fps: 2", "fps: 3"))) == ["change stream yard/gate"]

    async with cluster.publish("pushed", model="colours"):
        pass
    smaller = "version: 1\nmodels: {colours: {source: colours.onnx}}"
    assert "stream yard/gate" in (await apply(local, folder, smaller)).not_pruned
    assert told(await apply(local, folder, smaller, prune=True)) == [
        "remove stream yard/gate",
        "remove subscription yard/log",
        "remove tenant yard",
        "remove tenant shop",
    ]
    assert [stream.name for stream in (await cluster.status()).streams] == ["default/pushed"]
    with pytest.raises(Refused, match="model colours cannot be pruned while stream default/pushed uses it"):
        await apply(local, folder, "version: 1", prune=True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("fps: 2", "fsp: 2", r"site.yaml:6: .*did you mean 'fps'"),
        ("model: colours,", "model: colour,", r"site.yaml:6: there is no model 'colour'.*did you mean 'colours'"),
        ("yard/gate", "yrd/gate", r"site.yaml:6: there is no tenant 'yrd'"),
        ("colours.onnx", "nothing.onnx", r"site.yaml:4: cannot read the model file"),
        ("colours.onnx", "site.yaml", r"site.yaml:4: model colours: .*ONNX"),
        ("colours.onnx}", "colours.onnx, decoder: yolox}", r"site.yaml:4: model colours: .*yolox"),
        ("fps: 2", "source: nowhere.mp4", r"site.yaml:6: there is no file or folder"),
        ('"g*"', "shop/*", r"site.yaml:8: yard/log can follow only streams of yard"),
    ],
)
async def test_a_mistake_names_its_line_and_changes_nothing(local, folder, cluster, old, new, message):
    with pytest.raises(DualplaneError, match=message):
        await apply(local, folder, SITE.replace(old, new))
    status = await cluster.status()
    assert ([tenant.name for tenant in status.tenants], status.streams) == (["default", "shop"], [])


@pytest.mark.usefixtures("pictures")
async def test_a_lossless_folder_is_played_once_into_a_subscription_from_the_site_file(local, folder, cluster):
    site = """
        version: 1
        streams: {shelf: {model: colours, source: pictures, delivery: lossless}}
        subscriptions: {all: {}}
    """
    await apply(local, folder, site)

    async def finished():
        return (await stream_status(cluster, "default/shelf")).state == "finished"

    await eventually(finished)
    async with cluster.subscribe("default/*", durable="all") as results:
        played = await take(results, 3)
    assert played[2].captured_at - played[0].captured_at == pytest.approx(0.4, abs=0.05)
    seen = [(result.meta["file"], result.classes[0].label) for result in played]
    assert seen == [("1.jpg", "red"), ("2.jpg", "green"), ("10.jpg", "blue")]
    with pytest.raises(Refused, match="fed from its source"):
        async with cluster.publish("shelf"):
            pass


@pytest.mark.usefixtures("pictures")
async def test_a_live_source_loops_and_keeps_its_run_when_the_model_changes(local, folder, cluster):
    site = """
        version: 1
        models: {squares: {source: squares.onnx}}
        streams: {shelf: {model: colours, source: pictures, fps: 20, deadline: 30s}}
    """
    async with cluster.subscribe("shelf") as results:
        await apply(local, folder, site)
        seen = await take(results, 7)
        await apply(local, folder, site.replace("model: colours", "model: squares"))
        while seen[-1].model != "squares":
            seen += await take(results, 1)
    assert [(r.run, r.seq, r.status) for r in seen] == [(seen[0].run, seq, "ok") for seq in range(len(seen))]
    assert [result.meta["file"] for result in seen[:5]] == ["1.jpg", "2.jpg", "10.jpg", "1.jpg", "2.jpg"]


async def test_a_source_that_the_ingest_service_cannot_read_is_a_problem_in_the_status(local, folder, cluster):
    await apply(local, folder, f"version: 1\nstreams: {{gone: {{model: colours, source: {folder}/gone.mp4}}}}")

    async def reported():
        return "there is no file or folder" in str((await cluster.status()).problems)

    await eventually(reported)


async def test_outputs_are_applied_and_pruned_like_the_rest(local, folder):
    site = SITE + f"outputs:\n  yard/hook: {{url: '{local.url}/unused'}}\n"
    assert "add output yard/hook" in told(await apply(local, folder, site, dry_run=True))
    assert "add output yard/hook" in told(await apply(local, folder, site))
    assert told(await apply(local, folder, site)) == []
    with pytest.raises(DualplaneError, match=r"site.yaml:10: yard/hook can follow only streams of yard"):
        await apply(local, folder, site.replace("{url", "{streams: shop/*, url"))
    assert (await apply(local, folder, SITE)).not_pruned == ["output yard/hook"]
    assert told(await apply(local, folder, SITE, prune=True)) == ["remove output yard/hook"]
    queue = selection_queue("yard/hook", Selection(pattern="yard/*", number=0))
    await eventually(lambda: local.broker.missing_queues("yard", [queue]))


async def test_a_password_comes_from_the_environment_of_apply_alone(local, folder, http, monkeypatch):
    await local.stop("ingest")  # So that nothing looks for the camera.
    camera = "source: 'rtsp://cam-17.example/sub', username: admin, password: {env: DOCK_PASSWORD}"
    site = SITE.replace("fps: 2", camera)
    monkeypatch.delenv("DOCK_PASSWORD", raising=False)
    with pytest.raises(DualplaneError, match=r"site.yaml:6: the variable DOCK_PASSWORD is not set"):
        await apply(local, folder, site)
    monkeypatch.setenv("DOCK_PASSWORD", " 007#hunter2")
    assert "add stream yard/gate" in told(await apply(local, folder, site))
    assert (await opened_records(local)).of(StreamRecord)["yard/gate"].spec.password == " 007#hunter2"
    assert "hunter2" not in (await http.get("/v1/status")).text
    for body in (
        {"streams": {"a": {"model": "colours", "password": {"env": "DOCK_PASSWORD"}}}},
        {"outputs": {"a": {"url": {"env": "DOCK_PASSWORD"}}}},
        {"cameras": "cameras.csv"},
    ):
        reply = await http.put("/v1/site", json=body)
        assert (reply.status_code, "only `dualplane apply` reads" in reply.json()["error"]) == (400, True)


@pytest.mark.usefixtures("pictures")
async def test_the_camera_list_is_merged_and_its_mistakes_name_its_lines(local, folder, cluster, monkeypatch):
    monkeypatch.delenv("NO_SUCH_PASSWORD", raising=False)
    site = SITE + "cameras: lists/cameras.csv\n"
    with pytest.raises(DualplaneError, match=r"site.yaml:9: cannot read the camera list"):
        await apply(local, folder, site)
    (folder / "lists").mkdir()
    cameras, good = folder / "lists/cameras.csv", "Name;Source;Model;Password env\nshop/a;../pictures;colours;\n"
    for row, message in [
        ("shop/b;;colour;", "there is no model 'colour'"),
        ("shp/b;;colours;", "there is no tenant 'shp'"),
        ("shop/b;gone.mp4;colours;", "there is no file or folder"),
        ("shop/b;cam.example/a?key=1;colours;", "the source is no file or folder; if it is a camera"),
        ("shop/b;;colours;NO_SUCH_PASSWORD", "the variable NO_SUCH_PASSWORD is not set"),
        ("yard/gate;;colours;", r"yard/gate is also at .*site.yaml:6"),
    ]:
        cameras.write_text(good + row)
        with pytest.raises(DualplaneError, match=f"cameras.csv:3: {message}"):
            await apply(local, folder, site)
    assert (await cluster.status()).streams == []
    cameras.write_text(good)
    assert told(await apply(local, folder, site))[-2:] == ["add stream yard/gate", "add stream shop/a"]
    shared = site + "templates:\n  still: {model: colours, source: pictures}\n"  # Its path starts at the site file.
    cameras.write_text("name,template\nshop/a,still\n")
    assert told(await apply(local, folder, shared)) == []
    with pytest.raises(DualplaneError, match=r"cameras.csv:2: in its template still, at .*site.yaml:11: .* no objects"):
        await apply(local, folder, shared.replace("source: pictures", "min_area: 1%"))
    assert told(await apply(local, folder, SITE, prune=True)) == ["remove stream shop/a"]
