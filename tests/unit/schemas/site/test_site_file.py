import random
from typing import Annotated, Any

import pytest
import yaml
from pydantic import BaseModel, Field

from dualplane.schemas.codec import Value
from dualplane.schemas.errors import InvalidInput, NotFound, TooLarge, Unavailable
from dualplane.schemas.limits import MAX_SITE_BYTES
from dualplane.schemas.site import site_file
from dualplane.schemas.site.error_messages import validate
from dualplane.schemas.site.models import ModelSpec
from dualplane.schemas.site.site_file import parse_site
from dualplane.schemas.site.spec import Site, StreamSpec, TenantSpec
from dualplane.schemas.site.templates import SiteDocument

SAMPLE = """\
version: 1
tenants:
  retail: {guaranteed: 25%}  # The café.
models:
  people:
    source: ./yolox_nano.onnx
    labels: [person, vélo]
streams:
  retail/till-3:
    model: people
    fps: 5
    deadline: 250ms
    delivery: lossless
  cam:
    model: people
"""
SITE = Site(
    tenants={"retail": TenantSpec(guaranteed=0.25)},
    models={"people": ModelSpec(source="./yolox_nano.onnx", labels=("person", "vélo"))},
    streams={
        "retail/till-3": StreamSpec(model="people", fps=5, deadline=0.25, delivery="lossless"),
        "default/cam": StreamSpec(model="people"),
    },
)


def parse(text):
    return parse_site(text if isinstance(text, bytes) else text.encode(), "site.yaml")


def mistake(text):
    with pytest.raises(InvalidInput) as caught:
        parse(text)
    return str(caught.value)


