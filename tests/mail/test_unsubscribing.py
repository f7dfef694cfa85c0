"""Mail to an SES contact list."""

import pytest

from eachturn import Email, SetupError

LIST = "contact_list='customers', topic='news'"
LINK = "{{amazonSESUnsubscribeUrl}}"
PLAIN = {"subject": "News", "body": "Hello"}


def link_of(email):
    return email.headers["List-Unsubscribe"].strip("<>")


def test_the_link_survives_placeholders_and_jinja_and_a_rows_own_is_not_filled(post, stack):
    hidden = f"{{% raw %}}{LINK}{{% endraw %}}"
    post.deploy({"n.subject.txt": "News", "n.txt": "{{ name }}|" + LINK, "n.html": "{{ name }}|" + hidden}, LIST)
    data = {"name": LINK}

    run = post.send(
        {"template": "n", "data": data},
        {"subject": "News", "body": "{name}|" + LINK, "html": "{name}|{{" + LINK + "}}", "data": data},
        {"subject": "News", "body": "|" + LINK, "html": "|" + LINK},
    )

    assert run.done == len(stack.emails) == 3
    for email, name in zip(stack.emails, (LINK, LINK, ""), strict=True):
        assert (email.contact_list, email.topic) == ("customers", "news")
        assert email.headers["List-Unsubscribe-Post"] == "List-Unsubscribe=One-Click"
        assert email.text.replace("\u2060", "") == email.html.replace("\u2060", "") == f"{name}|{link_of(email)}"


def test_an_email_that_could_not_be_unsubscribed_from_is_refused(post, stack):
    post.deploy(email=LIST)
    wrong = [
        {"cc": "bo@example.com"},
        {"bcc": "bo@example.com"},
        {"to": ["ana@example.com", "bo@example.com"]},
        {"headers": {"list-unsubscribe": "<https://example.com>"}},
        {"body": LINK * 2, "html": LINK},
        {"subject": LINK},
    ]
    run = post.send(*(PLAIN | one for one in wrong))
    assert ([one.code for one in run.failures], stack.emails) == (["EMAIL_LIST_RULE"] * len(wrong), [])


def test_the_link_needs_a_list_and_so_does_a_topic(post, stack):
    post.deploy()
    assert post.send(PLAIN | {"body": LINK}).failures[0].code == "EMAIL_LIST_RULE"
    with pytest.raises(SetupError, match="no contact_list"):
        Email("a@example.com", topic="news")


def test_redirected_mail_cannot_unsubscribe_anybody(post, stack):
    post.deploy(email=f"{LIST}, redirect_to='tester@example.com'")
    post.send(PLAIN | {"body": LINK})

    (email,) = stack.emails
    assert (email.to, email.contact_list, email.text) == (["tester@example.com"], None, "https://unsubscribe.invalid/")


@pytest.mark.parametrize("variable", ["LIST", "TOPIC"])
def test_a_missing_list_or_topic_stops_the_run_and_fails_no_row(post, stack, monkeypatch, variable):
    post.deploy(email="contact_list=Env('LIST'), topic=Env('TOPIC')")
    with monkeypatch.context() as changed:
        changed.setenv(variable, "other")
        run = post.send(PLAIN)
    assert (run.status, run.failed, run.error.code) == ("stopped", 0, "SES_LIST_MISSING")

    stack.resume("mail")
    stack.settle()
    assert stack.recipients == ["reader0@example.com"]


def test_find_shows_who_left_and_what_was_dropped_and_neither_is_a_bounce(post, stack, cli):
    post.deploy(email=LIST)
    post.send(PLAIN, PLAIN)
    stack.unsubscribe(stack.emails[0])
    stack.unsubscribe("reader1@example.com", topic="another")
    stack.advance(60)
    post.send(PLAIN, PLAIN)
    (dropped,) = stack.dropped
    stack.deliver_ses_event(dropped, "Bounce")
    stack.deliver_ses_event(dropped, "Send")

    assert stack.recipients == ["reader0@example.com", "reader1@example.com", "reader1@example.com"]
    found = stack.client.find("reader0@example.com").found
    assert [one.status for one in found] == ["dropped as unsubscribed", "unsubscribed"]
    assert "dropped as unsubscribed" in cli("find", "reader0@example.com").stdout
    status = stack.status("mail")
    assert (status.bounces, [one["recipients"] for one in status.unsubscribed]) == ([], [["reader0@example.com"]])


def test_subscribing_again_is_not_taken_for_leaving(post, stack):
    post.deploy(email=LIST)
    post.send(PLAIN)

    def choices(**topics):
        return {"topicSubscriptionStatus": [{"topicName": a, "subscriptionStatus": b} for a, b in topics.items()]}

    old, new = choices(news="OptOut", tips="OptOut"), choices(news="OptIn", tips="OptOut")
    stack.deliver_ses_event(stack.emails[0], "Subscription", oldTopicPreferences=old, newTopicPreferences=new)

    assert [one.status for one in stack.client.find("reader0@example.com").found] == ["sent"]


SIGNED = {"Status": "SUCCESS", "SigningEnabled": True, "SigningAttributesOrigin": "AWS_SES"}


@pytest.mark.parametrize(
    ("named", "dkim", "statuses"),
    [
        ("customers|news", SIGNED, ["ok", "ok"]),
        ("customers|", SIGNED | {"SigningAttributesOrigin": "EXTERNAL"}, ["ok", "warning"]),
        ("customers|new", SIGNED | {"Status": "PENDING"}, ["problem", "problem"]),
        ("other|news", SIGNED | {"SigningEnabled": False}, ["problem", "problem"]),
    ],
)
def test_doctor_checks_the_list_the_topic_and_dkim(post, cli, monkeypatch, named, dkim, statuses):
    post.deploy(email=LIST)
    monkeypatch.setenv("EACHTURN_CONTACT_LISTS", f"news@mail.example.com|{named}")
    cli.dkim = dkim
    checks = [one for one in cli.json("doctor") if one["check"] == "contact list" or "news@mail." in one["detail"]]
    assert [one["status"] for one in checks] == statuses


def test_doctor_warns_of_an_unsigned_sender_that_has_no_list(stack, cli):
    cli.dkim = {}
    checks = cli.json("doctor", "--sender", "desk@example.com", "--sender", "unverified@example.org")
    found = [one for one in checks if one["check"] == "DKIM"]
    assert {one["status"] for one in found} == {"warning"}
    assert ("desk@example.com" in str(found), "unverified" in str(found)) == (True, False)
