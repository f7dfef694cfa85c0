"""The log decides whether an email is sent: its keys, its doubts, and SES's answers and events."""

import itertools
import json
import signal
from contextlib import suppress
from datetime import timedelta
from hashlib import sha256

import pytest

from eachturn import job
from invoicing.fill import invoices

JOB = "remind_overdue"
SENDER = "keys@example.com"
SEND = {"operation": "SendEmail", "where": lambda call: "eachturn-notice" not in str(call.params["EmailTags"])}
UNVERIFIED = "Email address is not verified. The following identities failed the check in region US-EAST-1: "


def fill(stack, count):
    return [row.billing_email for row in stack.fill("invoices", invoices(count))]


def entries(stack):
    return [item for item in stack.log() if item.pk.startswith("email#")]


def failures(run):
    return [(failure["uid"], failure["code"]) for failure in run.get("failures", [])]


def send(ctx, **given):
    return ctx.sdk.send_email("billing", **{"to": "ana@example.com", "subject": "Hello", "body": "Text"} | given)


@pytest.fixture
def greet(stack):
    @stack.define
    def greet(data, ctx):
        sent = send(ctx, **data)
        return {"duplicate": sent.duplicate, "id": sent.message_id}


def test_an_email_costs_one_put_and_its_outcome_joins_the_commit_of_the_next_act(stack):
    fill(stack, 2)
    stack.run_to_end(JOB)
    for uid in ("invoice-000001", "invoice-000002"):
        made = [call.operation for call in stack.calls if call.uid == uid and call.table != "invoices"]
        assert made == ["PutItem", "SendEmail", "PutItem"]


def test_rows_subjects_and_runs_each_get_their_own_email(stack):
    fill(stack, 2)

    @stack.define
    def twice(data, ctx):
        ctx.job.each("invoices", {}, lambda row: [send(ctx, subject=subject) for subject in ("One", "Two", "One")])

    stack.run_to_end("twice")
    stack.run_to_end("twice")
    assert [email.subject for email in stack.emails] == ["One", "Two"] * 4


def test_a_refused_email_is_sent_after_a_crash_and_is_no_duplicate(stack, greet):
    stack.faults.refuse("SendingPausedException", **SEND)
    killed = stack.faults.kill_after(where=lambda call: call.params.get("Item", {}).get("state") == {"S": "failed"})
    run = stack.run_to_end("greet")
    assert killed.hits
    assert [run.result] == [{"duplicate": False, "id": email.message_id} for email in stack.emails]


def test_a_throttled_send_is_tried_again(stack):
    everyone = fill(stack, 5)
    throttle = stack.faults.refuse("TooManyRequestsException", 429, "Maximum sending rate exceeded.", nth=3, **SEND)
    run = stack.fire(JOB)
    assert throttle.hits
    assert (run.status, run.done, stack.recipients) == ("completed", 5, everyone)


@pytest.mark.parametrize(
    ("code", "status", "said", "expected"),
    [
        ("MessageRejected", 400, "Email contains a virus.", "EMAIL_REJECTED"),
        ("MessageRejected", 400, UNVERIFIED + invoices(1)[0]["billing_email"], "EMAIL_REJECTED"),
        ("BadRequestException", 400, "Illegal address", "EMAIL_REJECTED"),
        ("RequestEntityTooLargeException", 413, "Too long.", "EMAIL_REJECTED"),
        ("InternalFailure", 500, "", "EMAIL_IN_DOUBT"),
        ("ServiceUnavailable", 503, "", "EMAIL_IN_DOUBT"),
        ("AnAnswerWithNoMessageId", 200, "", "EMAIL_IN_DOUBT"),
    ],
)
def test_an_answer_about_one_email_fails_its_row_alone(stack, code, status, said, expected):
    everyone = fill(stack, 2)
    stack.faults.refuse(code, status, said, **SEND)
    run = stack.fire(JOB)
    assert (run.status, failures(run)) == ("partial", [("invoice-000001", expected)])
    assert stack.recipients == everyone[1:]


