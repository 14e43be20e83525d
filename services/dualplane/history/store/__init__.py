"""The history's database: SQLite or PostgreSQL, through SQLAlchemy. Its calls block."""
