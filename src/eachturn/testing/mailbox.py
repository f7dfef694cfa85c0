"""Mail as SES accepted it, the refusals that moto does not make, and SES's events."""

import base64
import email.policy
import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from email.utils import parseaddr
from typing import Any
from urllib.parse import urlencode

from eachturn._deploy.template import ACCOUNT, REGION
from eachturn._effects.email.headers import MAX_ENCODED
from eachturn._effects.email.message import UTF_8, type_by_name
from eachturn._effects.email.unsubscribe import MOST_LINKS, PLACEHOLDER
from eachturn._model.app import Attachment
from eachturn.testing.faults import ErrorAnswer
from eachturn.testing.invocation import iso

DAY = 86_400
NOTICE_TAG = "eachturn-notice"


class AcceptedAttachment(Attachment):
    """Equals the attachment that the job gave, even if eachturn has added a charset to its type."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Attachment) or (self.filename, self.content) != (other.filename, other.content):
            return False
        return self.content_type in (other.content_type, (other.content_type or type_by_name(other.filename)) + UTF_8)

    def __hash__(self) -> int:
        return hash((self.filename, self.content))


@dataclass(frozen=True)
class AcceptedEmail:
    """An email that SES accepted. Addresses are as SES was given them, display names included."""

    to: list[str]
    cc: list[str]
    bcc: list[str]
    sender: str
    reply_to: list[str]
    subject: str
    text: str | None
    html: str | None
    headers: dict[str, str]
    attachments: list[Attachment]
    tags: dict[str, str]
    configuration_set: str | None
    message_id: str
    time: datetime
    contact_list: str | None = None
    topic: str | None = None
    # True if its recipient had unsubscribed, so that SES took it and did not send it.
    dropped: bool = False

    @property
    def recipients(self) -> list[str]:
        """The bare addresses in to, cc and bcc."""
        return [parseaddr(address)[1] for address in (*self.to, *self.cc, *self.bcc)]


class Mailbox:
    def __init__(self) -> None:
        self.emails: list[AcceptedEmail] = []
        self.notices: list[AcceptedEmail] = []
        self.dropped: list[AcceptedEmail] = []
        # The topics of each contact list.
        self.contact_lists: dict[str, set[str]] = {}
        # An address in lower case, with the topic that it has left, or None for the whole list.
        self.opt_outs: set[tuple[str, str | None]] = set()
        self.verified: set[str] = set()
        self.configuration_sets: set[str] = set()
        self.daily_quota: int | None = None

    def refusal(self, params: Mapping[str, Any]) -> ErrorAnswer | None:
        sender = params.get("FromEmailAddress", "")
        recipients = [address for field in params.get("Destination", {}).values() for address in field]
        if not all(text.isascii() and text.isprintable() and "@" in text for text in (sender, *recipients)):
            return ErrorAnswer("BadRequestException", 400, "Illegal address")
        if any(len(text) > MAX_ENCODED for text in (sender, *recipients, *params.get("ReplyToAddresses", ()))):
            return ErrorAnswer("BadRequestException", 400, f"Address length is more than {MAX_ENCODED} bytes long.")
        if not 1 <= len(recipients) <= 50:
            return ErrorAnswer("BadRequestException", 400, "An email needs from 1 to 50 recipients.")
        for text in (text for tag in params.get("EmailTags", ()) for text in tag.values()):
            if not re.fullmatch(r"[A-Za-z0-9_-]{1,256}", text):
                return ErrorAnswer("BadRequestException", 400, f"Invalid tag <{text}>.")
        if (name := params.get("ConfigurationSetName")) is not None and name not in self.configuration_sets:
            return ErrorAnswer("NotFoundException", 404, f"Configuration set <{name}> does not exist.")
        if options := params.get("ListManagementOptions"):
            name, topic = options["ContactListName"], options.get("TopicName")
            if name not in self.contact_lists:
                return ErrorAnswer("NotFoundException", 404, f"List with name: {name} doesn't exist.")
            if topic and topic not in self.contact_lists[name]:
                return ErrorAnswer("BadRequestException", 400, f"List: {name} doesn't contain Topic: {topic}")
        address = parseaddr(sender)[1]
        if not self.verified & {address, address.rpartition("@")[2]}:
            failed = f"The following identities failed the check in region {REGION.upper()}: {address}"
            return ErrorAnswer("MessageRejected", 400, f"Email address is not verified. {failed}")
        if self.daily_quota is not None and self._sent_in_a_day() + len(recipients) > self.daily_quota:
            return ErrorAnswer("TooManyRequestsException", 429, "Daily message quota exceeded.")
        return None

    def accept(self, params: Mapping[str, Any], message_id: str) -> None:
        destination, content = params["Destination"], params["Content"]
        sent = AcceptedEmail(
            to=destination.get("ToAddresses", []),
            cc=destination.get("CcAddresses", []),
            bcc=destination.get("BccAddresses", []),
            sender=params["FromEmailAddress"],
            reply_to=params.get("ReplyToAddresses", []),
            tags=_pairs(params.get("EmailTags", ())),
            configuration_set=params.get("ConfigurationSetName"),
            message_id=message_id,
            time=datetime.now(UTC),
            **(_read_raw(content["Raw"]) if "Raw" in content else _read_simple(content["Simple"])),
        )
        if options := params.get("ListManagementOptions"):
            sent = self._for_a_list(sent, options["ContactListName"], options.get("TopicName"))
        (self.notices if NOTICE_TAG in sent.tags else self.dropped if sent.dropped else self.emails).append(sent)

    def _for_a_list(self, sent: AcceptedEmail, name: str, topic: str | None) -> AcceptedEmail:
        """Adds the headers and fills the link, as SES does."""
        address = sent.recipients[0].lower()
        link = f"https://unsubscribe.invalid/{name}/{topic or ''}?{urlencode({'address': address})}"
        headers = {"List-Unsubscribe": f"<{link}>", "List-Unsubscribe-Post": "List-Unsubscribe=One-Click"}
        return replace(
            sent,
            text=sent.text and sent.text.replace(PLACEHOLDER, link, MOST_LINKS),
            html=sent.html and sent.html.replace(PLACEHOLDER, link, MOST_LINKS),
            headers=sent.headers | headers,
            contact_list=name,
            topic=topic,
            dropped=bool(self.opt_outs & {(address, topic), (address, None)}),
        )

    def account(self) -> dict[str, Any]:
        """The answer to GetAccount, which moto lacks."""
        most = -1 if self.daily_quota is None else self.daily_quota
        quota = {"Max24HourSend": most, "MaxSendRate": 14, "SentLast24Hours": self._sent_in_a_day()}
        return {"SendingEnabled": True, "ProductionAccessEnabled": True, "SendQuota": quota}

    def _sent_in_a_day(self) -> int:
        since = time.time() - DAY
        return sum(len(sent.recipients) for sent in (*self.emails, *self.notices) if sent.time.timestamp() > since)


def _pairs(pairs: Any) -> dict[str, str]:
    return {pair["Name"]: pair["Value"] for pair in pairs}


def _read_simple(content: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "subject": content["Subject"]["Data"],
        "text": content["Body"].get("Text", {}).get("Data"),
        "html": content["Body"].get("Html", {}).get("Data"),
        "headers": _pairs(content.get("Headers", ())),
        "attachments": [
            AcceptedAttachment(part["FileName"], base64.b64decode(part["RawContent"]), part.get("ContentType"))
            for part in content.get("Attachments", ())
        ],
    }


def _read_raw(content: Mapping[str, Any]) -> dict[str, Any]:
    message: Any = email.message_from_bytes(base64.b64decode(content["Data"]), policy=email.policy.default)
    text, html = message.get_body(("plain",)), message.get_body(("html",))
    return {
        "subject": str(message["Subject"]),
        "text": text.get_content() if text else None,
        "html": html.get_content() if html else None,
        "headers": {name: str(value) for name, value in message.items()},
        "attachments": [
            Attachment(part.get_filename(), part.get_payload(decode=True), part.get_content_type())
            for part in message.iter_attachments()
        ],
    }


def ses_event(sent: AcceptedEmail, kind: str, details: Mapping[str, Any]) -> dict[str, Any]:
    now = iso(time.time())
    listed = [{"emailAddress": address} for address in sent.recipients]
    cause = "UnsubscribedRecipient" if sent.dropped else "General"
    left = [{"topicName": sent.topic, "subscriptionStatus": "OptOut"}] if sent.topic else []
    subscription = {
        "timestamp": now,
        "contactList": sent.contact_list,
        "source": "UnsubscribeHeader",
        "newTopicPreferences": {"unsubscribeAll": not left, "topicSubscriptionStatus": left},
        "oldTopicPreferences": {"unsubscribeAll": False, "topicSubscriptionStatus": []},
    }
    bounce = {"timestamp": now, "bounceType": "Permanent", "bounceSubType": cause, "bouncedRecipients": listed}
    complaint = {"timestamp": now, "complaintFeedbackType": "abuse", "complainedRecipients": listed}
    delay = {"timestamp": now, "delayType": "General", "delayedRecipients": listed}
    failure = {"errorMessage": "An attribute is missing from the rendering data."}
    kinds: dict[str, tuple[str, str, Mapping[str, Any]]] = {
        "Send": ("Email Sent", "send", {}),
        "Delivery": ("Email Delivered", "delivery", {"timestamp": now, "recipients": sent.recipients}),
        "Bounce": ("Email Bounced", "bounce", bounce),
        "Complaint": ("Email Complaint Received", "complaint", complaint),
        "Reject": ("Email Rejected", "reject", {"reason": "Bad content"}),
        "DeliveryDelay": ("Email Delivery Delayed", "deliveryDelay", delay),
        "Subscription": ("Email Subscribed", "subscription", subscription),
        "Rendering Failure": ("Email Rendering Failed", "failure", failure),
    }
    if kind not in kinds:
        raise ValueError(f"SES has no {kind!r} event. Choose from: {', '.join(kinds)}.")
    title, name, outcome = kinds[kind]
    tags = {"ses:configuration-set": sent.configuration_set, **sent.tags}
    mail = {
        "timestamp": iso(sent.time.timestamp()),
        "source": sent.sender,
        "sendingAccountId": ACCOUNT,
        "messageId": sent.message_id,
        "destination": sent.recipients,
        "headersTruncated": False,
        "commonHeaders": {"from": [sent.sender], "to": sent.to, "messageId": sent.message_id, "subject": sent.subject},
        "tags": {tag: [value] for tag, value in tags.items() if value is not None},
    }
    return {
        "version": "0",
        "id": str(uuid.uuid4()),
        "detail-type": title,
        "source": "aws.ses",
        "account": ACCOUNT,
        "time": now[:19] + "Z",
        "region": REGION,
        "resources": [f"arn:aws:ses:{REGION}:{ACCOUNT}:configuration-set/{sent.configuration_set}"],
        "detail": {"eventType": kind, "mail": mail, name: {**outcome, **details}},
    }
