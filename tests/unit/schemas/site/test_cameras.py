from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualplane.schemas.errors import InvalidInput, validated
from dualplane.schemas.site.cameras import MotionOptions, SourceOptions, is_camera, redact_source


@pytest.mark.parametrize("password", ["a#b", "a/b", "12/b", "a?b", "a@b", "100%", "%ab", "5%00", "p@s/s#?%", "a:b c"])
@pytest.mark.parametrize("place", ["10.0.0.5:554/sub?channel=1", "cam.example/sub", "[::1]/sub"])
def test_a_pasted_password_is_found_and_never_shown(password, place):
    url = f"rtsp://admin:{password}@{place}"
    options = SourceOptions(source=url)
    assert (options.source, options.username, options.password) == (f"rtsp://{place}", "admin", password)
    assert SourceOptions(**options.model_dump()) == options
    assert redact_source(url) == f"rtsp://{place}".replace("channel=1", "...")
    assert password not in repr(options)


@given(st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1))
def test_any_encoded_password_comes_back(password):
    assert SourceOptions(source=f"RTSP://me:{quote(password, safe='')}@cam/1").password == password


def test_an_at_sign_in_the_query_is_no_login():
    url = "http://cam.example:80/still?user=me&pwd=a@b"
    assert (SourceOptions(source=url).source, redact_source(url)) == (url, "http://cam.example:80/still?...")
    assert redact_source("rtsp://cam/user=admin_password=secret_channel=1") == "rtsp://cam/..."


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"source": "rtsp://a:secret@b/c@d/e"}, "password:"),
        ({"source": "http://cam:80/still?secret=me@example.org"}, "password:"),
        ({"source": "rtsp://a:secret%40#@cam/1"}, "partly percent-encoded"),
        ({"source": "rtsp://a:secret@cam/1", "password": "other"}, "both"),
        ({"source": "srt://a:secret@cam/1"}, "must start with rtsp://"),
        ({"source": "rtmp:/cam/live/secret"}, "mistyped"),
        ({"source": "http://cam/flv?token=secret&password={password}"}, "there is no password"),
        ({"source": "rtsp:/a:secret@cam/1"}, "mistyped"),
        ({"source": "a:secret@cam/1"}, "mistyped"),
        ({"source": "rtsp://a:secret@cam:99999/1"}, "valid host and port"),
    ],
)
def test_a_doubtful_url_is_refused_without_an_echo(fields, advice):
    with pytest.raises(InvalidInput, match=advice) as refusal:
        validated(SourceOptions, **fields)
    assert "secret" not in str(refusal.value) + redact_source(fields["source"])


@pytest.mark.parametrize(
    "url",
    [
        "rtmp://cam/live/secret",
        "rtmps://me:secret@cam/secret",
        "http://cam/flv?app=bcs&user=admin&password=se#cret@1",
        "https://cam/live/secret.flv",
        "https://cam/secret/index.m3u8?token=secret",
    ],
)
def test_a_stream_key_is_never_shown(url):
    url = url.replace("cam", "10.0.0.5")
    assert (
        redact_source(url) == redact_source(SourceOptions(source=url).source) == f"{url.split(':')[0]}://10.0.0.5/..."
    )
    assert SourceOptions(source=redact_source(url), decode_on="cuda").decode_on == "cuda"  # As it is stored.


def test_cameras_are_told_from_files():
    assert all(map(is_camera, ["rtsps://a/b", "https://a", "/dev/video0", "/dev/v4l/by-id/usb-cam-video-index0"]))
    assert not any(map(is_camera, ["clip.mp4", "/dev/null", "/data/http/clip.mp4", "ftp://a"]))


def test_motion_is_a_switch_or_has_options():
    assert [SourceOptions(motion=given).motion_options for given in ("false", "true", {"recheck": "1m"})] == [
        None,
        MotionOptions(),
        MotionOptions(recheck=60),
    ]
