"""The names of the keys that seal secrets, and what users are told when one does not fit."""

from typing import Literal

Purpose = Literal["cameras", "outputs", "jobs", "history"]

_GIVE_AGAIN: dict[Purpose, str] = {
    "cameras": "apply the site file again (and add the dashboard's cameras anew)",
    "outputs": "apply the site file again",
    "jobs": "submit the job again",
}


def key_setting(purpose: Purpose) -> str:
    return f"DUALPLANE_{purpose.upper()}_KEY"


def key_fix(*purposes: Purpose) -> str:
    settings = " and ".join(map(key_setting, purposes))
    put_back = f"put it back, in DIR/keys or as {settings}, and restart the services that read it"
    return f"if the key is lost, {_GIVE_AGAIN[purposes[0]]}, or else {put_back}"


def wrong_key(purpose: Purpose) -> str:
    return f"its secrets were sealed with another key; {key_fix(purpose)}"


def no_key(purpose: Purpose) -> str:
    reader, other_way = ("runner", ", or join its box with `invite --runner`") if purpose == "jobs" else ("ingest", "")
    return (
        f"its secrets are sealed, and the {reader} service has no key; restart that with the gateway's "
        f"{key_setting(purpose)} (by default in the gateway's DIR/keys/{purpose}){other_way}"
    )
