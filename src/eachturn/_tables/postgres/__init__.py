"""Tables in PostgreSQL. Nothing here is imported until a job uses such a table."""
