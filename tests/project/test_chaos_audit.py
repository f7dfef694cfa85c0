"""The chaos run's audit must be able to fail."""

from dataclasses import replace

import pytest
from proofs.chaos.audit import Audit
from proofs.chaos.evidence import Claims, Night, World
from proofs.chaos.firing import Firing
from proofs.chaos.log_audit import Log
from proofs.chaos.ses import Accepted
from proofs.chaos.workload import OWNER, STALE_TOTAL, Job

from eachturn._model.entries import term_digest

JOB = Job("bill", bills=True, leaves=False, options={}, arrivals={}, credits={})
WINDOW = "2027-01-04T09:00:00.000Z"
ROW = {
    "uid": "bill-ana",
    "status": "open",
    "cents": 500,
    "late_fee": 100,
    "visits": 0,
    "email": "bill-ana@example.com",
    "card": "pm_card_visa",
    "posts_to": "chat",
}
PAYMENT = {"id": "pi_1", "amount": 480, "metadata": {"row": "bill-ana"}}
SMS, POST = ({"service": service, "row": "bill-ana", "owed": 480} for service in ("sms", "chat"))
RECEIPT = Accepted("1", "bill-ana@example.com", "Receipt for 480", "", {})
PLACES = list(JOB.places)
REPORTS = [Accepted(uid, f"{uid}@example.com", "Progress", "", {}) for uid in PLACES]
OUTSIDE_CALLS = [{"service": service, "row": uid, "owed": 0} for uid in PLACES for service in ("sms", "chat")]
OUTSIDE_LEDGER = {uid: {"row": uid, "owed": 0} for uid in PLACES}
ZEROED = {uid: {"total": 0, "visits": 1} for uid in PLACES}
NOTICE = Accepted("3", OWNER, "bill needs you", f"Run {WINDOW} is partial. These need a person:", {})
STALE = {uid: {"total": STALE_TOTAL, "visits": 0} for uid in PLACES}
BEFORE = World({"bill-ana": ROW}, {"bill-ana": 20}, totals=STALE, ledger={}, emails=[], payments=[], calls=[])
UNBROKEN = World(
    rows={"bill-ana": ROW | {"visits": 1}},
    credits={"bill-ana": 0},
    totals=ZEROED | {"bill-above": {"total": 1, "visits": 1}},
    ledger={"1": {"row": "bill-ana", "owed": 480, "payment": "pi_1"}} | OUTSIDE_LEDGER,
    emails=[RECEIPT, *REPORTS],
    payments=[PAYMENT],
    calls=[SMS, POST, *OUTSIDE_CALLS],
)
PAYEE = ROW | {"status": "payable"}
PAYOUT = {"service": "bank", "row": "bill-ana", "owed": 500}
BEFORE_PAYOUT = replace(BEFORE, rows={"bill-ana": PAYEE})
PAID_OUT = World(
    rows={"bill-ana": PAYEE | {"visits": 1}},
    credits=BEFORE.credits,
    totals=ZEROED | {"bill-between": {"total": 1, "visits": 1}},
    ledger={"1": {"row": "bill-ana", "owed": 500}} | OUTSIDE_LEDGER,
    emails=[Accepted("1", "bill-ana@example.com", "Paid 500", "", {}), *REPORTS],
    payments=[],
    calls=[PAYOUT, *OUTSIDE_CALLS],
)


def broken(after, *, done=1, code=None, in_doubt=False, audit=None, before=BEFORE, counts=None):
    totals = {"done": 0, "failed": 1} if code else {"done": done, "failed": 0}
    run = totals | {
        "job": "bill",
        "run": WINDOW,
        "status": "partial" if code else "completed",
        "result": totals,
        "counts": {"cents": 500 * totals["done"], "above": 1, "between": 1, "after": 1} | (counts or {}),
        "failures": [{"uid": "bill-ana", "code": code}] if code else [],
    }
    doubts = [{"row": "bill-ana", "at": WINDOW}] if in_doubt else []
    status = {
        "unsettled_emails": doubts,
        "unsettled_stripe": [],
        "unsettled_calls": [],
        "unsettled_http": [],
        "sent_after_all": [],
    }
    audit = audit or Audit()
    audit.add(Night(before, after, mended=set()), [JOB], {"bill": Claims(Firing([run]), status)})
    return {promise: len(cases) for promise, cases in audit.broken.items() if cases}


