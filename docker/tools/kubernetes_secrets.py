"""Prints new secrets for k8s/, dealt as for compose. They belong in a pipe to `kubectl create -f -`."""

import json
import re
import secrets
import sys

from deal_secrets import KEYS, NAMES, hands

_NOT_RUN = ("grafana", "invite", "runner")


def main() -> None:
    if sys.stdout.isatty():
        sys.exit("error: this prints passwords; add `| kubectl create -f -`")
    passwords = {name: secrets.token_hex(24) for name in NAMES}
    dealt = hands(passwords, certificates={})
    # Each Secret from here on is whole by itself, so a cluster that lacks some gets those from a second run.
    own = {role: dealt.pop(role) for role in ("history", "outputs")}
    for role, files in own.items():
        # NATS reads this password from a variable, where it needs its quotes as it would in the file.
        files["nats_password"] = f'"{passwords[f"nats_{role}_password"]}"'
        line = f"DUALPLANE_{role.upper()}_PASSWORD.*\n"
        dealt["nats"]["passwords.conf"] = re.sub(line, "", dealt["nats"]["passwords.conf"])
    dealt["keys"] = {key.removesuffix("_key"): secrets.token_hex(24) for key in KEYS}
    own["history"]["dualplane_history_key"] = dealt["keys"].pop("history")
    urls = {role: files.pop("dualplane_nats_url") for role, files in dealt.items() if "dualplane_nats_url" in files}
    dealt["nats-users"] = dealt.pop("nats") | {role: url for role, url in urls.items() if role not in _NOT_RUN}
    dealt |= own
    items = [
        {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": f"secrets-{reader}", "namespace": "dualplane"},
            "immutable": True,  # A second run must not leave running services with other passwords than new ones.
            "stringData": files,
        }
        for reader, files in dealt.items()
        if files and reader not in _NOT_RUN
    ]
    json.dump({"apiVersion": "v1", "kind": "List", "items": items}, sys.stdout)


if __name__ == "__main__":
    main()
