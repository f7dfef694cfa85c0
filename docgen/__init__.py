"""Generates the reference pages from eachturn's docstrings and comments. `make docs` runs it.

A comment that starts with `#:` is for users. Above a constant it states a limit, and above a field of an event it
says what the field means. Links in docstrings are relative to docs/reference.
"""
