"""The cause in a message that eachturn wrote for a developer: a stored error, a warning, or a note about the stack.

Every such message gives its cause in its first sentence, and its remedy after that. Only the remedy may speak of
events and commands, so the cause can be shown to anyone. A cause that is itself in the engine's terms is said by its
code instead, which also serves for the errors that earlier releases stored.

The console shows the remedy too, except the sentences that say which event to send. There, buttons send the events.
"""

import re

SAID_BY_CODE = {
    "JOB_EXPIRED": "The run is too old to go on.",
    "JOB_LEASE_EXPIRED": "The run was cut off: it ran out of time or memory, or crashed.",
    "JOB_LEASE_LOST": "The run was taken up again while it was still working, so the earlier work was stopped.",
    "JOB_STEP_CHANGED": "The job no longer has the steps that this run had begun.",
    "JOURNAL_DAMAGED": "Part of this run's record is lost, so its latest emails and charges may not be listed.",
    "LOG_UNAVAILABLE": "The run could not use the tables that record what it does.",
}
# A remedy may begin with the name of an event, which has no capital.
_SENTENCE_END = re.compile(r"(?<=[.?!])(?=\s+(?:[A-Z`]|retry_failed\b|resume\b))")
# How a message names an event, an event's option, or a command that a page stands in for. No page can mend a
# deployment, so the commands that do are not among them.
_NAMES_AN_EVENT = re.compile(
    r"\b(retry_failed|skip_row|resend_in_doubt)\b"
    r"|\b([Ss]end|with) settle\b|`status`"
    r'|"(changed|force|release)": '
    r"|`eachturn (?!sync|doctor)"
)


def cause_of(message: str, code: str | None = None) -> str:
    return SAID_BY_CODE.get(code or "") or _SENTENCE_END.split(message.strip(), maxsplit=1)[0]


def without_events(message: str) -> str:
    """The message without the sentences of its remedy that name an event, as "Then send retry_failed" does."""
    cause, *remedy = _SENTENCE_END.split(message.strip())
    return cause + "".join(sentence for sentence in remedy if not _NAMES_AN_EVENT.search(sentence))


def code_in_words(code: str) -> str:
    """Turns EMAIL_REJECTED into "email rejected". A code in mixed case, such as an exception's name, keeps its case."""
    return (code.lower() if code.isupper() else code).replace("_", " ")


def decline_in_words(code: object) -> str:
    """Stripe's reason for declining a card, such as "insufficient funds"."""
    if code in (None, "generic_decline", "card_declined"):
        return "the bank gave no reason"
    return str(code).replace("_", " ")
