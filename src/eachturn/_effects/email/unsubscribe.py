"""Mail to an SES contact list: its rules, and the link that SES writes into it.

SES fills every `{{amazonSESUnsubscribeUrl}}` that it finds, whoever wrote it. So the author's own are swapped for a
mark before any value is filled in. Afterwards one that came from a value is broken, and the marks are swapped back.
"""

from __future__ import annotations

import re
import secrets
from typing import NamedTuple

from eachturn.errors import InvalidEmail

NAME = "amazonSESUnsubscribeUrl"
PLACEHOLDER = "{{" + NAME + "}}"
# Digits, which no escaping or change of case alters. No row can guess them, and no email keeps them.
MARK = f"{secrets.randbelow(10**30):030}"
#: Email: An email may have {count} unsubscribe links.
MOST_LINKS = 2
# Takes the link's place in redirected mail.
DEAD_LINK = "https://unsubscribe.invalid/"
NEEDS_A_LIST = f"has {PLACEHOLDER}, which SES fills only in mail to a list. Give the connection's Email a contact_list."

# With four braces, it is written as literal braces are among placeholders.
_WRITTEN = re.compile(rf"\{{{{4}}{NAME}\}}{{4}}|\{{\{{\s*{NAME}\s*\}}\}}")
_WORD_JOINER = "\u2060"


class ContactList(NamedTuple):
    name: str
    topic: str | None


def marked(authors_text: str) -> str:
    return _WRITTEN.sub(MARK, authors_text) if NAME in authors_text else authors_text


def linked(text: str) -> str:
    """Leaves SES's placeholder only where the author put it. Any other gets an invisible character in its name."""
    return text.replace(NAME, f"{NAME[0]}{_WORD_JOINER}{NAME[1:]}").replace(MARK, PLACEHOLDER)


def check_list_mail(recipients: int, has_copies: bool, headers: list[str], links: int) -> None:
    """Refuses an email that SES would send with no way to unsubscribe, or with a dead link."""
    if recipients != 1 or has_copies:
        raise InvalidEmail(
            "SES adds the unsubscribe headers only to an email with one address in `to`, and no cc or bcc. "
            "Send one to each person, or use a connection with no contact_list.",
            code="EMAIL_LIST_RULE",
        )
    if any(name.lower() in ("list-unsubscribe", "list-unsubscribe-post") for name in headers):
        raise InvalidEmail(
            "SES writes the List-Unsubscribe headers of mail to a contact list. Take them out of `headers`.",
            code="EMAIL_LIST_RULE",
        )
    if links > MOST_LINKS:
        raise InvalidEmail(
            f"The email has {PLACEHOLDER} {links} times, and SES fills only {MOST_LINKS}. "
            "Keep one in the text and one in the HTML.",
            code="EMAIL_LIST_RULE",
        )
