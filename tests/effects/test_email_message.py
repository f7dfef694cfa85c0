"""What an email holds when it reaches SES, and what is refused before it is claimed."""

from datetime import date
from decimal import Decimal
from email.header import decode_header, make_header

import pytest

from eachturn import App, Attachment, Email, Env


@pytest.fixture
def mail(stack):
    """Runs a loop with one row for each set of arguments, and returns the failures by row number."""

    def mail(*emails, connection="billing"):
        @stack.define
        def mailing(data, ctx):
            def send(n):
                ctx.sdk.send_email(connection, **{"to": "ana@example.com", "subject": "Hi", "body": "Text"} | emails[n])

            ctx.job.each_in(lambda cursor: ((n, n) for n in range(len(emails))), send)

        return {int(failure["uid"]): failure for failure in stack.fire("mailing").get("failures", [])}

    return mail


def decoded(header):
    return str(make_header(decode_header(header)))


def test_every_part_of_an_email_reaches_ses(stack, mail):
    stack.verify("other@example.com")
    files = [Attachment("März 9.41\u202fAM.pdf", bytes(range(256)), "application/pdf"), Attachment("a.csv", "é")]
    link = f"<https://example.com/{'x' * 950}>"
    given = {
        "sender": "Billing <other@example.com>",
        "cc": "bo@example.com",
        "bcc": ["cy@example.com"],
        "reply_to": "help@example.com",
        "subject": "Due {due:%d.%m.%Y}",
        "body": ["Pay {amount:,.2f} €.", "{{Thanks}} {zero}"],
        "html": "<b>{amount}</b>",
        "data": {"due": date(2027, 1, 2), "amount": Decimal("1234.5"), "zero": 0},
        "headers": {"List-Unsubscribe": link, "X-Team": "Zoë\xa0B"},
        "attachments": files,
    }
    assert mail(given) == {}
    (email,) = stack.emails
    assert (email.to, email.cc, email.bcc) == (["ana@example.com"], ["bo@example.com"], ["cy@example.com"])
    assert (email.sender, email.reply_to) == ("Billing <other@example.com>", ["help@example.com"])
    assert (email.subject, email.text) == ("Due 02.01.2027", "Pay 1,234.50 €.\n\n{Thanks} 0")
    assert email.html == "<b>1234.5</b>"
    assert {name: decoded(value) for name, value in email.headers.items()} == given["headers"]
    assert email.attachments == [files[0], Attachment("a.csv", "é".encode())]
    (call,) = [call for call in stack.calls if call.operation == "SendEmail"]
    assert {part["ContentTransferEncoding"] for part in call.params["Content"]["Simple"]["Attachments"]} == {"BASE64"}


def test_addresses_are_taken_as_people_write_them(stack, mail):
    written = {
        " ana@example.com\r\n": "ana@example.com",
        "\xa0Ana.B+tag@EXAMPLE.com": "Ana.B+tag@example.com",
        "o'neil@example.com": "o'neil@example.com",
        "a@bücher.example": "a@xn--bcher-kva.example",
        "<ana@example.com>": "ana@example.com",
        "Ana<ana@example.com>": "Ana <ana@example.com>",
        "Diaz, Ana <ana@example.com>": '"Diaz, Ana" <ana@example.com>',
        '"Diaz, Ana" < ana@example.com >': '"Diaz, Ana" <ana@example.com>',
        "Acme Inc. (AP) <ap@example.com>": '"Acme Inc. (AP)" <ap@example.com>',
        "ana@example.com <ana@example.com>": '"ana@example.com" <ana@example.com>',
        '"bo@example.com, Ana" <ana@example.com>': '"bo@example.com, Ana" <ana@example.com>',
        "Zoë <zoe@example.com>": "=?utf-8?q?Zo=C3=AB?= <zoe@example.com>",
    }
    assert mail(*({"to": address, "cc": ""} for address in written)) == {}
    assert [email.to + email.cc for email in stack.emails] == [[address] for address in written.values()]


def test_quoted_local_parts_and_comments_are_read_as_the_standard_has_them(stack, mail):
    written = {
        '"hana..k"@example.com': '"hana..k"@example.com',
        '"Hana K" <"hana."@example.com>': 'Hana K <"hana."@example.com>',
        'Hana <"a> <b"@example.com>': 'Hana <"a> <b"@example.com>',
        '"a@b.com, c"@example.com': '"a@b.com, c"@example.com',
        r'"a\"b"@example.com': r'"a\"b"@example.com',
        '"ana"@example.com': "ana@example.com",
        "ana@example.com (Ana, at home)": "ana@example.com",
        "Ana <ana@example.com> (home)": "Ana <ana@example.com>",
        '"Al" and "Bo" <ab@example.com>': r'"\"Al\" and \"Bo\"" <ab@example.com>',
    }
    assert mail(*({"to": address} for address in written)) == {}
    assert [email.to for email in stack.emails] == [[address] for address in written.values()]


