"""The inbox, the calls, the tables and the controls, over HTTP."""

import re
from datetime import UTC, datetime
from pathlib import Path

import pytest
import requests

from adopting import edit
from dev_command import Pages, words
from eachturn._dev.pages import console_of
from eachturn.console import User
from eachturn.console._serving import serving
from local_shop import until, while_working, write

pytestmark = pytest.mark.usefixtures("shop")

WELCOME = "src/shop/jobs/welcome.py"
SATURDAY = datetime(2027, 7, 3, 12, tzinfo=UTC)
MARKUP = "<b>bold</b>"


def in_the_console(steps):
    def serve(local):
        with serving(lambda hook: console_of(local, hook), User("dev"), port=0) as link:
            steps(Pages(link), local.stack)

    while_working(serve, now=SATURDAY)


def start_nothing():
    edit("seed.yaml", "run:\n  - welcome\n", "")


def test_mail_calls_and_rows_are_shown_as_text_with_no_secret():
    edit("src/shop/__init__.py", "import App,", "import Http, Stripe, App,")
    crm = "Http('https://crm.example.com', secret_id='crm')"
    edit("src/shop/__init__.py", "App(", f"App(stripe={{'pay': Stripe('key')}}, http={{'crm': {crm}}},")
    job = """\
        from eachturn import Attachment

        def handler(data, ctx):
            def greet(row):
                page = Attachment("a/é.html", "<script>1</script>", "text/html")
                to = f"Zoë <{row['email']}>"
                ctx.sdk.send_email("main", to=to, subject="{name}", body="{name}", data=row, attachments=[page])
                ctx.sdk.stripe("pay").v1.customers.create({"name": row["name"]})
                ctx.sdk.http("crm").post("/notes", json={"name": row["name"]})

            ctx.job.each("customers", None, greet)
    """
    write(WELCOME, job)
    row = f"{{uid: zoe, name: '{MARKUP}', email: zoe@example.com, more: {{tags: [a, 1.50]}}}}"
    write("seed.yaml", f"tables: {{customers: [{row}]}}\nrun: [welcome]")

    def steps(pages, stack):
        until(lambda: "2 calls" in pages.text("/calls"))
        for path in ("/inbox", "/calls", "/tables"):
            assert MARKUP in pages.text(path)
            assert not re.search(f"{MARKUP}|sk_test|testing-secret", pages.get(path).text)
        assert "To Zoë <zoe@example.com>" in pages.text("/inbox")
        assert "By welcome For the row zoe" in pages.text("/inbox")
        assert 'tags: ["a", 1.5' in pages.text("/tables/customers")
        only_http = pages.text("/calls?service=http")
        assert ("POST https://crm.example.com/notes" in only_http, "/v1/customers" in only_http) == (True, False)

        file = pages.get(re.search(r'href="(/inbox/[^"]+/files/0)"', pages.get("/inbox").text)[1])
        assert (file.content, file.headers["Content-Type"]) == (b"<script>1</script>", "application/octet-stream")
        assert file.headers["Content-Disposition"].startswith("attachment;")
        for path in ("/inbox/none", "/tables/none", file.url.removeprefix(pages.base)[:-1] + "1"):
            assert pages.get(path).status_code == 404

    in_the_console(steps)


def test_rows_are_paged_and_filtered_and_an_edited_seed_is_loaded_on_request():
    start_nothing()

    def steps(pages, stack):
        write("seed.yaml", "tables:\n  customers:\n" + "".join(f"    - {{uid: c{n:02}}}\n" for n in range(60)))
        assert "Emptied customers" in pages.text("/controls/seed")
        assert "3 rows" in pages.text("/tables")
        assert "1 to 50 of 60 rows" in words(pages.post("/controls/seed"))
        assert re.findall(r"c\d\d", pages.text("/tables/customers?page=9")) == [f"c{n}" for n in range(50, 60)]
        assert re.findall(r"c\d\d", pages.text("/tables/customers?page=x&q=C07")) == ["c07"]

        write("seed.yaml", "tables:\n  custom: []")
        assert "seed.yaml, line 2: The app has no table 'custom'." in words(pages.post("/controls/seed"))
        assert "60 rows" in pages.text("/tables")

    in_the_console(steps)


def test_a_syntax_error_shows_on_every_page_and_loses_nothing():
    good = Path(WELCOME).read_text()

    def steps(pages, stack):
        until(lambda: "2 emails" in pages.text("/inbox"))
        write(WELCOME, f"x = '{MARKUP}\n{good}")
        until(lambda: "The job welcome cannot be loaded. SyntaxError: unterminated string" in pages.text("/"))
        assert f"{WELCOME}:1: x = '{MARKUP} Its last good code is still running." in pages.text("/inbox")
        assert "2 emails" in pages.text("/inbox")
        write(WELCOME, good)
        until(lambda: "cannot be loaded" not in pages.text("/"))
        edit("template.yaml", "MemorySize: 1024", "MemorySize: 512")
        until(lambda: "in template.yaml have changed. Start eachturn dev again" in pages.text("/"))

    in_the_console(steps)


def test_a_worker_killed_after_a_send_leaves_a_doubt_and_sends_nobody_two():
    start_nothing()

    def steps(pages, stack):
        assert "No turn was under way" in words(pages.post("/controls/kill", when="now"))
        pages.post("/controls/kill", when="after")
        assert "moves to 2027-07-05 09:00:01 UTC" in words(pages.post("/controls/due"))
        until(lambda: "Its run, which was cut off, is taken up again" in pages.text("/controls"))
        assert len(stack.emails) == 1

        pages.post("/controls/clock", by="1 hour")
        run = until(lambda: (run := stack.client.get("welcome")).ended and run)
        assert [failure.code for failure in run.failures] == ["EMAIL_IN_DOUBT"]
        assert sorted(stack.recipients) == ["ana@example.com", "bo@example.com"]

    in_the_console(steps)


def test_the_controls_refuse_bad_input_and_anyone_without_the_token_or_the_form():
    start_nothing()

    def steps(pages, stack):
        for to, said in [("soon", "not a date"), ("2027-07-03T11:00", "only goes forward"), ("9999-01-01", "400 days")]:
            answer = pages.post("/controls/clock", to=to)
            assert (answer.status_code, said in words(answer)) == (400, True)
        assert pages.post("/controls/service", down="nothing").status_code == 400
        assert pages.session.post(f"{pages.base}/controls/service", {"down": "sesv2"}).status_code == 403
        with requests.Session() as stranger:
            stranger.trust_env = False
            for path in ("/inbox", "/calls", "/tables", "/controls"):
                assert stranger.get(pages.base + path).status_code == 403
        assert "Down:" not in pages.text("/")
        assert stack.now.date() == SATURDAY.date()

        pages.post("/controls/clock", to="2027-07-04T14:00+02:00")
        until(lambda: "The clock reads 2027-07-04 12:00" in pages.text("/"))

    in_the_console(steps)
