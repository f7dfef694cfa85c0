"""The journal: a row that runs again is the same row."""