@pytest.mark.parametrize(
    ("answer", "status", "code"),
    [
        (("TooManyRequestsException", 429, "Maximum sending rate exceeded."), "held", "SES_THROTTLED"),
        (("TooManyRequestsException", 429, "Daily message quota exceeded."), "held", "SES_DAILY_QUOTA"),
        (("MessageRejected", 400, UNVERIFIED + "Billing <billing@example.com>"), "retrying", "SES_SENDER_UNVERIFIED"),
        (("MessageRejected", 400, "Sending paused for this account."), "retrying", "SES_REFUSED"),
        (("MailFromDomainNotVerifiedException", 400, "MAIL FROM is not verified."), "retrying", "SES_REFUSED"),
        (("SendingPausedException", 400), "retrying", "SES_REFUSED"),
        (("AccountSuspendedException", 400), "retrying", "SES_REFUSED"),
        (("AccessDeniedException", 403), "retrying", "SES_REFUSED"),
        (("NotFoundException", 404, "Configuration set does not exist."), "retrying", "SES_REFUSED"),
        (None, "retrying", "SES_UNREACHABLE"),
    ],
)
def test_trouble_with_ses_itself_burns_no_row(stack, answer, status, code):
    everyone = fill(stack, 2)
    if answer:
        stack.faults.refuse(*answer, nth=2, times=None, **SEND)
    else:
        stack.faults.fail_to_connect(2, times=None, **SEND)
    run = stack.fire(JOB)
    assert (run.status, run.error["code"], run.failed, run.attempt) == (status, code, 0, int(status == "retrying"))
    stack.faults.clear()
    stack.settle()
    assert stack.run(JOB).status == "completed"
    assert (stack.run(JOB).done, stack.recipients) == (2, everyone)


def test_nothing_is_sent_while_the_log_is_unreachable(stack):
    everyone = fill(stack, 2)
    stack.faults.fail_to_connect(table="LogTable", where=lambda call: call.uid, times=None)
    run = stack.fire(JOB)
    assert (run.status, run.error["code"], run.failed, stack.emails) == ("retrying", "LOG_UNAVAILABLE", 0, [])
    stack.faults.clear()
    stack.settle()
    assert stack.recipients == everyone


def test_a_mailing_that_meets_the_daily_quota_is_held_and_finishes_the_next_day(stack):
    everyone = fill(stack, 4)
    stack.daily_quota = 2
    run = stack.fire(JOB)
    assert (run.status, run.done, run.failed, run.attempt) == ("held", 2, 0, 0)
    stack.advance(timedelta(hours=23))
    stack.settle()
    assert (stack.run(JOB).status, stack.run(JOB).done, stack.recipients) == ("completed", 4, everyone)
    assert timedelta(hours=24) <= stack.emails[2].time - stack.emails[0].time < timedelta(hours=24, minutes=30)
    assert stack.notices == []


def test_three_unanswered_calls_in_a_row_fail_the_turn(stack):
    everyone = fill(stack, 5)
    stack.faults.lose_answer(times=3, **SEND)
    run = stack.fire(JOB)
    assert (run.status, run.error["code"], len(stack.emails)) == ("retrying", "CALLS_UNANSWERED", 3)
    stack.settle()
    run = stack.status(JOB)
    assert (run.done, run.failed, len(run.unsettled_emails), stack.recipients) == (2, 3, 3, everyone)


def test_an_answer_between_unanswered_calls_starts_the_count_again(stack):
    fill(stack, 4)
    stack.faults.lose_answer(operation="SendEmail", where=lambda call: call.uid != "invoice-000003", times=None)
    assert stack.fire(JOB).summary == "1 done, 3 failed"


def test_a_swallowed_doubt_fails_its_row_and_the_jobs_own_retry_sends_nothing(stack):
    fill(stack, 1)

    @stack.define
    def swallow(data, ctx):
        def row(invoice):
            for _ in range(2):
                with suppress(Exception):
                    send(ctx)

        ctx.job.each("invoices", {}, row)

    stack.faults.lose_answer(**SEND)
    assert failures(stack.fire("swallow")) == [("invoice-000001", "EMAIL_IN_DOUBT")]
    assert len(stack.emails) == 1


def test_a_frozen_turn_and_its_successor_send_one_copy_between_them(stack):
    everyone = fill(stack, 2)
    stack.faults.run_before(stack.settle, **SEND)
    stack.fire(JOB)
    assert sorted(stack.recipients) == everyone
    assert failures(stack.run(JOB)) == [("invoice-000001", "EMAIL_IN_DOUBT")]
    assert [entry["row"] for entry in stack.status(JOB).sent_after_all] == ["invoice-000001"]


def test_a_refusal_that_a_frozen_turn_gets_leaves_its_successors_doubt_listed(stack):
    fill(stack, 2)
    stack.faults.run_before(stack.settle, **SEND)
    stack.faults.refuse("SendingPausedException", **SEND)
    stack.fire(JOB)
    assert failures(stack.run(JOB)) == [("invoice-000001", "EMAIL_IN_DOUBT")]
    assert [entry["row"] for entry in stack.status(JOB).unsettled_emails] == ["invoice-000001"]


def test_an_event_from_ses_settles_a_doubt_before_the_retry(stack):
    everyone = fill(stack, 2)
    stack.faults.kill_after(**SEND)
    stack.fire(JOB)
    stack.deliver_ses_event(stack.emails[0])
    stack.settle()
    run = stack.status(JOB)
    assert (run.status, run.done, run.unsettled_emails, stack.recipients) == ("completed", 2, [], everyone)


