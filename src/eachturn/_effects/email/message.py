"""Composes an email: fills in its placeholders and checks every part, before anything is claimed. No I/O."""

from __future__ import annotations

import email.message
import html as markup
import mimetypes
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from hashlib import sha256
from string import Formatter
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from eachturn._effects.email import unsubscribe
from eachturn._effects.email.headers import (
    CONTROLS,
    MAX_HEADER,
    Address,
    Addresses,
    address,
    addresses,
    encoded_words,
    header_value,
    is_line,
)
from eachturn._model.app import Attachment
from eachturn._model.limits import MAX_EMAIL_BYTES, MAX_RECIPIENTS
from eachturn.errors import InvalidEmail, SetupError

_LITERAL_BRACES = "For a literal brace, as in CSS, write it twice: {{ and }}."

UTF_8 = "; charset=utf-8"
_CONTENT_TYPE = re.compile(r"[ -~]{1,78}")
#: Email: A subject may have {count} characters.
_MAX_SUBJECT = 900
#: Email: An email may have {count} headers of its own.
_MAX_HEADERS = 15


def fill(template: str, data: Mapping[str, Any] | None, part: str, escape: Callable[[str], str] = str) -> str:
    """Fills `{name}` and `{name:spec}` from `data`, in one pass and with no access to attributes or items."""
    if not isinstance(template, str):
        raise InvalidEmail(f"The email's {part} is a {type(template).__name__}. Give text.")
    template = unsubscribe.marked(template)
    if data is None:
        return template
    try:
        pieces = list(Formatter().parse(template))
    except ValueError as error:
        raise InvalidEmail(f"The email's {part} cannot be filled in: {error}. {_LITERAL_BRACES}") from None
    return "".join(
        text + ("" if name is None else escape(_value(name, spec or "", conversion, data, part)))
        for text, name, spec, conversion in pieces
    )


def _value(name: str, spec: str, conversion: str | None, data: Mapping[str, Any], part: str) -> str:
    if not name.isidentifier() or conversion or "{" in spec:
        raise InvalidEmail(
            f"The email's {part} has the placeholder {{{name}}}. Write {{name}} or {{name:spec}}, and work the value "
            f"out in data. {_LITERAL_BRACES}"
        )
    if data.get(name) is None:
        raise InvalidEmail(
            f"The email's {part} needs {{{name}}}, which is missing from data or None. Give it a value. "
            f"{_LITERAL_BRACES}",
            code="EMAIL_PLACEHOLDER_MISSING",
        )
    try:
        return format(data[name], spec)
    except (TypeError, ValueError):
        raise InvalidEmail(
            f"The email's {part} has {{{name}:{spec}}}, and that format does not fit a {type(data[name]).__name__}. "
            "Change the format or convert the value."
        ) from None


class Content(NamedTuple):
    """What an email says, with its values in place. It is never formatted again."""

    subject: str
    text: str | None
    html: str | None


def filled(subject: Any, body: str | Sequence[str] | None, html: str | None, data: Mapping[str, Any] | None) -> Content:
    paragraphs: Sequence[Any] = body if isinstance(body, list | tuple) else [] if body is None else [body]
    return Content(
        fill(subject, data, "subject"),
        "\n\n".join(fill(paragraph, data, "body") for paragraph in paragraphs) or None,
        None if html is None else fill(html, data, "html", markup.escape),
    )


def attachment(given: Attachment | Mapping[str, Any]) -> Attachment:
    """Checks an attachment, and encodes any text in the charset that its type names."""
    try:
        file = given if isinstance(given, Attachment) else Attachment(**given)
    except TypeError:
        raise InvalidEmail("An attachment is malformed. Give Attachment(filename, content, content_type).") from None
    if not is_line(file.filename, 255):
        raise InvalidEmail(f"An attachment has the name {file.filename!r:.80}. Give one line of 1 to 255 characters.")
    _check_type(file.content_type)
    if not isinstance(file.content, str | bytes):
        raise InvalidEmail(f"The attachment {file.filename!r} holds a {type(file.content).__name__}. Give bytes.")
    return _encoded(file.filename, file.content, file.content_type) if isinstance(file.content, str) else file


def type_by_name(filename: str) -> str:
    """The type of a file that is known to hold text."""
    # Python knows the calendar's type only where the system has a list of types, and Lambda has none.
    return "text/calendar" if filename.lower().endswith(".ics") else mimetypes.guess_type(filename)[0] or "text/plain"


def _check_type(kind: object) -> None:
    if kind is not None and not (isinstance(kind, str) and _CONTENT_TYPE.fullmatch(kind)):
        raise InvalidEmail(f"An attachment has the type {kind!r:.100}. Give 1 to 78 ASCII characters, as in text/csv.")


def _encoded(filename: str, text: str, kind: str | None) -> Attachment:
    part, stated = email.message.Message(), kind or type_by_name(filename)
    part["Content-Type"] = stated
    charset = part.get_content_charset()
    # A text part that names no charset is read as ASCII.
    if not charset and part.get_content_maintype() == "text" and not text.isascii():
        kind = stated.rstrip("; ") + UTF_8
        _check_type(kind)
    try:
        return Attachment(filename, text.encode(charset or "utf-8"), kind)
    except (LookupError, UnicodeError):
        if text.isascii():
            return Attachment(filename, text.encode(), kind)
        raise InvalidEmail(
            f"The text of the attachment {filename!r} cannot be written in {charset or 'utf-8'}. "
            "Name a charset that holds it in content_type, or give bytes."
        ) from None


