"""One module for each handler. A job is named after its module."""
