"""`dualplane nats-users`: the accounts and users for a NATS that you run yourself."""

from dualplane.runtime.control.nats.users import accounts_block


def nats_users() -> None:
    """Print the part of NATS's configuration that gives each role its own user; see docs/reference/nats.md."""
    print(accounts_block(), end="")
