"""`send_email(template=...)`: what it renders, and how it fails."""

import subprocess
import sys
from datetime import date, datetime
from decimal import Decimal

import pytest

from invoicing import fill

SECRET = "hush-4242"


def note(text, **more):
    return {"note.subject.txt": "Note", "note.txt": text, **more}


def with_data(locale=None, **data):
    return {"template": "note", "data": data, "locale": locale}


def test_values_are_escaped_in_html_whatever_file_prints_them_and_nowhere_else(post, stack):
    page = '{% extends "base.html" %}{% import "w.txt" as w %}{% block b %}{{ w.hi(name) }}|{% include "note.txt" %}'
    files = {
        "note.subject.txt": "For {{ name }}",
        "note.txt": "{{ name }}",
        "note.html": page + "{% endblock %}",
        "base.html": "<p>{{ name }}|{% block b %}{% endblock %}</p>",
        "w.txt": "{% macro hi(who) %}Hi {{ who }}{% endmacro %}",
    }
    post.deploy(files)
    post.send(with_data(name="<b>&"))

    (email,) = stack.emails
    assert (email.subject, email.text) == ("For <b>&", "<b>&")
    assert email.html == "<p>&lt;b&gt;&amp;|Hi &lt;b&gt;&amp;|&lt;b&gt;&amp;</p>"


def test_a_value_stays_text_and_a_subject_is_one_line(post, stack):
    name = "{other} {{ 7 * 7 }} {% x %}\r\nBcc: eve@example.com"
    post.deploy({"note.subject.txt": "\nFor\n  {{ name }}\n", "note.txt": "{{ name }}"})
    post.send(with_data(name=name, other="no"))

    (email,) = stack.emails
    assert (email.subject, email.text, email.html) == ("For " + name.replace("\r\n", " "), name, None)


@pytest.mark.parametrize(
    ("source", "code", "said"),
    [
        ("{{ total }}", "EMAIL_PLACEHOLDER_MISSING", "needs `total`"),
        ("{{ row.total }}", "EMAIL_PLACEHOLDER_MISSING", "needs `row.total`"),
        ("{{ row['total'] }}", "EMAIL_PLACEHOLDER_MISSING", "needs `total`"),
        ("{% if total %}x{% endif %}", "EMAIL_PLACEHOLDER_MISSING", "needs `total`"),
        ("{{ row.empty }}", "EMAIL_PLACEHOLDER_MISSING", "needs `row.empty`"),
        ("{{ row.empty | upper }}", "EMAIL_PLACEHOLDER_MISSING", "needs `row.empty`"),
        ("{{ 'Dear ' ~ row.empty }}", "EMAIL_PLACEHOLDER_MISSING", "needs `row.empty`"),
        ("{{ row.values }}", "EMAIL_PLACEHOLDER_MISSING", "needs `row.values`"),
        ("{{ 5 | money(currency) }}", "EMAIL_PLACEHOLDER_MISSING", "needs `currency`"),
        ("{{ row[word] }}", "EMAIL_PLACEHOLDER_MISSING", "needs a value"),
        ("{% include word %}", "EMAIL_TEMPLATE_FAILED", "takes a value for a file"),
        ("{{ 49.0 | money('usd') }}", "EMAIL_TEMPLATE_FAILED", "gives `money` a float"),
        ("{{ 49 | money(word) }}", "EMAIL_TEMPLATE_FAILED", "gives `money` no currency"),
        ("{{ word | date }}", "EMAIL_TEMPLATE_FAILED", "has a date that cannot be read"),
        ("{{ '1801011200' | date }}", "EMAIL_TEMPLATE_FAILED", "has a date that is a number written as text"),
        ("{{ 0 | date(tz='../' ~ word) }}", "EMAIL_TEMPLATE_FAILED", "has an unknown time zone"),
        ("{{ [].index(word) }}", "EMAIL_TEMPLATE_FAILED", "raised ValueError"),
    ],
)
def test_a_row_fails_with_the_file_the_line_and_the_name_and_none_of_its_content(post, stack, source, code, said):
    post.deploy(note('{% include "part.txt" %}', **{"part.txt": f"Hello\n{source}"}))

    (failure,) = post.send(with_data(word=SECRET, row={"empty": None, "card": SECRET})).failures

    assert (failure.code, stack.emails) == (code, [])
    assert f"emails/part.txt, line 2, {said}" in failure.message
    assert SECRET not in failure.message


def test_optional_values_columns_named_like_methods_and_iterators(post, stack):
    body = "{{ a | default('-') }}{{ b | default('-') }}{{ 'x' if b }}{{ o.items }}{% for n in ns %}{{ n }}{% endfor %}"
    post.deploy(note(body, **{"note.html": body}))
    post.send(with_data(b=None, o={"items": 3}, ns=iter([4, 5])))

    assert (stack.emails[0].text, stack.emails[0].html) == ("--345", "--345")


