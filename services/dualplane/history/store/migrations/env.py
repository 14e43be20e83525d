"""Alembic runs this file for each upgrade."""

from alembic import context

from dualplane.history.store.migrations import VERSION_TABLE

context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE, transactional_ddl=True)
context.run_migrations()