def test_an_unbroken_night_passes():
    assert broken(UNBROKEN) == {}
    assert broken(PAID_OUT, before=BEFORE_PAYOUT) == {}


def test_a_run_that_says_completed_and_made_nothing_fails():
    assert broken(BEFORE) == {"lost emails": 4, "lost payments": 1, "lost SMS": 4, "lost posts": 4, "lost writes": 12}


@pytest.mark.parametrize(
    ("change", "promise"),
    [
        ({"emails": REPORTS}, "lost emails"),
        ({"payments": []}, "lost payments"),
        ({"calls": [SMS, *OUTSIDE_CALLS]}, "lost posts"),
        ({"calls": [SMS, *UNBROKEN.calls]}, "duplicate SMS"),
        ({"calls": [POST, *UNBROKEN.calls]}, "duplicate posts"),
        ({"ledger": OUTSIDE_LEDGER}, "lost writes"),
        ({"emails": [RECEIPT, *UNBROKEN.emails]}, "duplicate emails"),
        ({"payments": [PAYMENT, PAYMENT | {"id": "pi_2", "amount": 600}]}, "duplicate payments"),
        ({"rows": {"bill-ana": ROW | {"visits": 2}}}, "duplicate writes"),
        ({"payments": [PAYMENT | {"amount": 500}]}, "rows with a wrong email, payment or write"),
    ],
)
def test_each_difference_from_an_unbroken_night_fails(change, promise):
    assert promise in broken(replace(UNBROKEN, **change))


@pytest.mark.parametrize("uid", PLACES)
def test_each_act_outside_the_loops_must_be_made_exactly_once(uid):
    def changed(**change):
        return broken(replace(UNBROKEN, **change))

    def total(**change):
        return changed(totals=UNBROKEN.totals | {uid: UNBROKEN.totals[uid] | change})

    email = REPORTS[PLACES.index(uid)]
    assert changed(emails=[*UNBROKEN.emails, email]) == {"duplicate emails": 1}
    assert changed(emails=[one for one in UNBROKEN.emails if one != email]) == {"lost emails": 1}
    for service, noun in (("sms", "SMS"), ("chat", "posts")):
        call = {"service": service, "row": uid, "owed": 0}
        assert changed(calls=[*UNBROKEN.calls, call]) == {f"duplicate {noun}": 1}
        assert changed(calls=[one for one in UNBROKEN.calls if one != call]) == {f"lost {noun}": 1}
    assert changed(ledger=UNBROKEN.ledger | {"again": OUTSIDE_LEDGER[uid]}) == {"duplicate writes": 1}
    assert changed(ledger={key: one for key, one in UNBROKEN.ledger.items() if key != uid}) == {"lost writes": 1}
    assert total(visits=2) == {"duplicate writes": 1}
    assert total(visits=0) == {"lost writes": 1}
    assert total(total=STALE_TOTAL + UNBROKEN.totals[uid]["total"]) == {"lost writes": 1}
    for times in (0, 2):
        assert broken(UNBROKEN, counts={JOB.places[uid]: times}) == {"wrong counts": 1}


@pytest.mark.parametrize("total", [0, 2], ids=["zeroed again", "added twice"])
def test_a_total_must_hold_what_the_rows_added_after_it_was_zeroed(total):
    assert broken(replace(UNBROKEN, totals=ZEROED | {"bill-above": {"total": total, "visits": 1}})) == {
        "wrong totals": 1
    }


def test_a_payout_must_be_made_exactly_once():
    assert broken(replace(PAID_OUT, calls=OUTSIDE_CALLS), before=BEFORE_PAYOUT) == {"lost payouts": 1}
    assert broken(replace(PAID_OUT, calls=[PAYOUT, *PAID_OUT.calls]), before=BEFORE_PAYOUT) == {"duplicate payouts": 1}


