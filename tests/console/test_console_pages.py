"""What the console's pages show."""

import csv
import io
import re
from datetime import timedelta

import pytest
from botocore.awsrequest import AWSResponse
from moto.core.botocore_stubber import MockRawResponse

import scenes
from eachturn import Cron, Every, job
from eachturn.testing.account import OWN_CLIENT
from invoicing import fill
from scenes import path_of

BROKEN = {"row-1": ("NO_ADDRESS", "Customer 1 has no address."), "row-2": ("NO_ADDRESS", "Customer 2 has no address.")}
BROKEN |= {"row-3": ("TOO_LARGE", "It is too large.")}


@pytest.fixture
def aws(stack, monkeypatch):
    """Notes the console's own calls to AWS, and refuses those that `refusals` names with its code."""

    class Aws:
        calls, refusals = [], {}

    send = stack._wire.send_aws

    def answer(request):
        if request.agent != OWN_CLIENT and not stack._wire.invocation:
            Aws.calls.append((request.operation.name, request.body))
            if code := Aws.refusals.get(request.operation.name):
                body = MockRawResponse(f'{{"__type": "{code}", "message": "Refused"}}')
                return AWSResponse(request.url, 403, {"x-amzn-errortype": code}, body)
        return send(request)

    monkeypatch.setattr(stack._wire, "send_aws", answer)
    return Aws


def test_the_overview_begins_with_what_needs_a_person(stack, console):
    assert "Needs a person Nothing." in console.get("/").text
    run, _ = scenes.failing(stack, BROKEN)
    page = console.get("/")
    assert re.search(
        r"person failed rows post · 2 rows failed: no address.* 1 row failed: too large.* Jobs 9", page.text
    )
    assert page.link("See the run") == path_of(run)


def test_a_schedule_is_put_into_words(stack, console):
    said = {
        Cron("0 9 * * MON", tz="Europe/London"): "Mondays at 09:00 Europe/London",
        Cron("0 17 * * 1-5"): "Weekdays at 17:00 UTC",
        Cron("30 6,18 * * *"): "Every day at 06:30 and 18:30 UTC",
        Cron("0 0 1,22 * *"): "The 1st and 22nd of each month at 00:00 UTC",
        Cron("0 8 L 3 *"): "The last day of March at 08:00 UTC",
        Cron("0 8 * * MON#1"): "The 1st Monday of each month at 08:00 UTC",
        Cron("0 8 * * 0,3"): "Sundays and Wednesdays at 08:00 UTC",
        Cron("5 * * * *"): "Every hour at 5 past",
        Every(minutes=15): "Every 15 minutes",
        Every(days=3): "Every 3 days",
        Cron("0/7 * * * *"): "cron(0/7 * * * ? *) UTC",
    }
    stack.define(job(schedule=list(said))(lambda data, ctx: None), name="many")
    text = console.get("/jobs/many").text
    assert [words for words in said.values() if f"off {words} " not in text] == []


def test_many_jobs_are_shown_a_page_at_a_time_for_the_same_number_of_calls(stack, console, aws):
    def calls():
        aws.calls.clear()
        console.get("/")
        return len(aws.calls)

    def add(numbers):
        for n in numbers:
            stack.define(job(schedule=Cron("0 9 * * *"))(lambda data, ctx: None), name=f"a{n:02}")

    add(range(15))
    console.get("/")
    with_few = calls()
    add(range(15, 40))
    assert calls() == with_few

    seen, link = [], "/"
    while link:
        page = console.get(link)
        seen, link = seen + re.findall(r'id="job-(\w+)"', page.html), page.link("Next jobs")
    assert len(seen) == len(set(seen)) == 48
    assert re.findall(r'id="job-(\w+)"', console.get("/", name="OVERDUE").html) == ["chase_overdue", "remind_overdue"]


def test_a_live_update_does_not_invoke_the_function(console, aws):
    console.get("/")
    aws.calls.clear()
    assert "remind_overdue" in console.get("/", headers={"X-Eachturn-Live": "1"}).text
    assert "Invoke" not in dict(aws.calls)


