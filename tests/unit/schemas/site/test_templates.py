import pytest

from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.site.camera_list import parse_cameras
from dualplane.schemas.site.site_file import parse_site
from dualplane.schemas.site.spec import Site, StreamSpec

SITE = """\
version: 1
templates:
  shop:
    model: people
    fps: 2
    username: admin
    password: hunter2
    motion: {sensitivity: 0.8}
    thresholds: {person: 0.7}
    zones:
      door:
        points: [[0, 0], [1, 0], [1, 1]]
        labels: [person]
  night: {fps: 1, thresholds: {dog: 0.2}}
"""
DOOR = {"points": [[0, 0], [1, 0], [1, 1]], "labels": ["person"]}
SHOP = {"model": "people", "fps": 2, "username": "admin", "password": "hunter2", "motion": {"sensitivity": 0.8}}
SHOP |= {"thresholds": {"person": 0.7}, "zones": {"door": DOOR}}
AT_NIGHT = {"fps": 1, "thresholds": {"person": 0.7, "dog": 0.2}}


def with_stream(text):
    return parse_site(f"{SITE}streams:\n  cam: {{{text}}}\n".encode(), "site.yaml")


def with_rows(text, site=SITE):
    file = parse_site(site.encode(), "site.yaml")
    return file.with_cameras(parse_cameras(text.encode(), "cameras.csv", file.templates))


@pytest.mark.parametrize(
    ("text", "changes"),
    [
        ("template: shop", {}),
        ("template: [shop, night]", AT_NIGHT),
        ("template: [shop, night], fps: null", AT_NIGHT | {"fps": None}),
        ("template: shop, zones: {door: {dwell: 3s}}", {"zones": {"door": DOOR | {"dwell": 3}}}),
        ("template: shop, zones: {door: null}", {"zones": {}}),
        ("template: shop, zones: {}, motion: false", {"zones": {}, "motion": False}),
        ("template: shop, motion: {recheck: 9s}", {"motion": {"sensitivity": 0.8, "recheck": 9}}),
    ],
)
def test_a_stream_is_as_if_it_had_been_written_out(text, changes):
    assert with_stream(text).site == Site(streams={"cam": StreamSpec(**SHOP | changes)})


@pytest.mark.parametrize(
    ("heading", "cells", "changes"),
    [
        ("fps", "shop;", {}),
        ("fps", "shop, night;", AT_NIGHT),
        ("fps", "night shop;7,5", AT_NIGHT | {"fps": 7.5}),
        ("model", "shop;cars", {"model": "cars"}),
        ("motion", "shop;FALSE", {"motion": False}),
        ("motion", "shop;yes", {}),
        ("Min area", "shop;0,5%", {"min_area": 0.005}),
        ("password_env", "shop;OWN", {"password": {"env": "OWN"}}),
        ("url", "shop;rtsp://me:mine@cam/", {"source": "rtsp://cam/", "username": "me", "password": "mine"}),
    ],
)
def test_a_cell_overrides_its_rows_template_and_no_other_row(heading, cells, changes):
    streams = with_rows(f"name;Template;{heading}\na;{cells}\nb;shop;\n").site.streams
    assert streams == {"default/a": StreamSpec(**SHOP | changes), "default/b": StreamSpec(**SHOP)}


@pytest.mark.parametrize(
    ("row", "site", "message"),
    [
        ("a,Shop", SITE, "cameras.csv:2: there is no template 'Shop'; did you mean 'shop'"),
        ("a,shop", "version: 1", "cameras.csv:2: there is no template 'shop'; add it under templates"),
        ("a,night", SITE, "cameras.csv:2: neither the row nor its template has a model"),
        ("a,", SITE, "cameras.csv:2: the model is empty; fill it in, name a template"),
        ("a,rtsp://me:hunter2@cam/", SITE, "cameras.csv:2: the template is a URL"),
        ("a,shop", SITE.replace("fps: 1", "fsp: 1"), "site.yaml:14: unknown key 'fsp'"),
        ("a,shop", SITE.replace("[1, 1]", "[1, 720]"), "site.yaml:12: .* coordinates go from 0 to 1"),
    ],
)
def test_a_mistake_names_its_line_and_its_fix(row, site, message):
    with pytest.raises(InvalidInput, match=f"^{message}") as caught:
        with_rows(f"name,template\n{row}\n", site)
    assert "hunter2" not in str(caught.value)


def test_a_streams_mistake_is_on_its_own_line():
    with pytest.raises(InvalidInput, match=r"^site\.yaml:16: there is no template 'nigth'; did you mean 'night'"):
        with_stream("template: [shop, nigth]")
    with pytest.raises(InvalidInput, match=r"^site\.yaml:16: unknown key 'templat'; did you mean 'template'"):
        with_stream("templat: shop")


def test_what_the_cluster_refuses_is_traced_to_the_row_and_to_the_template_that_set_it():
    file = with_rows("name,template,model\na,shop night,cars\n")

    def place(*path):
        return str(file.locate(InvalidInput("no", ("streams", "default/a", *path))))

    assert place("zones", "door", "labels") == "cameras.csv:2: in its template shop, at site.yaml:13: no"
    assert place("thresholds", "dog") == "cameras.csv:2: in its template night, at site.yaml:14: no"
    assert place("model") == place("deadline") == place() == "cameras.csv:2: no"
    assert "hunter2" not in repr(file)
