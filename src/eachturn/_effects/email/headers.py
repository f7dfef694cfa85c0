"""Checks addresses and extra headers, and encodes them in ASCII as SES takes them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from email.header import Header
from email.headerregistry import HeaderRegistry
from email.utils import formataddr, unquote
from string import punctuation
from typing import Any
from urllib.parse import quote

from msgspec import Struct

from eachturn._model.limits import MAX_RECIPIENTS
from eachturn.errors import InvalidEmail

CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+")
SURROGATE = re.compile(r"[\ud800-\udfff]")
QUOTED = r'"(?:[^"\\]|\\.)*"'

# RFC 2047's limit. A reader may leave a longer word undecoded.
_MAX_WORD = 75

Addresses = str | Sequence[str] | None
# SES's limit on an address together with its encoded name.
MAX_ENCODED = 320
_MAX_LENGTH = 1_000
# `name <mailbox>`. An unquoted name may hold an @ only if it equals the mailbox, or it could be a second address.
_NAMED = re.compile(rf"({QUOTED}\s*|[^<>@]*|([^<>\s]+)\s*(?=<\2>))<(\s*(?:{QUOTED})?[^<>]*)>", re.IGNORECASE)
# SES's limit on a header's name and value together.
#: Email: A header may have {count} characters, with its name.
MAX_HEADER = 996
_NAME = re.compile(r"[!-9;-~]{1,126}")
_OWN = re.compile(
    r"to|cc|bcc|from|sender|subject|reply-to|return-path|date|message-id|mime-version|content-.*|resent-.*|x-ses-.*",
    re.IGNORECASE,
)
_HOST = re.compile(r"(\w+://(?:[^/?#@]*@)?|mailto:[^?@]*@)([^/?#:,]+)(.*)", re.IGNORECASE)


def is_line(text: object, longest: int) -> bool:
    return isinstance(text, str) and 1 <= len(text) <= longest and not (CONTROLS.search(text) or SURROGATE.search(text))


def encoded_words(text: str) -> str:
    return " ".join(Header(text, "utf-8").encode(maxlinelen=_MAX_WORD).split())


def phrase(name: str) -> str:
    """A display name, quoted or encoded if it needs to be."""
    return formataddr((name, "")).removesuffix(" <>") if name.isascii() else encoded_words(name)


def unquoted(name: str) -> str:
    return unquote(name) if re.fullmatch(QUOTED, name) else name


class Address(Struct, frozen=True):
    """An address with an ASCII local part and a Punycode domain, and its display name."""

    mailbox: str
    name: str = ""

    @property
    def header(self) -> str:
        """The address as a header holds it. The name is left out if it would pass SES's limit on length."""
        named = f"{phrase(self.name)} <{self.mailbox}>"
        return named if self.name and len(named) <= MAX_ENCODED else self.mailbox

    def __str__(self) -> str:
        return f"{self.name} <{self.mailbox}>" if self.name else self.mailbox


def address(given: object, part: str) -> Address:
    import email_validator

    def refusal(cause: object) -> InvalidEmail:
        return InvalidEmail(
            f"The `{part}` address {given!r:.120} cannot be used. {cause} Give one address, or a list of them.",
            code="EMAIL_BAD_ADDRESS",
        )

    if not isinstance(given, str) or len(given) > _MAX_LENGTH:
        raise refusal(f"It is not text of at most {_MAX_LENGTH:,} characters.")
    name, mailbox = _split(given.strip())
    if CONTROLS.search(name) or SURROGATE.search(name):
        raise refusal("Its name has a line break or a control character.")
    try:
        valid = email_validator.validate_email(
            mailbox, allow_smtputf8=False, allow_quoted_local=True, check_deliverability=False, test_environment=True
        )
    except email_validator.EmailNotValidError as error:
        raise refusal(error) from None
    return Address(str(valid.ascii_email), name)


def _split(given: str) -> tuple[str, str]:
    """Returns the name and the mailbox. The standard parser is only a fallback, since it splits a name at commas."""
    if named := _NAMED.fullmatch(given):
        return unquoted(named[1].strip()), named[3].strip()
    # Drop a comment, as in `ana@example.com (Ana)`, unless it holds an @ and so could be the address that was meant.
    has_comment = "(" in given and given.count("@") == 1 and not CONTROLS.search(given)
    if has_comment and len(found := parse_list(given)) == 1:
        return found[0]
    return "", given