def test_an_unfinished_row_gets_another_payout_only_after_its_release():
    assert "duplicate payouts" in broken(PAID_OUT, before=BEFORE_PAYOUT, audit=Audit(unfinished={"bill-ana"}))
    released = Audit(unfinished={"bill-ana"})
    released.release({"bill-ana"})
    assert broken(PAID_OUT, before=BEFORE_PAYOUT, audit=released) == {}


def test_a_row_that_was_handled_and_not_counted_fails():
    assert broken(UNBROKEN, done=0) == {"rows uncounted": 1, "wrong counts": 1}


def test_a_doubt_excuses_its_email_only_if_it_is_listed_and_must_be_told():
    told, untold = replace(UNBROKEN, emails=[*REPORTS, NOTICE]), replace(UNBROKEN, emails=REPORTS)
    assert broken(told, code="EMAIL_IN_DOUBT", in_doubt=True) == {}
    assert "lost emails" in broken(told, code="EMAIL_IN_DOUBT")
    assert broken(untold, code="EMAIL_IN_DOUBT", in_doubt=True) == {
        "doubts and unfinished rows not told to the owner": 1
    }


def test_a_row_left_unfinished_may_not_pay_the_next_night():
    assert "duplicate payments" in broken(UNBROKEN, audit=Audit(unfinished={"bill-ana"}))
    refused = replace(UNBROKEN, ledger=OUTSIDE_LEDGER, emails=REPORTS, payments=[], calls=OUTSIDE_CALLS)
    assert broken(refused, code="ROW_UNFINISHED", audit=Audit(unfinished={"bill-ana"})) == {}


TAGGED = replace(RECEIPT, tags={"eachturn-key": ["e"]})
LOGGED_WORLD = replace(BEFORE, emails=[TAGGED, NOTICE], payments=[PAYMENT], calls=[SMS, POST])
ENTRIES = {
    "email": {"key": "e", "recipients": [TAGGED.to], "message_id": "1", "reports": [f"bounced: {TAGGED.to}"]},
    "stripe": {"key": "s", "answer": '{"id":"pi_1"}'},
    "once": {"key": "o"},
    "http": {"key": "h"},
}
REFERENCES = [*(("bill-ana", key) for key in "esoh"), (TAGGED.to, "e"), ("1", "e"), ("pi_1", "s")]


def broken_in_log(*, references=REFERENCES, **changes):
    """Each change is to the entry of that kind, and None takes the entry away."""
    common = {"row": "bill-ana", "state": "sent", "claim": "the same thread"}
    entries = [
        common | {"pk": f"{kind}#{entry['key']}", "kind": kind} | entry | changes.get(kind, {})
        for kind, entry in ENTRIES.items()
        if changes.get(kind, {}) is not None
    ]
    log = Log([*entries, *({"pk": f"find#{term_digest(term)}", "key": key} for term, key in references)])
    audit = Audit()
    audit.add_log(log, LOGGED_WORLD, [(TAGGED, "Bounce")])
    return {promise: len(cases) for promise, cases in audit.broken.items() if cases}


def test_a_whole_log_passes():
    assert broken_in_log() == {}


@pytest.mark.parametrize("change", [None, {"state": "failed"}])
@pytest.mark.parametrize("kind", ENTRIES)
def test_each_made_effect_needs_an_entry_that_does_not_deny_it(kind, change):
    assert broken_in_log(**{kind: change})["made effects with no log entry"] == 1


@pytest.mark.parametrize("missing", REFERENCES)
def test_each_entry_needs_all_its_references(missing):
    others = [reference for reference in REFERENCES if reference != missing]
    assert broken_in_log(references=others) == {"log entries that lack a reference": 1}


@pytest.mark.parametrize("change", [{"reports": []}, {"state": "in_doubt"}, {"message_id": None}])
def test_an_event_from_ses_must_be_on_its_entry(change):
    assert broken_in_log(email=change) == {"SES events that are not on their entry": 1}


def test_a_turn_that_is_cut_off_may_leave_one_doubt_on_each_thread():
    cut_off = {"state": "sending"}
    assert broken_in_log(once=cut_off, http=cut_off | {"claim": "another thread"}) == {}
    assert broken_in_log(once=cut_off, http=cut_off) == {"second doubts left by one thread of one turn": 1}
