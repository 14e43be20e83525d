"""Secrets and outputs in the site file, and the file's round trip."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.site.outputs import OutputSpec
from dualplane.schemas.site.secrets import resolve_secrets
from dualplane.schemas.site.site_file import parse_site
from dualplane.schemas.site.spec import Site


def parse(text):
    return parse_site(f"version: 1\n{text}\n".encode(), "site.yaml").site


def with_password(written):
    return parse(f"streams:\n  a:\n    model: m\n    password: {written}").streams["default/a"].password


@pytest.mark.parametrize("text", ["007", "no", "1e3", "0x1F", "12:30", "~", "NULL", "a#b", "a/b?c@d%20", "$HOME"])
def test_a_password_stays_text(text):
    assert with_password(text) == with_password(f"{text}  # The default.") == text


@pytest.mark.parametrize("written", ["#hunter2", "hunter #2", "&hunter2", "", "{env: hunter-2}"])
def test_a_password_that_yaml_would_cut_is_refused(written):
    with pytest.raises(InvalidInput, match=r"^site.yaml:5: this password is not valid; write it in quotes"):
        with_password(written)


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("{url: 'ftp://host/hunter2'}", "write https://HOST/PATH or mqtt://HOST:PORT"),
        ("{url: 'host/hunter2'}", "not a valid URL"),
        ("{url: 'mqtt://me:hunter2#@host'}", "username and password"),
        ("{url: 'https://me:12/hunter2@host'}", "username and password"),
        ("{url: 'mqtt://host/hunter2'}", "put the prefix in topic"),
        ("{url: 'mqtt://host', topic: 'a/#'}", "no '+', '#'"),
        ("{url: 'mqtt://host', secret: hunter2}", "only a webhook is signed"),
        ("{url: 'mqtt://host', password: hunter2}", "needs a username"),
        ("{url: 'http://host', secret: whsec_hunter2!}", "must be base64"),
        ("{url: 'http://host', secret: [hunter2]}", "this secret is not valid"),
        ("{url: 'http://host', secret:hunter2}", "unknown key"),
        ("{url: 'http://host', events: [entr]}", "did you mean 'enter'?"),
        ("{url: http://host/a,hunter2}", "unknown key after the url"),
        ("{url:http://host/hunter2}", "unknown key"),
        ("{secret: hunter2}", "url: missing"),
        ("http://host/hunter2", "takes keys"),
    ],
)
def test_a_mistake_in_an_output_shows_no_secret(output, words):
    with pytest.raises(InvalidInput, match=r"^site.yaml:3: ") as caught:
        parse(f"outputs:\n  hook: {output}")
    assert words in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_a_variable_is_checked_like_written_text():
    spec = OutputSpec(url={"env": "URL"})
    resolved = resolve_secrets(spec, {"URL": "MQTTS://me:a%23b@Host"}, ())
    assert resolved.endpoint == ("mqtts://Host", "host", 8883, True, True, "me", "a#b")
    assert "a%23b" not in repr(resolved)
    for environment, words in [({}, "URL is not set"), ({"URL": ""}, "URL is empty"), ({"URL": "x"}, "not a valid")]:
        with pytest.raises(InvalidInput, match=words) as caught:
            resolve_secrets(spec, environment, ("outputs", "a/b"))
        assert caught.value.path == ("outputs", "a/b", "url")


TRICKY = st.sampled_from(["no", "007", "1e3", "null", "on", "1.10", "2024-01-02"])
PLAIN_NAMES = TRICKY | st.from_regex(r"[a-z0-9][a-z0-9_.-]{0,8}", fullmatch=True)
NAMES = st.builds("{}/{}".format, PLAIN_NAMES, TRICKY | st.from_regex(r"[a-zé#+][a-z .:#]{0,8}[a-z]", fullmatch=True))
TEXT = TRICKY | st.text(" \"'#:,{}[]&*!|>%@\\~-0aé€", min_size=1)
SECRETS = TEXT | st.just({"env": "PASSWORD"})
STREAMS = st.fixed_dictionaries(
    {"model": PLAIN_NAMES},
    optional={
        "source": st.sampled_from(["rtsp://cam.example/a?b=c", "/clips/a b.mp4"]),
        "username": TEXT,
        "password": SECRETS,
        "fps": st.floats(0.001, 1000),
        "deadline": st.integers(1, 60_000).map("{}ms".format),
        "delivery": st.sampled_from(["live", "lossless"]),
        "track": st.booleans(),
        "lines": st.just({"door": {"points": [[0, 0.5], [1, 0.5]]}}),
    },
)
OUTPUTS = st.fixed_dictionaries(
    {"url": st.just("https://host.example/a?b=c")},
    optional={"secret": SECRETS, "events": st.lists(st.sampled_from(["enter", "cross"]), max_size=2)},
)


@given(
    st.dictionaries(NAMES, STREAMS, max_size=3),
    st.dictionaries(NAMES, OUTPUTS, max_size=2),
    st.sampled_from(["block", "flow", "json"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_site_reads_back_as_it_was_written(streams, outputs, style, encoding, newline):
    fields = {"version": 1, "streams": streams, "outputs": outputs}
    text = yaml.safe_dump(fields, default_flow_style=style == "flow", allow_unicode=True)
    text = json.dumps(fields, indent=1) if style == "json" else text
    assert parse_site(text.replace("\n", newline).encode(encoding), "site.yaml").site == Site.model_validate(fields)