SAVED_FORMS = {
    "plain": SAMPLE,
    **{name: SAMPLE.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")},
    "lines from two editors": SAMPLE.encode().replace("café".encode(), "café".encode("cp1252")),
    "crlf": SAMPLE.replace("\n", "\r\n"),
    "cr": SAMPLE.replace("\n", "\r"),
    "trailing blanks": SAMPLE.replace("\n", " \t\n\t\n"),
    "no-break spaces": SAMPLE.replace(" ", "\xa0"),
    "document markers": f"---\n{SAMPLE}---\n",
    "empty section": SAMPLE + "subscriptions:\n",
    "upper case": SAMPLE.replace("lossless", "LOSSLESS").replace("250ms", "250 MS"),
    "quoted numbers": SAMPLE.replace("fps: 5", "fps: '5'").replace("version: 1", 'version: "1"'),
    "json": SITE.model_dump_json(
        exclude={"streams": {"__all__": {"deadline"}}, "tenants": {"__all__": {"history"}}}
    ).replace('"fps":5.0', '"fps":5.0,"deadline":"0.25s"'),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_file_reads_the_same_however_it_was_saved(form):
    assert parse(SAVED_FORMS[form]).site == SITE


def test_the_field_decides_what_a_scalar_means():
    site = parse("""
        version: 1
        tenants:
          no:
        models:
          1.10: {source: 007, labels: [on, off, 1, null, 2024-01-02], top_k: 010, size: ~}
        streams:
          no/12:30: {model: 1.10, fps: 010, loop: No, source: "a\xa0b"}
    """).site
    assert site.tenants == {"no": TenantSpec()}
    labels = ("on", "off", "1", "null", "2024-01-02")
    assert site.models == {"1.10": ModelSpec(source="007", labels=labels, top_k=10)}
    assert site.streams == {"no/12:30": StreamSpec(model="1.10", fps=10, loop=False, source="a\xa0b")}


def test_merges_follow_yaml_and_own_keys_win():
    streams = parse("""
        version: 1
        streams:
          a: &slow {model: people, fps: 1}
          b: &safe {fps: 2, <<: *slow, delivery: lossless}
          c: {<<: [*slow, *safe], model: cars}
          d: *safe
    """).site.streams
    assert streams["default/b"] == streams["default/d"] == StreamSpec(model="people", fps=2, delivery="lossless")
    assert streams["default/c"] == StreamSpec(model="cars", fps=1, delivery="lossless")


def test_an_anchor_may_be_defined_again_and_the_first_of_two_merge_keys_wins():
    streams = parse("""
        version: 1
        streams:
          a: &usual {model: people, fps: 1}
          b: &other {model: cars, track: yes}
          c: &usual {model: bikes}
          d: {<<: *usual, <<: *other}
    """).site.streams
    assert streams["default/d"] == StreamSpec(model="bikes", track=True)


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("streams:", "stream:", 8, "unknown key 'stream'; did you mean 'streams'?"),
        ("guaranteed", "guarantee", 3, "did you mean 'guaranteed'?"),
        ("    source:", "    sorce:", 6, "unknown key 'sorce'; did you mean 'source'?"),
        ("version", "verison", 1, "did you mean 'version'?"),
        ("    source: ./yolox_nano.onnx\n", "", 5, "models.people.source: missing; add that key"),
        ("deadline: 250ms", "fps: 6", 12, "'fps' is already on line 11"),
        ("retail/till-3", "default/cam", 14, "'default/cam' is already on line 9"),
        ("retail/till-3", "a/b/c", 9, "write TENANT/NAME"),
        ("lossless", "losless", 13, "cannot be 'losless'; did you mean 'lossless'?"),
        ("lossless", "", 13, "delivery has no value"),
        ("version: 1\n", "", 1, "version is missing; start the file with 'version: 1'"),
        ("version: 1", "zones: {}\nversion: 2", 2, "upgrade dualplane"),
        ("250ms", "250", 12, "write a number and a unit, such as 250ms"),
        ("fps: 5", "fps: true", 11, "fps: not a number"),
        ("fps: 5", "fps: 7,5", 11, "fps: not a number"),
        ("fps: 5", "fps: nan", 11, "fps: "),
        ("fps: 5", "fps: 0", 11, "too small; use more than 0"),
        ("fps: 5", "motion: {sensitivity: 5}", 11, "motion.sensitivity: too large"),
        ("fps: 5", "fps: [5]", 11, "fps takes one value"),
        ("25%", "25", 3, "write a share such as 60%"),
        ("25%}", "25%}\n  b: {guaranteed: 80%}", 2, "add up to 105%"),
        ("  cam:", "  cam: people\n  other:", 14, "streams.default/cam takes keys, such as model"),
        ("fps: 5", "masks: {a: [[0, 0], [1, 0], [1, 1]]}", 11, "masks.a takes keys, such as points"),
        ("fps: 5", "thresholds: 0.5", 11, "takes a score for each label"),
        ("fps: 5", "tiles: 4", 11, "or the keys max_tiles, size"),
        ("fps: 5", "max_size: 50%", 11, "did you mean 'max_area'?"),
        ("    fps", "\tfps", 11, "indented with a tab"),
        ("    fps", "   fps", 11, "check its indentation"),
        ("    fps", "      fps", 11, "line the key up"),
        ("fps: 5", "fps:5", 11, "add the colon, with a space after it"),
        ("./yolox_nano.onnx", "'./yolox", 6, "a quote is not closed"),
        ("./yolox_nano.onnx", r'"C:\models"', 6, "use single quotes"),
        ("vélo]", "vélo", 7, "check its brackets"),
        ("fps: 5", "fps: \x07", 11, "control character"),
        ("fps: 5", "fps: *usual", 11, "no such anchor"),
        ("fps: 5", "fps: !env FPS", 11, "tags are not supported"),
        ("fps: 5", "<<: 5", 11, "merges only maps"),
        ("streams:", "---\nstreams:", 9, "a second document"),
        ("version", "```yaml\nversion", 1, "remove any ``` line"),
        (SAMPLE, "# Nothing yet.\n", 1, "the file is empty"),
        (SAMPLE, "- a\n", 1, "the file takes keys"),
    ],
)
def test_a_mistake_names_its_line_and_its_fix(old, new, line, words):
    message = mistake(SAMPLE.replace(old, new, 1))
    assert message.startswith(f"site.yaml:{line}: ")
    assert words in message


