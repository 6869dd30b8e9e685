"""The Alembic environment and the history of the tables."""