@pytest.mark.parametrize("lost", [False, True])
def test_an_event_that_overtakes_the_answer_stands(stack, lost):
    fill(stack, 1)
    stack.faults.run_after(lambda: stack.deliver_ses_event(stack.emails[0], "Bounce"), **SEND)
    if lost:
        stack.faults.lose_answer(**SEND)
    assert stack.fire(JOB).status == "completed"
    stack.drain()
    assert [entry["note"] for entry in stack.status(JOB).bounces] == ["bounced"]


def test_status_shows_a_doubt_until_ses_confirms_the_send(stack):
    everyone = fill(stack, 2)
    stack.faults.lose_answer(2, **SEND)
    stack.fire(JOB)
    (doubt,) = stack.status(JOB).unsettled_emails
    assert (doubt["row"], doubt["recipients"], doubt["state"]) == ("invoice-000002", everyone[1:], "in_doubt")
    stack.deliver_ses_event(stack.emails[1])
    run = stack.status(JOB)
    assert run.unsettled_emails == []
    assert [entry["message_id"] for entry in run.sent_after_all] == [stack.emails[1].message_id]


def test_status_shows_bounces_in_whatever_order_events_come(stack):
    fill(stack, 4)
    stack.fire(JOB)
    news = [("Bounce", {}), ("Complaint", {}), ("Bounce", {"bounceSubType": "OnAccountSuppressionList"}), ("Send", {})]
    for email, (kind, details) in zip(stack.emails, news, strict=True):
        stack.deliver_ses_event(email, kind, **details)
        assert stack.deliver_ses_event(email, "Send") == {"recorded": False}
    assert [entry["note"] for entry in stack.status(JOB).bounces] == ["bounced", "complained", "suppressed"]


def stop_in_doubt(stack):
    stack.faults.lose_answer(**SEND)
    run = stack.run_to_end("greet")
    assert (run.status, run.error["code"], len(stack.emails)) == ("stopped", "EMAIL_IN_DOUBT", 1)


def test_only_resend_in_doubt_sends_again_and_only_once(stack, greet):
    stop_in_doubt(stack)
    stack.resume("greet")
    stack.settle()
    assert len(stack.emails) == 1
    stack.faults.lose_answer(**SEND)
    stack.resume("greet", resend_in_doubt=True)
    stack.settle()
    assert (stack.run("greet").status, len(stack.emails)) == ("stopped", 2)


def test_a_refused_resend_leaves_the_first_send_in_doubt(stack, greet):
    stop_in_doubt(stack)
    stack.faults.refuse("SendingPausedException", **SEND)
    stack.resume("greet", resend_in_doubt=True)
    stack.take_turn()
    assert stack.run("greet").error["code"] == "SES_REFUSED"
    assert len(stack.status("greet").unsettled_emails) == 1
    stack.settle()
    run = stack.status("greet")
    assert (run.status, run.unsettled_emails, len(stack.emails)) == ("completed", [], 2)


def test_a_chosen_key_holds_across_runs_and_wordings_for_400_days(stack, greet):
    first = stack.fire("greet", data={"key": "dunning:7"}).result
    stack.advance(timedelta(days=399))
    again = stack.fire("greet", data={"key": "dunning:7", "to": "bo@example.com", "subject": "Other"}).result
    assert again == {"duplicate": True, "id": first["id"]}
    stack.advance(timedelta(days=2))
    assert stack.fire("greet", data={"key": "dunning:7"}).result["duplicate"] is False
    assert len(stack.emails) == 2


def test_no_body_reaches_the_tables_or_the_logs(stack, caplog, capfd):
    fill(stack, 3)

    @stack.define
    def private(data, ctx):
        files = [{"filename": "a.txt", "content": b"HUSH"}]
        ctx.job.each("invoices", {}, lambda row: send(ctx, body="HUSH", html="<p>HUSH</p>", attachments=files))

    stack.faults.lose_answer(**SEND)
    stack.faults.refuse("MessageRejected", nth=2, **SEND)
    stack.fire("private")
    assert sorted(entry.state for entry in entries(stack)) == ["failed", "in_doubt", "sent"]
    logged = str([vars(record) for record in caplog.records]) + "".join(capfd.readouterr())
    assert "row.failed" in logged
    assert "HUSH" not in logged + json.dumps([stack.log(), stack.runs()], default=str)


