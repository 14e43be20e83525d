"""Brings a database up to this release's tables. Each step is a file in `versions`, and never changes once released."""

import threading
from pathlib import Path
from typing import Final

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from dualplane.schemas.errors import Unavailable

VERSION_TABLE: Final = "history_version"

_ALEMBIC = threading.Lock()
"""Alembic keeps the migration under way in global variables."""


def upgrade(connection: Connection) -> None:
    """All steps are in the caller's transaction, so a kill leaves the database as it was."""
    if connection.dialect.name == "postgresql":
        encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
        if encoding != "UTF8":
            raise Unavailable(
                f"the history's database has the encoding {encoding}, which cannot hold every name; "
                "make one with `createdb --encoding UTF8 --template template0`"
            )
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    with _ALEMBIC:
        known = {step.revision for step in ScriptDirectory.from_config(config).walk_revisions()}
        found = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE}).get_current_heads()
        if not known.issuperset(found):
            raise Unavailable("the history's database was written by a later release; upgrade dualplane")
        command.upgrade(config, "head")
