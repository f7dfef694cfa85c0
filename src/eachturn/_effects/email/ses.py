"""Builds SES's SendEmail request, and decides from an error whether the email was sent."""

from __future__ import annotations

import re
from http.client import HTTPConnection
from traceback import walk_tb
from typing import Any

from botocore import exceptions as botocore
from msgspec.structs import replace

from eachturn._effects.effect import Verdict
from eachturn._effects.email.headers import QUOTED
from eachturn._effects.email.message import ComposedEmail, literal
from eachturn._effects.email.unsubscribe import ContactList
from eachturn._model.encoding.codec import cut
from eachturn._model.entries import Entry, State
from eachturn._model.limits import HOLD_INTERVAL, MESSAGE_BYTES
from eachturn._store.aws_errors import aws_code
from eachturn.errors import FailTurn, Hold, remedy_for
from eachturn.settings import Settings

_NEVER_LEFT = (
    botocore.EndpointConnectionError,
    botocore.ConnectTimeoutError,
    botocore.ProxyConnectionError,
    botocore.NoCredentialsError,
)
_THROTTLED = ("TooManyRequestsException", "ThrottlingException", "Throttling", "LimitExceededException")
_ABOUT_THE_MESSAGE = ("MessageRejected", "BadRequestException", "InvalidParameterValue")
_ABOUT_THE_LIST = re.compile(r"(?<![\w<-])((contact ?)?list|topic)(?![\w>-])", re.IGNORECASE)


def request(
    settings: Settings, message: ComposedEmail, tags: dict[str, str], contact_list: ContactList | None = None
) -> dict[str, Any]:
    """Returns the arguments of SES's SendEmail."""
    parts = {"Text": message.text, "Html": message.html}
    content = {
        "Subject": {"Data": literal(message.subject), "Charset": "UTF-8"},
        "Body": {kind: {"Data": text, "Charset": "UTF-8"} for kind, text in parts.items() if text},
        "Headers": [{"Name": name, "Value": value} for name, value in message.headers.items()],
        "Attachments": [
            _given(
                FileName=file.filename,
                RawContent=file.content,
                ContentType=file.content_type,
                ContentDisposition="ATTACHMENT",
                ContentTransferEncoding="BASE64",
            )
            for file in message.attachments
        ],
    }
    return _given(
        FromEmailAddress=message.sender.header,
        Destination=_given(
            ToAddresses=[one.header for one in message.to],
            CcAddresses=[one.header for one in message.cc],
            BccAddresses=[one.header for one in message.bcc],
        ),
        ReplyToAddresses=[one.header for one in message.reply_to],
        Content={"Simple": _given(**content)},
        EmailTags=[{"Name": name, "Value": value} for name, value in tags.items()],
        ConfigurationSetName=message.configuration_set or settings.configuration_set,
        ListManagementOptions=contact_list and _given(ContactListName=contact_list.name, TopicName=contact_list.topic),
    )


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None and value != []}


def judge(claim: Entry, message: ComposedEmail, error: Exception) -> Verdict:
    """Classifies a send's error. Only a 4xx, or never connecting, proves that SES did not take the email."""
    failed = replace(claim, state=State.FAILED, error=cut(str(error), MESSAGE_BYTES))
    unknown = replace(failed, state=State.IN_DOUBT)
    if claim.asked_at:
        # A refused resend does not show whether the first send went out, so the email stays in doubt.
        failed = replace(unknown, at=claim.asked_at)
    if isinstance(error, _NEVER_LEFT) or _failed_connecting(error):
        remedy = "Check the function's network and region."
        return Verdict(failed, 3, FailTurn(f"SES cannot be reached: {error}. {remedy}", code="SES_UNREACHABLE"))
    answer: Any = error.response if isinstance(error, botocore.ClientError) else {}
    status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    if not 400 <= status < 500:
        return Verdict(unknown, unanswered=True)
    code, said = aws_code(error), str(answer["Error"].get("Message"))
    if status == 429 or code in _THROTTLED:
        if "daily" in said.lower():
            return Verdict(failed, 1, Hold(HOLD_INTERVAL, "SES's daily quota is used up.", code="SES_DAILY_QUOTA"))
        return Verdict(failed, 6, Hold(30, "SES is throttling sends. Lower SesSendRate.", code="SES_THROTTLED"))
    if code == "MessageRejected" and _names_sender(said, message):
        remedy = "Verify the address or its domain in SES, in this region."
        trouble = FailTurn(f"SES refuses the sender {message.sender.mailbox}. {remedy}", code="SES_SENDER_UNVERIFIED")
        return Verdict(failed, 1, trouble)
    # A missing list or topic is no fault of this row. An error that quotes an address is about that address.
    if code in ("NotFoundException", "BadRequestException") and _ABOUT_THE_LIST.search(said) and "@" not in said:
        remedy = "Create the list and its topic in SES, in this region, or correct the Email's contact_list and topic."
        return Verdict(failed, 1, FailTurn(f"SES refuses the list: {said} {remedy}", code="SES_LIST_MISSING"))
    if (status == 413 or code in _ABOUT_THE_MESSAGE) and not re.search(r"paused|suspended", said, re.IGNORECASE):
        return Verdict(failed)
    remedy = remedy_for(error, "Check the account's standing in SES.")
    return Verdict(failed, 1, FailTurn(f"SES refuses to send ({code}): {said} {remedy}", code="SES_REFUSED"))


def _failed_connecting(error: BaseException) -> bool:
    """Whether the error arose before the connection was ready, as in a TLS handshake.

    botocore raises the same classes for a failed handshake and a broken answer, so only the traceback tells them apart.
    """
    for frame, _ in walk_tb(error.__traceback__):
        if frame.f_code.co_name == "connect" and isinstance(frame.f_locals.get("self"), HTTPConnection):
            return True
    # Not `__context__`: that may be an earlier failure, which the job was handling when it sent this email.
    wrapped = error.kwargs.get("error") if isinstance(error, botocore.BotoCoreError) else None
    causes = (wrapped, error.__cause__, *error.args)
    return any(_failed_connecting(cause) for cause in causes if isinstance(cause, BaseException))


def _names_sender(said: str, message: ComposedEmail) -> bool:
    """Whether a "not verified" error is about the sender. SES's sandbox gives the same error for a recipient."""
    named = {word.strip(".").lower() for word in re.findall(rf"(?:{QUOTED}|[^\s,<>])+", said)}
    sender = message.sender.mailbox.lower()
    return "not verified" in said and (sender in named or not named & {one.lower() for one in message.recipients})