def test_an_unverified_recipient_with_a_quoted_address_is_not_taken_for_the_sender(stack, mail):
    said = 'Email address is not verified. The following identities failed the check in region X: "a b"@example.com'
    stack.faults.refuse("MessageRejected", 400, said, operation="SendEmail")
    assert mail({"to": '"a b"@example.com'})[0]["code"] == "EMAIL_REJECTED"


@pytest.mark.parametrize(
    "name", ["株式会社" * 12, "Société Générale, Direction des Opérations (Île-de-France) " * 2 + "é"]
)
def test_a_long_name_is_split_into_words_that_readers_decode(stack, mail, name):
    assert mail({"to": f"{name} <ana@example.com>"}) == {}
    *words, mailbox = stack.emails[0].to[0].split()
    assert max(map(len, words)) <= 75
    assert (decoded(" ".join(words)), mailbox) == (name, "<ana@example.com>")


def test_a_name_too_long_for_ses_is_left_out(stack, mail):
    assert mail({"to": f"{'株' * 100} <ana@example.com>", "reply_to": f"{'a' * 320} <bo@example.com>"}) == {}
    assert (stack.emails[0].to, stack.emails[0].reply_to) == (["ana@example.com"], ["bo@example.com"])


def test_a_structured_header_keeps_its_structure(stack, mail):
    cafe = "=?utf-8?b?Q2Fmw6k=?="
    headers = {
        "List-Unsubscribe": (
            "<https://straße.example/é?a=(é)&b=%20>, <mailto:stop@bücher.example?subject=é> (Café)",
            "<https://xn--strae-oqa.example/%C3%A9?a=(%C3%A9)&b=%20>, "
            f"<mailto:stop@xn--bcher-kva.example?subject=%C3%A9> ({cafe})",
        ),
        "list-id": ('"Café" <news.example.com>', f"{cafe} <news.example.com>"),
        "Keywords": ('Café, "a, b"', f'{cafe}, "a, b"'),
        "Disposition-Notification-To": (
            "Café <a@bücher.example>, b@example.com",
            f"{cafe} <a@xn--bcher-kva.example>, b@example.com",
        ),
        "References": ("<1@example.com> (Café)", f"<1@example.com> ({cafe})"),
    }
    assert mail({"headers": {name: given for name, (given, _) in headers.items()}}) == {}
    assert stack.emails[0].headers == {name: sent for name, (_, sent) in headers.items()}


def test_a_structured_header_that_ascii_cannot_hold_is_refused_by_name(stack, mail):
    bad = {
        "List-Unsubscribe": "https://example.com/é",
        "List-Id": "News <café.example.com>",
        "In-Reply-To": "<é@example.com>",
        "Mail-Followup-To": "é@example.com",
        "Errors-To": "é <",
    }
    failures = mail(*({"headers": {name: value}} for name, value in bad.items()))
    assert [failure["message"].split("'")[1] for failure in failures.values()] == list(bad)
    assert stack.emails == []


@pytest.mark.parametrize(
    ("given", "content", "kind"),
    [
        (Attachment("a.csv", "é"), b"\xc3\xa9", "text/csv; charset=utf-8"),
        (
            Attachment("a", "é", "text/calendar; method=REQUEST"),
            b"\xc3\xa9",
            "text/calendar; method=REQUEST; charset=utf-8",
        ),
        (Attachment("a.csv", "é", 'text/csv; Charset="ISO-8859-1"'), b"\xe9", 'text/csv; Charset="ISO-8859-1"'),
        (Attachment("a.json", '"é"', "application/json"), b'"\xc3\xa9"', "application/json"),
        (Attachment("a.txt", "plain", "text/plain"), b"plain", "text/plain"),
        (Attachment("a.csv", b"\xe9", "text/csv"), b"\xe9", "text/csv"),
    ],
)
def test_an_attachments_bytes_are_in_the_charset_that_its_type_names(stack, mail, given, content, kind):
    assert mail({"attachments": [given]}) == {}
    (sent,) = stack.emails[0].attachments
    assert (sent.content, sent.content_type) == (content, kind)


def test_a_subclass_of_text_is_sent_as_text(stack, mail):
    class Markup(str):
        pass

    assert mail({"html": Markup("<b>Grüße</b>"), "attachments": [Attachment(Markup("a.pdf"), b"\xff")]}) == {}
    (email,) = stack.emails
    assert (email.html, email.attachments[0].filename) == ("<b>Grüße</b>", "a.pdf")


def test_a_connection_may_name_its_own_configuration_set(stack, mail):
    own = Email(sender="news@example.com", configuration_set=Env("NEWS_SET", default="newsletter"))
    stack.deploy_app(App(email={"news": own, "billing": Email(sender="billing@example.com")}))
    assert mail({}, connection="news") == mail({}) == {}
    assert [email.configuration_set for email in stack.emails] == ["newsletter", "eachturn-test-ConfigurationSet"]


