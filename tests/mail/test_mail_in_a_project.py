"""Templates and contact lists under `sync`, `check` and `dev`, and the guide's example."""

import json
import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from adopting import eachturn, edit
from eachturn.testing import Stack
from examples import blocks, write_examples
from local_shop import new_shop, shop, until, while_working, write  # noqa: F401

pytestmark = pytest.mark.usefixtures("shop")
EMAILS = Path("src/shop/emails")


def problems():
    return json.loads(eachturn("check", "--json").stdout)["problems"]


def test_check_compiles_every_template():
    eachturn("sync")
    (EMAILS / "pt").mkdir()
    write(EMAILS / "pt/welcome.html", "{% if a %}\n{{ a | mony('usd') }}{% endif %}")
    write(EMAILS / "pt/only.subject.txt", "Oi")
    write(EMAILS / "bare.subject.txt", "{% include 'layuot.html' %}")
    (EMAILS / "unused.txt").write_bytes(b"a\nOl\xe1")

    assert problems() == [
        "emails/bare.subject.txt uses 'layuot.html', which emails/ lacks. Did you mean layout.html?",
        "emails/bare.subject.txt has no body. Add emails/bare.txt, bare.html or both.",
        "emails/pt/only.subject.txt has no default for the other locales. Add emails/only.subject.txt.",
        "The template emails/pt/welcome.html, line 2, cannot be compiled: there is no filter 'mony'. "
        "Did you mean money?",
        "The template emails/unused.txt, line 2, cannot be compiled: it is not UTF-8. Save it in that encoding.",
    ]


def test_sync_bundles_jinja_and_babel_only_for_an_app_that_has_templates():
    requirements = Path("src/requirements.txt")
    requirements.write_text("")
    shutil.move(EMAILS / "welcome.subject.txt", "aside")
    eachturn("sync")
    assert not re.search("jinja2|babel", requirements.read_text())

    shutil.move("aside", EMAILS / "welcome.subject.txt")
    assert "lacks babel, jinja2, tzdata" in problems()[0]
    eachturn("sync")
    assert problems() == []


def test_sync_grants_the_list_and_asks_for_its_events_and_the_stack_may_not_own_it():
    assert "subscription" not in eachturn("sync", "--print").stdout
    edit("src/shop/__init__.py", 'Env("APP_SENDER")', 'Env("APP_SENDER"), contact_list=Env("LIST"), topic="news"')
    eachturn("sync")
    whole = eachturn("sync", "--print").stdout
    assert [one for one in ("contact-list/${List}", "subscription", "EACHTURN_CONTACT_LISTS") if one not in whole] == []
    assert ("AWS::SES::ContactList" in whole, problems()) == (False, [])

    edit("template.yaml", "  CustomersTable:\n", "  Readers: {Type: AWS::SES::ContactList}\n  CustomersTable:\n")
    assert ["would erase every opt-out" in one for one in problems()] == [True]


def test_dev_previews_an_edited_template_and_shows_a_broken_one():
    edit("seed.yaml", "run:\n  - welcome\n", "")

    def steps(local):
        def previewed():
            return {one["subject"]: one["html"] for one in local.stack.client.try_job("welcome")["emails"]}

        assert "$73.00" in previewed()["Welcome, Ana"]
        write(EMAILS / "layout.html", "<main>{% block content %}{% endblock %}</main>")
        assert previewed()["Welcome, Ana"].startswith("<main>")
        write(EMAILS / "layout.html", "{% block %}")
        assert "emails/layout.html, line 1" in str(until(lambda: local.code.problems)[0])

    while_working(steps)


def test_the_guides_example_passes_check_and_its_own_test():
    shutil.rmtree(EMAILS)
    Path("src/shop/jobs/welcome.py").unlink()
    write_examples("docs/guides/mailing.md", Path())
    for block in blocks("docs/guides/mailing.md", "jinja"):
        path = Path(block.split()[1])
        path.parent.mkdir(exist_ok=True)
        path.write_text(block, encoding="utf-8")
    eachturn("sync")
    assert problems() == []

    test = runpy.run_path("tests/test_announce.py")["test_ana_hears_no_more_once_she_has_unsubscribed"]
    try:
        with Stack() as stack:
            test(stack)
            stack.fill("customers", [{"uid": "bo", "name": "Bo", "email": "bo@example.com", "status": "ending"}])
            assert [stack.run_to_end("last_notice").done for _ in range(2)] == [1, 1]
            assert [email.text for email in stack.emails[1:]] == ["Hello Bo, your plan ends today."]
            assert os.environ["EACHTURN_CONTACT_LISTS"].endswith("@example.com|customers|renewals")
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
            del sys.modules[name]
