"""The cause in a message that eachturn wrote for a developer: a stored error, a warning, or a note about the stack.

Every such message gives its cause in its first sentence, and its remedy after that. Only the remedy may speak of
events and commands, so the cause can be shown to anyone. A cause that is itself in the engine's terms is said by its
code instead, which also serves for the errors that earlier releases stored.

The console shows the remedy too, with the names of its buttons in place of the events that they send.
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
# How a remedy names an event or its option, and what the console calls the button or choice that stands for it.
_BUTTONS = {
    r"\bSend (?=retry_failed\b|resume\b)": "Press ",
    r"\bsend (?=retry_failed\b|resume\b)": "press ",
    r"\bretry_failed\b": "Retry",
    r"(?<=[Pp]ress )resume\b|(?<=\. )resume\b|(?<=^ )resume\b": "Resume",
    r'"changed": "new"': '"It is a new one"',
    r'"changed": "same"': '"It is the same one"',
    r'"resend_in_doubt"': '"Make the calls in doubt again"',
    r"\b(?<=send )settle\b": "your answer under Needs checking",
    r"\bwith settle\b": "under Needs checking",
    # Only in the engine's own phrases, since a job's message may name a column `status`.
    r"`status`(?= shows whether | lists those )": "The run's page",
    r"(?<=Look at )`status`(?= again)": "the run's page",
}
# The name under which an IterableJob's one step is stored: "it-" and the run's id.
_ITERABLE_STEP = r"it-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_ITERABLE_LABEL = "items"


def cause_of(message: str, code: str | None = None) -> str:
    return SAID_BY_CODE.get(code or "") or _SENTENCE_END.split(message.strip(), maxsplit=1)[0]


def with_buttons(message: str) -> str:
    """The message with the console's buttons in place of events: "Then send retry_failed" gives "Then press Retry"."""
    cause = cause_of(message)
    remedy = message.strip().removeprefix(cause)
    for event, button in _BUTTONS.items():
        remedy = re.sub(event, button, remedy)
    return cause + remedy


def offers_changed(message: str) -> bool:
    """Whether its remedy is to resume or retry with `changed`. The console must then offer that choice."""
    return '"changed": ' in message


def step_label(name: str) -> str:
    """What people see as a step's name. An IterableJob's stored name would tell them nothing."""
    return _ITERABLE_LABEL if re.fullmatch(_ITERABLE_STEP, name) else name


def with_step_labels(message: str) -> str:
    """The message with each step that it names called as `step_label` calls it."""
    return re.sub(rf"(\b[Ss]tep '?){_ITERABLE_STEP}", rf"\1{_ITERABLE_LABEL}", message)


def code_in_words(code: str) -> str:
    """Turns EMAIL_REJECTED into "email rejected". A code in mixed case, such as an exception's name, keeps its case."""
    return (code.lower() if code.isupper() else code).replace("_", " ")


def decline_in_words(code: object) -> str:
    """Stripe's reason for declining a card, such as "insufficient funds"."""
    if code in (None, "generic_decline", "card_declined"):
        return "the bank gave no reason"
    return str(code).replace("_", " ")