def test_each_file_falls_back_between_locales_and_a_locale_is_never_a_path(post, stack):
    folders = {"pt_BR/note.subject.txt": "BR", "pt-BR/note.subject.txt": "no", "pt-BR/part.txt": "dash"}
    folders |= {"pt/note.subject.txt": "PT", "pt/part.txt": "pt", "part.txt": "default"}
    outside = {"../outside/note.subject.txt": "escaped", "partials/note.subject.txt": "no locale"}
    post.deploy(note("{% include 'part.txt' %} {{ lang }}", **folders, **outside))
    junk = [None, "", "fr", "../outside", str(post.package / "outside"), "partials", "pt/../pt", "x" * 5000]

    post.send(*map(with_data, ["pt-br", "pt_BR.UTF-8", "pt-PT", "pt-x-mine", "en-GB", *junk]))

    assert [(email.subject, email.text) for email in stack.emails] == [
        *[("BR", "dash pt-BR")] * 2,
        ("PT", "pt pt-PT"),
        ("PT", "pt pt"),
        ("Note", "default en-GB"),
        *[("Note", "default en-US")] * len(junk),
    ]


def test_money_follows_stripes_exponents_and_is_never_rounded(post, stack):
    post.deploy(note("{{ n | money(c) }}"), "locale='en_GB'")
    amounts = [(123456, "gbp"), (500, "JPY"), (1250, "kwd"), (50000, "isk"), (1255, "all"), (Decimal(-5), "eur")]

    post.send(*(with_data(n=n, c=c) for n, c in amounts))

    texts = [email.text.replace("\xa0", "") for email in stack.emails]
    assert texts == ["£1,234.56", "JP¥500", "KWD1.250", "ISK500", "ALL12.55", "-€0.05"]


def test_a_time_is_shown_in_the_zone_and_a_plain_date_is_not_moved(post, stack):
    post.deploy(note("{{ at | date('short', tz='America/New_York') }}", **{"de/note.txt": "{{ at | time }}"}))
    moments = ["2027-03-01T01:00:00Z", datetime.fromisoformat("2027-03-01T01:00"), 1803862800]

    post.send(*(with_data(at=at) for at in (*moments, "2027-03-01", date(2027, 3, 1))), with_data("de", at=moments[0]))

    assert [email.text for email in stack.emails] == ["2/28/27"] * 3 + ["3/1/27"] * 2 + ["01:00"]


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"notes.subject.txt": "a", "notes.txt": "b"}, "no email template 'note'. Did you mean notes?"),
        (note("a\n{% if %}"), "emails/note.txt, line 2, cannot be compiled"),
        (note("{% extends 'gone.txt' %}"), "takes `gone.txt` for a file"),
        (note("{{amazonSESUnsubscribeUrl}}"), "Give the connection's Email a contact_list"),
    ],
)
def test_a_fault_of_the_template_itself_stops_the_run_and_fails_no_row(post, files, said):
    post.deploy(files)
    run = post.send(with_data())
    assert (run.status, run.failed, run.error.code) == ("stopped", 0, "JOB_SETUP")
    assert said in run.error.message


def test_arguments_that_do_not_go_together_are_refused(post, stack):
    post.deploy(note("a"))
    wrong = [{"body": "b"}, {"subject": "a", "body": "b", "locale": "pt"}, with_data() | {"html": "c"}, with_data(7)]
    assert ([one.code for one in post.send(*wrong).failures], stack.emails) == (["EMAIL_INVALID"] * 4, [])


def test_a_warm_function_compiles_a_template_once(post, stack):
    post.deploy(note("first"))

    def edit():
        (post.package / "emails/note.txt").write_text("second")
        return ""

    (post.package / "emails/note.subject.txt").write_text("Note{{ edit() }}")
    post.send(*[with_data(edit=edit)] * 3, page_size=1)
    assert [email.text for email in stack.emails] == ["first"] * 3


def test_an_email_with_no_template_imports_neither_library():
    script = "import sys, eachturn.handler, eachturn._effects.email.send; print({'jinja2', 'babel'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def test_the_samples_receipt_goes_once_to_each_customer_in_their_language(stack):
    stack.fill("invoices", fill.paid_invoices(3))
    stack.crash(after_emails=2)

    assert stack.run_to_end("send_receipts").done == 3

    assert [email.subject for email in stack.emails] == [
        "Receipt INV-P00001",
        "Recibo INV-P00002",
        "Quittung INV-P00003",
    ]
    assert "Pago em 2 de janeiro de 2026" in stack.emails[1].text
    assert "R$\xa0173,26" in stack.emails[1].html
