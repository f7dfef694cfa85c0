"""An app's PostgreSQL databases: connecting, transactions that are made exactly once, and whose fault an error is.

Each module here imports SQLAlchemy or psycopg, so import one only where a database is used.
"""
