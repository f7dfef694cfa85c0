"""The templates' environment, and the filters that put values into words."""

import json
import re
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from eachturn._model import cron
from eachturn._model.causes import SAID_BY_CODE, cause_of, decline_in_words, step_label, with_buttons
from eachturn._model.firings import missed_in_words
from eachturn._model.money import money_text
from eachturn.console._paging import by_cursor, by_number
from eachturn.console._prose import prose, time_element
from eachturn.console._request import Visit
from eachturn.errors import counted

# The errors with which a run pauses for approval. It keeps that error if it is rejected.
_APPROVAL_CODES = ("JOB_LIMIT_REACHED", "JOB_CANARY", "JOB_NEEDS_APPROVAL")
_EMAIL_HEAD = (
    '<!doctype html><meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
)
# A policy does not stop `<link rel="preconnect">`, which tells a server that the email was opened.
_CONNECTING_TAG = re.compile(r"<(?=(?:link|i?frame)[\s/>])", re.IGNORECASE)
# Nor does it stop the connection for a link that opens in the frame. The sandbox stops one that opens a window.
_LINK_TAG = re.compile(r"<a(?:rea)?(?=[\s/])", re.IGNORECASE)


def environment(more: Path | None) -> Environment:
    templates = Environment(
        loader=FileSystemLoader([Path(__file__).parent / "templates", *filter(None, [more])]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters |= {"number": number, "counted": counted, "duration": duration, "pretty": pretty}
    templates.filters |= {"prose": prose, "cause": cause_of, "time": time_element, "money": money_text}
    templates.filters |= {"decline": decline_in_words, "with_buttons": with_buttons, "step_label": step_label}
    templates.globals |= {"by_number": by_number, "by_cursor": by_cursor, "said_by_code": SAID_BY_CODE}
    templates.globals |= {"job_path": job_path, "run_path": run_path, "email_document": email_document}
    templates.globals |= {"now": lambda: datetime.now(UTC), "schedule_in_words": cron.in_words}
    templates.globals |= {"missed_in_words": missed_in_words, "approval_codes": _APPROVAL_CODES}
    return templates


def job_path(job: str) -> str:
    return f"/jobs/{quote(job, safe='')}"


def run_path(job: str, run: str) -> str:
    return f"{job_path(job)}/runs/{quote(run, safe=':')}"


def email_document(visit: Visit, html: str) -> str:
    """An email's HTML, for the `srcdoc` of a sandboxed frame."""
    visit.shows_email = True
    return _EMAIL_HEAD + _LINK_TAG.sub(r'\g<0> target="_blank"', _CONNECTING_TAG.sub("<inert-", html))


def number(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int | float | Decimal) and not isinstance(value, bool) else str(value)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(max(seconds, 0)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "min"), (rest, "s")]
    first = next((at for at, (count, _) in enumerate(parts) if count), None)
    return "under 1 s" if first is None else " ".join(f"{n} {unit}" for n, unit in parts[first : first + 2] if n)


def pretty(value: Any, indent: int | None = 2) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=False, default=str)
