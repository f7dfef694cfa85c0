"""How a page shows text that eachturn wrote for a developer: a stored error, a warning, or a note about the stack.

Every such message gives its cause in its first sentence, and its remedy after that. The remedy speaks of events,
commands and code, so a page says only the cause, and folds the whole message away for a developer. The page's own
buttons are its remedy. A cause that is itself in the engine's terms is said by its code instead.
"""

import re
from datetime import UTC, datetime

from markupsafe import Markup, escape

SAID_BY_CODE = {
    "JOB_EXPIRED": "The run is too old to go on.",
    "JOB_LEASE_EXPIRED": "The run was cut off: it ran out of time or memory, or crashed.",
    "JOB_LEASE_LOST": "The run was taken up again while it was still working, so the earlier work was stopped.",
    "JOB_STEP_CHANGED": "The job was changed by a deploy, and no longer fits what this run had done.",
    "JOURNAL_DAMAGED": "Part of this run's record is lost, so its latest emails and charges may not be listed.",
    "LOG_UNAVAILABLE": "The run could not reach the tables that record what it does.",
}
_SENTENCE_END = re.compile(r"(?<=[.?!])\s+(?=[A-Z`])")
_CODE = re.compile(r"`+([^`]+)`+")
# The form in which `codec.when` writes a time.
_TIME = re.compile(r"\b\d{4}-\d\d-\d\d \d\d:\d\d(?::\d\d)? UTC\b")


def cause_of(message: str, code: str | None = None) -> str:
    return SAID_BY_CODE.get(code or "") or _SENTENCE_END.split(message.strip(), maxsplit=1)[0]


def prose(text: str) -> Markup:
    """Escapes a docstring or a message. What it has in backquotes is set as code, and its times in the page's zone."""
    return Markup(_TIME.sub(_time_in_text, _CODE.sub(r"<code>\1</code>", str(escape(text)))))


def time_element(moment: datetime | str, relative: bool = False) -> Markup:
    """A moment in UTC, which the script turns into the page's zone, or with `relative` into "3 min ago"."""
    at = (datetime.fromisoformat(moment) if isinstance(moment, str) else moment).astimezone(UTC)
    attributes = f'datetime="{at:%Y-%m-%dT%H:%M:%SZ}"' + " data-relative" * relative
    return Markup(f"<time {attributes}>{at:%Y-%m-%d %H:%M:%S} UTC</time>")


def _time_in_text(found: re.Match[str]) -> str:
    try:
        return time_element(found[0].replace(" UTC", "Z"))
    except (ValueError, OverflowError):
        # A job's own message may hold something that only looks like a time.
        return found[0]