def test_a_bad_address_fails_its_row_alone_and_adds_no_recipient(stack, mail):
    bad = [
        *("zoë@example.com", "", "n/a", "ana@", "ana@example", "ana b@example.com", "a" * 5_000, None, 7),
        *("a@example.com, b@example.com", "a@example.com; b@example.com", "a@example.com, B <b@example.com>"),
        *("a@example.com\r\nBcc: b@example.com", "A\r\nBcc: b <a@example.com>", "A <a@example.com> <b@example.com>"),
        *('"é"@example.com', "a@example.com (A), b@example.com", "All: a@example.com (A);", '"a\r\nb"@example.com'),
        "a@example.com (now b@example.com)",
        [f"a{n}@example.com" for n in range(51)],
    ]
    failures = mail(*({"to": address, "bcc": "archive@example.com"} for address in bad), {})
    assert {n: failure["code"] for n, failure in failures.items()} == dict.fromkeys(
        range(len(bad)), "EMAIL_BAD_ADDRESS"
    )
    assert "zoë@example.com" in failures[0]["message"]
    assert stack.recipients == ["ana@example.com"]


def test_a_rows_text_stays_text(stack, mail):
    text = '<a href="x">{secret}</a>\r\nBcc: b@example.com'
    template = {"subject": "{name}", "body": "{name}", "html": "<p>{name}</p>"}
    word = "=?utf-8?q?=0D=0Aother?="
    assert mail(template | {"data": {"name": text, "secret": "s"}}, template, {"subject": word}) == {}
    filled, literal, encoded = stack.emails
    assert (filled.subject, filled.text, filled.headers) == (text.replace("\r\n", " "), text, {})
    assert filled.html == "<p>&lt;a href=&quot;x&quot;&gt;{secret}&lt;/a&gt;\r\nBcc: b@example.com</p>"
    assert literal.text == "{name}"
    assert decoded(encoded.subject) == word


def test_a_malformed_email_fails_its_row_alone_before_it_is_claimed(stack, mail):
    cases = [
        ({"body": "{name}", "data": {}}, "needs {name}"),
        ({"subject": "{name}", "data": {"name": None}}, "needs {name}"),
        ({"body": "{a.__class__}", "data": {"a": 1}}, "placeholder {a.__class__}"),
        ({"body": "{a[0]}", "data": {"a": [1]}}, "placeholder {a[0]}"),
        ({"body": "{a:.2f}", "data": {"a": "text"}}, "does not fit a str"),
        ({"html": "p { color: red", "data": {}}, "write it twice"),
        ({"subject": " \n"}, "subject has 0 characters"),
        ({"body": None}, "is empty"),
        ({"body": "\ud800"}, "not valid Unicode"),
        ({"headers": {"Bcc": "b@example.com"}}, "'Bcc' cannot be set"),
        ({"headers": {"X-A": "a\r\nBcc: b@example.com"}}, "one line"),
        ({"headers": {"X-A": "a" * 994}}, "1 to 993"),
        ({"headers": [("X-A", "a")]}, "Give a dict"),
        ({"headers": {f"X-{n}": "a" for n in range(16)}}, "16 headers"),
        ({"attachments": Attachment("a", b"a")}, "Give a list"),
        ({"attachments": [Attachment("a\r\nX: y", b"a")]}, "one line"),
        ({"attachments": [Attachment("a", b"a", "a/" + "b" * 77)]}, "1 to 78"),
        ({"attachments": [Attachment("a", bytes(26 * 2**20))]}, "25 MB"),
        ({"attachments": [Attachment("a", "€", "text/plain; charset=latin-1")]}, "cannot be written in latin-1"),
        ({"attachments": [Attachment("a", "é", "text/plain; charset=nonesuch")]}, "cannot be written in nonesuch"),
        ({"attachments": [Attachment("a", "\ud800")]}, "cannot be written in utf-8"),
        ({"key": ""}, "key= is ''"),
    ]
    failures = mail(*(given for given, _ in cases), {})
    for n, (_, expected) in enumerate(cases):
        assert expected in failures[n]["message"]
    assert failures[0]["code"] == "EMAIL_PLACEHOLDER_MISSING"
    assert len(stack.emails) == len([item for item in stack.log() if item.pk.startswith("email#")]) == 1


def test_an_unknown_connection_fails_the_turn_and_burns_no_row(stack, mail):
    assert mail({}, {}, connection="biling") == {}
    run = stack.run("mailing")
    assert (run.status, run.done, stack.emails) == ("retrying", 0, [])
    assert "'biling'" in run.error["message"]
    assert "billing" in run.error["message"]


def test_redirect_to_takes_all_mail_and_says_whom_it_was_for(stack, mail):
    stack.deploy_app(App(email={"billing": Email(sender="billing@example.com", redirect_to="staging@example.com")}))
    assert mail({"cc": "bo@example.com", "bcc": "cy@example.com"}) == {}
    assert stack.recipients == ["staging@example.com"]
    assert stack.emails[0].headers == {"X-Original-Recipients": "ana@example.com, bo@example.com, cy@example.com"}


def test_a_bad_redirect_to_fails_the_turn_and_reaches_no_customer(stack, mail):
    stack.deploy_app(App(email={"billing": Email(sender="billing@example.com", redirect_to="staging")}))
    assert mail({}) == {}
    assert (stack.run("mailing").status, stack.emails) == ("retrying", [])
