"""Each of SES's events keeps its kind, and a milder one never hides a graver one."""

import pytest

AWAY = ("Bounce", {"bounceType": "Transient"})
DEAD = ("Bounce", {"bounceType": "Permanent"})
SPAM = ("Complaint", {})


@pytest.fixture
def tell(stack):
    @stack.define
    def greet(data, ctx):
        ctx.sdk.send_email("billing", to="ana@example.com", cc="bo@example.com", subject="Hello", body="Text")

    stack.run_to_end("greet")
    return lambda kind, details: stack.deliver_ses_event(stack.emails[0], kind, **details)


def notes(stack):
    return [entry.note for entry in stack.status("greet").bounces]


@pytest.mark.parametrize(
    ("event", "noted"),
    [
        (AWAY, ["transient"]),
        (("Bounce", {"bounceType": "Undetermined"}), ["undetermined"]),
        (("Complaint", {"complaintSubType": "OnAccountSuppressionList"}), ["suppressed"]),
        (("Complaint", {"complaintSubType": None}), ["complained"]),
        (("Complaint", {"complaintFeedbackType": "not-spam"}), []),
        (("Reject", {}), ["rejected"]),
        (("DeliveryDelay", {}), []),
    ],
)
def test_an_event_is_noted_as_what_it_is(stack, tell, event, noted):
    tell(*event)
    assert notes(stack) == noted


@pytest.mark.parametrize(
    ("events", "note"),
    [([SPAM, AWAY, DEAD, ("Delivery", {})], "complained"), ([DEAD, SPAM], "complained"), ([DEAD, AWAY], "bounced")],
)
def test_the_gravest_event_stands(stack, tell, events, note):
    for event in events:
        tell(*event)
    assert notes(stack) == [note]


def test_reports_say_which_address_had_which_trouble_once(stack, tell):
    for event, name, is_news in [(AWAY, "ana", True), (DEAD, "bo", True), (AWAY, "ana", False)]:
        about = {"bouncedRecipients": [{"emailAddress": f"{name}@example.com"}]}
        assert tell("Bounce", event[1] | about).recorded is is_news
    assert stack.status("greet").bounces[0].reports == ["bounced: bo@example.com", "transient: ana@example.com"]


@pytest.mark.parametrize("earlier", [[], [("Reject", {})]])
def test_a_complaint_survives_an_event_that_is_handled_at_the_same_moment(stack, tell, earlier):
    for event in earlier:
        tell(*event)
    stack.faults.run_after(lambda: tell(*SPAM), operation="GetItem", table="LogTable")
    tell(*AWAY)
    assert notes(stack) == ["complained"]


def test_a_bounce_survives_the_batch_of_a_turn_that_was_frozen(stack):
    @stack.define
    def greet(data, ctx):
        ctx.sdk.send_email("billing", to="ana@example.com", subject="Hello", body="Text")

    def bounce_while_frozen():
        stack.advance(1_200)
        stack.deliver_ses_event(stack.emails[0], DEAD[0], **DEAD[1])

    stack.faults.run_before(bounce_while_frozen, operation="BatchWriteItem")
    stack.fire("greet")
    stack.drain()
    assert notes(stack) == ["bounced"]