class ComposedEmail(Struct, frozen=True, kw_only=True):
    sender: Address
    to: list[Address]
    subject: str
    text: str | None
    html: str | None = None
    cc: list[Address] = field(default_factory=list)
    bcc: list[Address] = field(default_factory=list)
    reply_to: list[Address] = field(default_factory=list)
    headers: dict[str, str] = field(default_factory=dict)
    attachments: list[Attachment] = field(default_factory=list)
    configuration_set: str | None = None

    @property
    def recipients(self) -> list[str]:
        return [recipient.mailbox for recipient in (*self.to, *self.cc, *self.bcc)]

    def redirected(self, to: Address) -> ComposedEmail:
        name = "X-Original-Recipients"
        meant = {name: ", ".join(self.recipients)[: MAX_HEADER - len(name)]}
        headers = self.headers | meant if len(self.headers) < _MAX_HEADERS else self.headers
        text, html = (
            part and part.replace(unsubscribe.PLACEHOLDER, unsubscribe.DEAD_LINK) for part in (self.text, self.html)
        )
        return replace(self, to=[to], cc=[], bcc=[], headers=headers, text=text, html=html)

    def digest(self) -> str:
        """A hash that is the same for two emails only if they are equal in every part."""
        return sha256(msgspec.json.encode(self, order="deterministic", enc_hook=str.__str__)).hexdigest()

    def shown(self) -> dict[str, Any]:
        people = {part: [str(one) for one in getattr(self, part)] for part in ("to", "cc", "bcc", "reply_to")}
        files = [{"filename": file.filename, "bytes": len(file.content)} for file in self.attachments]
        content = {"subject": self.subject, "body": self.text, "html": self.html, "headers": self.headers}
        return {"sender": str(self.sender), **people, **content, "attachments": files}


@lru_cache(maxsize=64)
def configured(setting: str, what: str) -> Address:
    """Parses an address from the app's settings. A bad one fails the turn, not a row."""
    try:
        return address(setting, what)
    except InvalidEmail as error:
        raise SetupError(f"{error} It comes from the app's settings.") from None


def compose(
    *,
    sender: Address,
    to: Addresses,
    content: Content,
    cc: Addresses,
    bcc: Addresses,
    reply_to: Addresses,
    headers: Mapping[str, str] | None,
    attachments: Sequence[Attachment | Mapping[str, Any]],
    configuration_set: str | None = None,
    has_list: bool = False,
) -> ComposedEmail:
    if not isinstance(headers, Mapping | None):
        raise InvalidEmail(f"The email's headers are a {type(headers).__name__}. Give a dict of names and values.")
    if isinstance(attachments, Attachment | Mapping | str | bytes):
        raise InvalidEmail(f"The email's attachments are one {type(attachments).__name__}. Give a list of them.")
    subject, text, html = content
    if unsubscribe.MARK in subject:
        said = f"The email's subject has {unsubscribe.PLACEHOLDER}, which SES does not fill. Move it to the body."
        raise InvalidEmail(said, code="EMAIL_LIST_RULE")
    links = sum(part.count(unsubscribe.MARK) for part in (text, html) if part)
    if has_list:
        text, html = text and unsubscribe.linked(text), html and unsubscribe.linked(html)
    elif links:
        raise InvalidEmail(f"The email {unsubscribe.NEEDS_A_LIST}", code="EMAIL_LIST_RULE")
    message = ComposedEmail(
        sender=sender,
        to=addresses(to, "to"),
        cc=addresses(cc or [], "cc"),
        bcc=addresses(bcc or [], "bcc"),
        reply_to=addresses(reply_to or [], "reply_to"),
        subject=CONTROLS.sub(" ", subject).strip(),
        text=text,
        html=html,
        headers={name: header_value(name, value) for name, value in (headers or {}).items()},
        attachments=[attachment(file) for file in attachments or ()],
        configuration_set=configuration_set,
    )
    _check_whole(message)
    if has_list:
        unsubscribe.check_list_mail(len(message.to), bool(message.cc or message.bcc), list(message.headers), links)
    return message


def _check_whole(message: ComposedEmail) -> None:
    count = len(message.recipients)
    if not 1 <= count <= MAX_RECIPIENTS:
        raise InvalidEmail(
            f"The email has {count} recipients. Give it from 1 to {MAX_RECIPIENTS}.", code="EMAIL_BAD_ADDRESS"
        )
    if not 1 <= len(message.subject) <= _MAX_SUBJECT:
        raise InvalidEmail(f"The email's subject has {len(message.subject):,} characters. Give 1 to {_MAX_SUBJECT}.")
    if not (message.text or message.html):
        raise InvalidEmail("The email is empty. Give it a body, html or both.")
    if len(message.headers) > _MAX_HEADERS:
        raise InvalidEmail(f"The email has {len(message.headers)} headers. SES takes {_MAX_HEADERS}: drop some.")
    try:
        written = len(f"{message.subject}{message.text}{message.html}".encode())
    except UnicodeEncodeError:
        raise InvalidEmail(
            "The email's text is not valid Unicode. Decode its values with the right encoding."
        ) from None
    if (total := written + sum(len(file.content) for file in message.attachments)) > MAX_EMAIL_BYTES:
        raise InvalidEmail(f"The email holds {total:,} bytes, past the limit of 25 MB. Link to large files instead.")


def literal(subject: str) -> str:
    """Encodes a subject that contains `=?`, or a mail reader would decode that part and show different text."""
    return encoded_words(subject) if "=?" in subject else subject
