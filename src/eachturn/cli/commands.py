"""The commands and their options. Each imports its work when it is called, which keeps `--help` quick."""

from __future__ import annotations

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.callback()
def _about() -> None:
    """Scheduled jobs that loop over many rows on AWS Lambda."""
