"""A job's own SQL: `read_sql`, `write_sql`, and what `sql_rows` runs on one of the app's databases."""
