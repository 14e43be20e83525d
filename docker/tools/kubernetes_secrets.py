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
    # These three are apart from the rest, so that a cluster that lacks only some of them gets those from a second run.
    # NATS reads this password from a variable, where it needs its quotes as it would in the file.
    outputs = dealt.pop("outputs") | {"nats_password": f'"{passwords["nats_outputs_password"]}"'}
    dealt["nats"]["passwords.conf"] = re.sub("DUALPLANE_OUTPUTS_PASSWORD.*\n", "", dealt["nats"]["passwords.conf"])
    dealt["keys"] = {key.removesuffix("_key"): secrets.token_hex(24) for key in KEYS}
    urls = {role: files.pop("dualplane_nats_url") for role, files in dealt.items() if "dualplane_nats_url" in files}
    dealt["nats-users"] = dealt.pop("nats") | {role: url for role, url in urls.items() if role not in _NOT_RUN}
    dealt["outputs"] = outputs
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