def test_files_that_would_take_long_are_refused(monkeypatch):
    monkeypatch.setattr(site_file, "_MAX_EXPANDED_BYTES", 100_000)
    bomb = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
    assert "unknown key 'a0'" in mistake(bomb)
    merges = "".join(f"  s{n + 1}: &s{n + 1} {{<<: [{f'*s{n}, ' * 9}]}}\n" for n in range(30))
    assert "too many values" in mistake(f"streams:\n  s0: &s0 {{}}\n{merges}")
    assert "too many values" in mistake(f"images: [&long {'x' * 1000}{', *long' * 200}]")
    assert "nested more than" in mistake("a: " + "[" * 1_000_000)
    assert "unknown key 'a'" in mistake("streams: &loop {a: *loop}")
    assert "nested more than" in mistake("streams: &loop {<<: *loop}")
    chain = "".join(f"  s{n + 1}: &s{n + 1} {{<<: *s{n}}}\n" for n in range(50))
    assert "nested more than" in mistake(f"streams:\n  s0: &s0 {{}}\n{chain}")
    with pytest.raises(TooLarge, match=r"^site\.yaml:1: the file has over 4 MiB"):
        parse(b"#" * (MAX_SITE_BYTES + 1))


class FromEnvironment(Value):
    env: str


class Camera(Value):
    password: Annotated[str, Field(max_length=3)] | FromEnvironment | None = None
    delivery: StreamSpec.model_fields["delivery"].annotation = "live"


class SiteWithCamera(SiteDocument):
    camera: Camera = Camera()


@pytest.mark.parametrize(
    "text",
    [
        "password: hunter2",
        "pasword: hunter2",
        "password: {hunter2}",
        "password: {hunter2: a, hunter2: b}",
        "password: [hunter2]",
        "password: *hunter2",
        "password: !hunter2",
        "password: 'hunter2",
        "password: @hunter2",
        "{password:hunter2}",
        "{password: a,hunter2}",
        "delivery: live\n    password:hunter2",
    ],
)
def test_a_password_is_never_shown(monkeypatch, text):
    monkeypatch.setattr(site_file, "SiteDocument", SiteWithCamera)
    message = mistake(f"version: 1\ncamera:\n  {text}\n")
    assert message.startswith("site.yaml:3: ")
    assert "hunter2" not in message


def test_later_errors_are_located_by_their_path():
    file = parse(SAMPLE)
    error = file.locate(NotFound("no model 'people'", ("streams", "default/cam", "model")))
    assert (type(error), str(error)) == (NotFound, "site.yaml:15: no model 'people'")
    assert str(file.locate(InvalidInput("odd", ("streams", "default/cam", "fps")))) == "site.yaml:14: odd"
    assert str(file.locate(Unavailable("no gateway"))) == "no gateway"


class Zone(BaseModel):
    corners: list[int] = []


class Body(BaseModel):
    zones: dict[str, tuple[Annotated[Zone, "a note"] | None, ...]] = {}
    meta: dict[str, Any] = {}


def test_unknown_keys_are_found_in_any_model():
    assert validate(Body, {"zones": {"door": [None, {"corners": [1]}]}, "meta": {"a": {"b": 1}}})
    for other_mistake in ({"zones": 5}, [{"a": 1}]):
        with pytest.raises(InvalidInput, match="not keys with values"):
            validate(Body, other_mistake)
    with pytest.raises(InvalidInput) as caught:
        validate(Body, {"zones": {"door": [{}, {"corner": []}]}})
    assert str(caught.value) == "unknown key 'corner'; did you mean 'corners'?"
    assert caught.value.path == ("zones", "door", "1", "corner")


@pytest.mark.parametrize("loader", [yaml.CBaseLoader, yaml.BaseLoader])
def test_any_damage_gives_a_site_or_one_line(monkeypatch, loader):
    monkeypatch.setattr(site_file, "_PARSER", loader)
    pieces = [
        *(bytes([byte]) for byte in b"\n\t\0\xff\x85 :-[]{}#&*!|>'\"%@?,~\\"),
        b"<<: ",
        b"---\n",
        b": ",
        b"",
    ]
    for seed in range(1000):
        rng, data = random.Random(seed), bytearray(SAMPLE.encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 8)] = rng.choice(pieces)
        try:
            parse(bytes(data))
        except InvalidInput as error:
            [message] = str(error).splitlines()
            filename, line, _ = message.split(":", 2)
            assert filename == "site.yaml", f"{seed=}"
            assert 1 <= int(line) <= len(data.splitlines()), f"{seed=}"
