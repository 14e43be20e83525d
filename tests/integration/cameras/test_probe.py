from tests.support.commands import json_lines, one_error, run
from tests.support.fakes.cameras import PASSWORD, HttpCamera


def test_probe_says_what_it_found_or_what_is_wrong():
    with HttpCamera("Digest") as camera:
        url, login = camera.url("snapshot?key=secret"), ("--username", "admin", "--password-env", "WORD")
        (found,) = json_lines(run("camera", "probe", url, *login, "--json", env={"WORD": PASSWORD}))
        line = one_error(run("camera", "probe", url.replace("//", "//admin:se#cret@")))
        where = camera.url("snapshot?...")
    assert (found["source"], found["format"], found["width"], found["height"]) == (
        where,
        "snapshots over HTTP",
        320,
        240,
    )
    assert line == f"error: {where} is unauthorized: the camera refused the login; check the username and the password"
