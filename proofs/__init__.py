"""Checks that need real processes, and so are kept out of `make test`."""