@pytest.mark.stack(parameters={"SesSendRate": 1})
def test_sends_are_paced_by_recipient_from_turn_to_turn_without_timing_rows_out(stack):
    fill(stack, 4)

    @stack.define
    @job(row_timeout=20)
    def paced(data, ctx):
        copies = [f"copy{n}@example.com" for n in range(29)]
        ctx.job.each("invoices", {}, lambda row: send(ctx, bcc=copies), page_size=2)

    began = stack.now
    assert stack.run_to_end("paced").done == 4
    waited = [(email.time - began).total_seconds() for email in stack.emails]
    assert all(seconds >= 30 * n for n, seconds in zip(itertools.count(1), waited))


@pytest.mark.stack(parameters={"SesSendRate": 1})
def test_emails_already_sent_use_none_of_the_pace(stack):
    @stack.define
    @job(timeout=130, max_turns=5)
    def longer_than_a_turn(data, ctx):
        for subject in "abcd":
            send(ctx, subject=subject, bcc=[f"copy{n}@example.com" for n in range(49)])

    assert stack.run_to_end("longer_than_a_turn").status == "completed"
    assert [email.subject for email in stack.emails] == list("abcd")


def test_a_time_limit_waits_until_a_claimed_call_is_settled(stack):
    fill(stack, 1)

    @stack.define
    @job(row_timeout=30, notify=())
    def slow(data, ctx):
        def row(invoice):
            send(ctx)
            send(ctx, subject="Too late")

        ctx.job.each("invoices", {}, row)

    def outlast_the_row(call):
        """A predicate runs inside the call, under the turn's alarm, which is made to ring now."""
        stack.advance(31)
        signal.raise_signal(signal.SIGALRM)

    stack.faults.kill_before(operation="SendEmail", where=outlast_the_row, optional=True)
    assert failures(stack.fire("slow")) == [("invoice-000001", "JOB_ITEM_TIMEOUT")]
    assert [(entry.subject, entry.state) for entry in entries(stack)] == [("Hello", "sent")]


def test_email_keys_never_change(stack):
    """A run that spans an upgrade would email its rows again."""
    fill(stack, 1)

    @stack.define
    def keyed(data, ctx):
        send(ctx, subject="chosen", key="dunning:7")
        ctx.sdk.with_idempotency("bill:7", lambda: send(ctx, subject="block", sender=SENDER).duplicate)
        send(ctx, subject="outside é", to=["Bo <BO@example.com>", "ana@example.com"], sender=SENDER)
        ctx.job.each("invoices", {}, lambda row: send(ctx, subject="row", sender=SENDER))
        ctx.job.each_in(lambda _: [("a", 7)], lambda item: send(ctx, subject="item", sender=SENDER), name="items")

    stack.verify(SENDER)
    origin = stack.fire("keyed").origin
    row = r'"{\"uid\":{\"S\":\"invoice-000001\"}}"'
    hashed = {
        "chosen": '["email",["chosen","dunning:7"]]',
        "block": f'["email",["block","bill:7"],"billing",["ana@example.com"],"{SENDER}","block"]',
        "outside é": f'["email",["outside","{origin}",0],"billing",["ana@example.com","bo@example.com"],"{SENDER}",'
        r'"outside \u00e9"]',
        "row": f'["email",["row","{origin}","invoices",{row}],"billing",["ana@example.com"],"{SENDER}","row"]',
        "item": f'["email",["row","{origin}","step items","7"],"billing",["ana@example.com"],"{SENDER}","item"]',
    }
    expected = {subject: sha256(text.encode()).hexdigest() for subject, text in hashed.items()}
    assert {entry.subject: entry.pk.removeprefix("email#") for entry in entries(stack)} == expected
    assert {email.subject: email.tags["eachturn-key"] for email in stack.emails} == expected


def test_a_rows_key_is_hashed_in_one_spelling_whatever_its_characters(stack):
    spellings = {
        'q"\\/~': r"q\"\\/~",
        "\b\t\n\f\r\x00\x1f": r"\b\t\n\f\r\u0000\u001f",
        "\x7f": r"\u007f",
        "é😀": r"\u00e9\ud83d\ude00",
    }
    stack.fill("invoices", [{"uid": uid} for uid in spellings])

    @stack.define
    def keyed(data, ctx):
        ctx.job.each("invoices", {}, lambda row: send(ctx, subject="row", sender=SENDER))

    stack.verify(SENDER)
    origin = stack.fire("keyed").origin
    rows = [json.dumps(f'{{"uid":{{"S":"{spelling}"}}}}') for spelling in spellings.values()]
    hashed = [
        f'["email",["row","{origin}","invoices",{row}],"billing",["ana@example.com"],"{SENDER}","row"]' for row in rows
    ]
    assert {email.tags["eachturn-key"] for email in stack.emails} == {
        sha256(text.encode()).hexdigest() for text in hashed
    }