def parse_list(text: str) -> list[tuple[str, str]]:
    """Returns the names and mailboxes in a header, or nothing if it is malformed or has a group."""
    try:
        parsed: Any = HeaderRegistry()("To", text)
    except Exception:
        # The standard parser raises arbitrary exceptions on some malformed text.
        return []
    if parsed.defects or any(group.display_name is not None for group in parsed.groups):
        return []
    return [(one.display_name, one.addr_spec) for one in parsed.addresses]


def addresses(given: Addresses, part: str) -> list[Address]:
    several = given if isinstance(given, list | tuple | set | frozenset) else [given]
    if len(several) > MAX_RECIPIENTS:
        raise InvalidEmail(
            f"The email's `{part}` has {len(several):,} addresses. Give at most {MAX_RECIPIENTS}.",
            code="EMAIL_BAD_ADDRESS",
        )
    return [address(one, part) for one in several]


def header_value(name: str, value: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or _OWN.fullmatch(name):
        raise InvalidEmail(f"The header {name!r:.80} cannot be set. Use send_email's own argument, or another name.")
    room = MAX_HEADER - len(name)
    if is_line(value, room):
        encoded = value if value.isascii() else _in_ascii(name, value)
        if len(encoded) <= room:
            return encoded
    raise InvalidEmail(
        f"The header {name!r} cannot take its value. Give one line of 1 to {room} characters, or fewer if not ASCII."
    )


def _in_ascii(name: str, value: str) -> str:
    """Encodes a header's value. In one with a structure, such as List-Unsubscribe, only the text parts are encoded."""
    for names, encode, form in _STRUCTURED:
        if re.fullmatch(names, name, re.IGNORECASE):
            try:
                encoded = encode(value)
            except InvalidEmail:
                encoded = value
            if not encoded.isascii():
                raise InvalidEmail(
                    f"The header {name!r} has text that is not ASCII where mail does not allow it. Give {form}."
                )
            return encoded
    return encoded_words(value)


def _comments(value: str) -> str:
    return re.sub(r"<[^<>]*>|\(([^()]*)\)", lambda part: f"({_text(part[1])})" if part[1] else part[0], value)


def _text(text: str) -> str:
    return text if text.isascii() else encoded_words(text)


def _links(value: str) -> str:
    return re.sub(r"<([^<>]*)>", lambda link: f"<{_url(link[1].strip())}>", _comments(value))


def _url(link: str) -> str:
    if (parts := _HOST.fullmatch(link)) and not parts[2].isascii():
        # The standard library's own codec is IDNA 2003, which turns straße.de into another domain.
        host = address(f"a@{parts[2]}", "headers").mailbox.removeprefix("a@")
        link = f"{parts[1]}{host}{parts[3]}"
    return quote(link, safe=punctuation)


def _list_id(value: str) -> str:
    name, bracket, identifier = value.rpartition("<")
    return f"{phrase(unquoted(name.strip()))} {bracket}{identifier}".strip()


def _keywords(value: str) -> str:
    return ", ".join(phrase(unquoted(word.strip())) for word in re.findall(rf"(?:{QUOTED}|[^,])+", value))


def _mailboxes(value: str) -> str:
    found = [Address(address(mailbox, "headers").mailbox, name).header for name, mailbox in parse_list(value)]
    return ", ".join(found) or value


_STRUCTURED: list[tuple[str, Callable[[str], str], str]] = [
    (
        r"list-(unsubscribe|subscribe|help|post|owner|archive)|archived-at",
        _links,
        "each link in angle brackets, as in <https://example.com/stop>",
    ),
    (r"list-id", _list_id, "any name and then an ASCII id, as in Café <news.example.com>"),
    (r"keywords", _keywords, "words with commas between them"),
    (
        r"(disposition-notification|return-receipt|x-confirm-reading|mail-followup|mail-reply|errors)-to|author",
        _mailboxes,
        "addresses whose local parts are ASCII",
    ),
    (
        r"in-reply-to|references|supersedes|list-unsubscribe-post|auto-submitted|precedence|feedback-id|importance"
        r"|priority|sensitivity|expires|reply-by|disposition-notification-options",
        _comments,
        "it in ASCII",
    ),
]
