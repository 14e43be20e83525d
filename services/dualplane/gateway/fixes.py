"""Commands that a problem or an error offers as its fix, ready to paste into a shell."""

import shlex


def delete_command(kind: str, name: str, *, force: bool = False) -> str:
    """`kind` is `stream` or `subscription`."""
    return f"`dualplane {kind} delete {shlex.quote(name)}{' --force' if force else ''}`"


def transfer_command(subscription: str, token: str) -> str:
    return f"`dualplane subscription transfer {shlex.quote(subscription)} --to {token}`"


def read_command(subscription: str, pattern: str) -> str:
    return f"`dualplane tail {shlex.quote(pattern)} --durable {shlex.quote(subscription)}`"
