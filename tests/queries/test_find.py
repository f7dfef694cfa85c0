"""Did Ana get it? Was she charged?"""

import pytest

from eachturn import Refused


def found(stack, term, **options):
    return [(one.job, one.kind, one.status) for one in stack.client.find(term, **options).found]


def test_an_address_a_row_and_each_id_lead_to_the_same_story_newest_first(club, stack, cli):
    club.join("ana", "bo")
    club.run()
    email = next(one for one in stack.emails if "ana" in one.to[0])
    stack.deliver_ses_event(email, "Bounce", bounceType="Permanent")
    payment = next(one.id for one in stack.client.find("ana").found if one.kind == "stripe")

    assert payment in [one.id for one in stack.stripe.payments]
    for term in ("Ana@Example.com", "ana", email.message_id, payment):
        assert found(stack, term) == [("dues", "email", "bounced"), ("dues", "stripe", "sent")]
    assert stack.invoke({"action": "find", "term": "ana"}) == cli.json("find", "ana")
    assert "Scan" not in [call.operation for call in cli.calls]
    assert (cli("find", "cy").exit_code, "cannot see" in cli("find", "cy").stdout) == (1, True)


def test_it_reaches_across_jobs_and_runs_and_can_be_narrowed(club, stack):
    club.join("ana", org="north")
    club.run(club.mail)
    stack.run_to_end("dues", org="north")
    club.run(club.mail, name="digest")

    assert [job for job, _, _ in found(stack, "ana@example.com")] == ["digest", "dues", "dues"]
    assert [
        len(found(stack, "ana@example.com", **one)) for one in ({"job": "dues"}, {"org": "north"}, {"org": "south"})
    ] == [2, 1, 0]
    assert (stack.client.find("ana", limit=2).truncated, stack.client.find("ana", limit=3).truncated) == (True, False)


def test_another_organisations_failure_is_not_found(club, stack):
    club.join("ana", org="north")
    club.define(lambda ctx, member: member["phone"])
    stack.run_to_end("dues", org="north")

    assert [found(stack, "ana", org=org) for org in ("north", "south")] == [[("dues", "failure", "failed")], []]


def test_a_failure_is_found_with_what_became_of_it(club, stack):
    club.decline("ana", "bo", "cy")
    club.run()
    club.join("ana")
    club.send("retry_failed", rows=["ana", "bo"])
    club.send("dismiss", rows=["cy"])

    def failures(name):
        return [status for _, kind, status in found(stack, name) if kind == "failure"]

    assert (failures("ana@example.com"), failures("bo")) == (["done on retry"], ["failed", "failed again"])
    assert (failures("cy"), ("dues", "stripe", "declined") in found(stack, "cy")) == (["dismissed"], True)


def test_someone_who_is_copied_in_is_not_shown_the_rows_payments(club, stack):
    club.join("ana")
    club.run(lambda ctx, member: (club.charge(ctx, member), club.mail(ctx, member, bcc="books@example.com")))

    assert found(stack, "books@example.com") == [("dues", "email", "sent")]


def test_an_address_is_found_as_it_was_written(club, stack):
    club.join("ana", email="Ana <ana@bücher.example>")
    club.run(club.mail)

    assert found(stack, "ana@bücher.example") == [("dues", "email", "sent")]


def test_an_email_whose_turn_was_killed_is_found_at_once_and_by_emails_in_a_later_run(club, stack, cli):
    club.join("ana")
    club.define(club.mail)
    stack.faults.kill_after(service="sesv2")
    stack.fire("dues")
    assert found(stack, "ana@example.com") == [("dues", "email", "sending")]

    stack.settle()
    club.join("ana", owes=False)
    stack.run_to_end("dues")
    assert "the last in_doubt: eachturn find ana@example.com" in cli("emails", "dues", "--to", "ana@example.com").stdout


def test_unsettled_lists_the_doubts_and_unfinished_payments_of_every_job_until_they_are_settled(club, stack, cli):
    club.join("ana")
    stack.faults.lose_answer(service="sesv2")
    club.run(club.mail, name="digest")
    stack.run_to_end("digest")
    club.join("ana", email="not an address")
    club.run()

    listed = stack.client.unsettled()

    assert [(one.job, one.row, one.status) for one in listed] == [
        ("digest", "ana", "in_doubt"),
        ("dues", "ana", "unfinished"),
    ]
    assert stack.invoke({"action": "unsettled"}).found == cli.json("unsettled")
    for one in listed:
        assert (cli("unsettled").exit_code, f"key {one.key[:12]}" in cli("unsettled").stdout) == (1, True)
        stack.client.settle(one.job, key=one.key, **{"release": True} if one.job == "dues" else {"happened": False})
    assert cli("unsettled").exit_code == 0


def test_an_email_that_ses_confirmed_is_found_by_its_id(club, stack):
    club.join("ana")
    stack.faults.lose_answer(service="sesv2")
    run = club.run(club.mail)
    stack.deliver_ses_event(stack.emails[0])

    (email,) = (one for one in stack.client.find(stack.emails[0].message_id).found if one.kind == "email")
    assert (email.status, email.run) == ("sent after all", run.run)


def test_a_live_trys_doubt_is_listed_and_can_be_settled(club, stack):
    club.join("ana")
    club.define(club.mail)
    stack.faults.lose_answer(service="sesv2")
    stack.try_job("dues", live=True)

    (doubt,) = stack.client.unsettled()
    stack.client.settle("dues", key=doubt.key, happened=True)

    assert (doubt.run, stack.client.unsettled()) == (None, [])


@pytest.mark.parametrize("term", ["", "x" * 401, 7])
def test_a_term_that_could_name_nothing_is_refused(stack, term):
    with pytest.raises(Refused, match="Give an address"):
        stack.client.find(term)


def test_the_references_never_change(club, stack):
    """Their keys are stored data: a change would hide everything that was written before it."""
    club.join("ana")
    stack.faults.lose_answer(service="sesv2")
    club.run(club.mail)

    assert sorted({item["pk"]["S"] for item in club.everything()[1] if item["pk"]["S"].startswith("find#")}) == [
        "find#c368dba09a9544615a2018ec903d8f36",
        "find#d85ead668f26c2123d305229fe3887ac",
    ]