@pytest.mark.parametrize("org", [None, "org-1"])
def test_runs_are_paged_and_filtered(stack, console, org):
    whose = {"org": org} if org else {}
    first, _ = scenes.failing(stack, BROKEN, **whose)
    stack.retry_failed("post", **whose)
    stack.settle()
    stack.define(lambda data, ctx: None, name="post")
    for _ in range(24):
        stack.advance(60)
        stack.run_now("post", **whose)

    def listed(page):
        return [href for _, href in page.links if "/runs/" in href]

    newest = console.get("/jobs/post", **whose)
    older = console.get(newest.link("Next runs"))
    assert (len(set(listed(newest))), listed(older), older.link("Next runs")) == (25, [path_of(first)], None)
    assert len(listed(console.get("/jobs/post", status="partial", **whose))) == 2
    assert "No run fits" in console.get("/jobs/post", status="stopped", **whose).text
    assert "Rows failed highest: 3" in newest.text


def test_a_run_shows_its_failures_by_cause_each_with_its_rows_and_place(stack, console):
    run, _ = scenes.failing(stack, BROKEN)
    page = console.get(path_of(run))
    assert re.search(r"2 rows NO_ADDRESS Customer 1 has no address\. Such as row-1 · \S*scenes.py:\d+", page.text)
    assert re.findall(r"row-\d(?= NO| TOO)", console.get(page.link("Rows")).text) == ["row-1", "row-2"]
    rows = list(csv.DictReader(io.StringIO(console.http.get(page.link("CSV")).content.decode("utf-8-sig"))))
    assert [(row["uid"], row["code"]) for row in rows] == [("row-1", "NO_ADDRESS"), ("row-2", "NO_ADDRESS")]


def test_the_csv_starts_no_formula(stack, console):
    run, _ = scenes.failing(stack, {"row-0": ("BAD", "=1+1;@A1 é")})
    assert '''"'=1+1;'@A1 é"''' in console.http.get(f"{path_of(run)}/failures.csv").text


def test_only_the_csv_reads_all_of_many_failures(stack, console, aws):
    broken = {f"row-{n}": ("BAD" if n % 4 else "WORSE", f"Row {n} is bad.") for n in range(2_400)}
    run, _ = scenes.failing(stack, broken, rows=len(broken))

    def read(path):
        aws.calls.clear()
        page = console.get(path_of(run) + path)
        return page, [name for name, body in aws.calls if not isinstance(body, str) and b"failed#" in (body or b"")]

    whole, reads = read("/failures.csv")
    assert len(whole.html.splitlines()) == 2_401
    assert set(reads) == {"Query"}
    (summary, for_summary), (question, for_question), (first, for_rows) = map(
        read, ["", "/retry?code=BAD", "/failures"]
    )
    # A GetItem reads one batch.
    assert {*for_summary, *for_question, *for_rows} == {"GetItem"}
    assert max(map(len, (for_summary, for_question, for_rows))) <= run.failure_batches / 2
    assert "About 1,800 rows BAD" in summary.text
    assert "Retry about 1,800 rows?" in question.text
    second = console.get(first.link("Next rows"))
    assert re.findall(r"row-(\d+) [BW]", first.text + second.text) == [str(n) for n in range(100)]


def test_a_run_under_way_shows_how_far_it_is(stack, console):
    run, done = scenes.halfway(stack)
    assert re.search(rf"{len(done)} of 10 rows, about .* left", console.get(path_of(run)).text)
    assert f"{len(done)} of 10 rows" in console.get("/").text


def test_a_run_shows_its_lanes(stack, console):
    stack.fill("invoices", fill.invoices(4))
    stack.define(lambda data, ctx: ctx.job.each("invoices", {}, lambda row: None, lanes=2) and None, name="wide")
    page = console.get(path_of(stack.run_to_end("wide")))
    lanes = [console.get(href) for text, href in page.links if text.startswith("Lane")]
    assert sum(int(re.search(r"Done (\d+)", lane.text)[1]) for lane in lanes) == 4


