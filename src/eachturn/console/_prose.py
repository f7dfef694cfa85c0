"""Messages and times as markup. The script then puts every time into the one zone that the page names."""

import re
from datetime import UTC, datetime

from markupsafe import Markup, escape

from eachturn._model.causes import with_step_labels

_CODE = re.compile(r"`+([^`]+)`+")
# The form in which `codec.when` writes a time.
_TIME = re.compile(r"\b\d{4}-\d\d-\d\d \d\d:\d\d(?::\d\d)? UTC\b")


def prose(text: str) -> Markup:
    """Escapes a docstring or a message. What it has in backquotes is set as code, and its times in the page's zone."""
    return Markup(_TIME.sub(_time_in_text, _CODE.sub(r"<code>\1</code>", str(escape(with_step_labels(text))))))


def time_element(moment: datetime | str, relative: bool = False) -> Markup:
    """A moment in UTC, which the script turns into the page's zone, or with `relative` into "3 min ago"."""
    at = (datetime.fromisoformat(moment) if isinstance(moment, str) else moment).astimezone(UTC)
    attributes = f'datetime="{at:%Y-%m-%dT%H:%M:%SZ}"' + " data-relative" * relative
    return Markup(f"<time {attributes}>{at:%Y-%m-%d %H:%M:%S} UTC</time>")


def _time_in_text(found: re.Match[str]) -> str:
    try:
        at = datetime.fromisoformat(found[0].removesuffix(" UTC"))
    except ValueError:
        # A job's own message may hold something that only looks like a time.
        return found[0]
    return f'<time datetime="{at.isoformat()}Z">{found[0]}</time>'
