"""`eachturn vendor`."""

from eachturn._deploy.vendor import vendor

__all__ = ["vendor"]