def test_find_gives_what_a_customer_was_sent_and_charged(stack, console):
    (invoice,), (order,) = fill.invoices(1), fill.orders(1)
    stack.fill("invoices", [invoice])
    stack.fill("orders", [order])
    stack.run_to_end("remind_overdue")
    stack.advance(timedelta(hours=1).total_seconds())
    billed = stack.run_to_end("bill_orders")
    assert "Invoice INV-000001 is overdue" in console.get("/find", q=f" {invoice['billing_email'].upper()} ").text
    page = console.get("/find", q=order["uid"])
    assert "Charged 57.13 USD" in page.text
    assert page.link("pi_").startswith("https://dashboard.stripe.com/test/search?query=pi_")
    assert "client_secret" not in page.html
    assert "57.13 USD" in console.get(f"{path_of(billed)}/effects").text
    assert "Nothing was found" in console.get("/find", q="nobody@example.com").text


def test_only_a_payment_that_succeeded_is_called_charged(club, console):
    club.decline("bo")
    club.run()
    text = console.get("/find", q="bo").text
    assert "Declined: the bank gave no reason" in text
    assert "For 9.00 USD" in text
    assert "Charged" not in text


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("ExpiredTokenException", "The AWS credentials have expired"),
        ("AccessDeniedException", "ReaderPolicyArn or OperatorPolicyArn"),
    ],
)
def test_trouble_with_aws_is_told_plainly(console, aws, code, said):
    aws.refusals["Query"] = code
    page = console.get("/")
    assert (page.status, said in page.text, "Traceback" in page.text) == (503, True, False)


def test_a_reader_who_may_not_invoke_the_function_still_sees_the_runs(stack, console, aws):
    run, _ = scenes.failing(stack, BROKEN)
    aws.refusals["Invoke"] = "AccessDeniedException"
    pages = [console.get(path) for path in ("/", "/jobs/post", path_of(run), "/unsettled", "/find?q=row-1")]
    assert [page.status for page in pages] == [200] * 5
    assert "jobs that have never run, are not shown" in pages[0].text


def test_a_bad_address_gets_a_plain_page(stack, console):
    run, _ = scenes.failing(stack, BROKEN)
    expected = {
        "/nowhere": (404, "no page at this address"),
        "/jobs/pots": (404, "no job 'pots'"),
        "/jobs/pots/new": (404, "pots"),
        "/jobs/post/runs/yesterday": (404, "has no run 'yesterday'"),
        "/jobs/post?status=fine": (400, "Choose one of: queued"),
        "/jobs/post?before=%00": (409, "cannot name a run"),
        f"{path_of(run)}/failures?from=-1": (400, "does not name a page"),
        f"{path_of(run)}/failures?from=99.99": (200, "No failed rows here"),
        "/find?q=" + "x" * 5_000: (409, "an address, a row's uid"),
        "/unsettled/post/stripe/nothing": (409, "no such call in doubt"),
    }
    pages = {path: console.get(path) for path in expected}
    found = {path: (page.status, expected[path][1] in page.text) for path, page in pages.items()}
    assert found == {path: (status, True) for path, (status, _) in expected.items()}


def test_backquotes_in_a_description_are_code_and_its_markup_is_text(stack, console):
    @stack.define
    def explain(data, ctx):
        """Reads `sku` from <b>a file</b>."""

    for path in ("/", "/jobs/explain", "/jobs/explain/new"):
        assert "Reads <code>sku</code> from &lt;b&gt;a file&lt;/b&gt;." in console.get(path).html


def test_a_steps_results_are_downloaded_in_either_format(stack, club, console):
    club.join("ana")
    run = club.run(lambda ctx, member: {"name": "=" + member["uid"], "owes": -9}, collect=True)
    page = console.get(f"/jobs/dues/runs/{run.run}")
    as_csv, as_lines = (console.get(page.link(text)).response for text in ("CSV", "JSON Lines"))
    assert as_csv.content.decode() == '\ufeff"name","owes"\n"\'=ana","-9"\n'
    assert as_lines.text == '{"name":"=ana","owes":-9}\n'
    assert as_lines.headers["content-disposition"].endswith('-results.jsonl"')
    assert "no results from a step 'other'" in console.get(f"/jobs/dues/runs/{run.run}/results", step="other").text
