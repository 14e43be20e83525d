"""For the profile `postgres`: generates the password once, and gives it to PostgreSQL and to the history service.

The history service uses PostgreSQL for as long as it has this login, whatever profiles a later `up` names.
"""

import secrets
from pathlib import Path

from private_folder import DUALPLANE_UID, fill

FOR_SERVER = Path("/secrets/postgres")
FOR_HISTORY = Path("/secrets/history-postgres")
POSTGRES_UID = 999


def main() -> None:
    kept = FOR_SERVER / "password"
    password = kept.read_text() if kept.exists() else secrets.token_hex(24)
    fill(FOR_SERVER, POSTGRES_UID, {"password": password})
    fill(FOR_HISTORY, DUALPLANE_UID, {"pgpass": f"postgres:*:history:dualplane:{password}\n"})
    print("the history service has its login for PostgreSQL")


if __name__ == "__main__":
    main()
