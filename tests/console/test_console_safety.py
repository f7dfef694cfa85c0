"""Who may use the console, from where, and what a row's text can do there."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.applications import Starlette
from starlette.responses import RedirectResponse
from starlette.routing import Mount, Route

import scenes
from eachturn import Client, Cron, SetupError
from eachturn.console import User, create_app
from invoicing import fill
from scenes import path_of

BROKEN = {"row-1": ("BAD", "It is bad.")}
START = "/jobs/remind_overdue/start"
MARKUP = "<b id=mine>'\"&"


def addresses(visitor, **names):
    """Every route of the app, as a method and a path."""
    routes = [route for route in visitor.app.routes if isinstance(route, Route)]
    return [(method, route.path.format(**names)) for route in routes for method in sorted(route.methods - {"HEAD"})]


def ask(visitor, method, path, **fields):
    return visitor.get(path, **fields) if method == "GET" else visitor.post(path, **fields)


@pytest.fixture
def doubt(stack):
    """The parts of addresses that lead to a run of org-1, to its payment in doubt, and to a plan."""
    run = scenes.payment_in_doubt(stack, org="org-1")
    plan = stack.client.plan(run.job, org="org-1").plan
    stack.client.cancel(run.job, plan)
    return {"job": run.job, "run": run.run, "kind": "stripe", "key": stack.client.unsettled()[0].key, "plan": plan}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "needs `authorize`"),
        ({"authorize": print, "org": ""}, "cannot name an organisation"),
        ({"authorize": print, "hosts": ["*"]}, "List whole host names"),
    ],
)
def test_it_refuses_to_start_without_a_hook_or_with_a_limit_that_would_not_hold(options, said):
    with pytest.raises(SetupError, match=said):
        create_app(Client("shop"), **options)


@pytest.mark.parametrize("fields", [{"name": ""}, {"name": None}, {"name": "ana", "org": ""}])
def test_a_user_needs_a_name_and_no_empty_organisation(fields):
    with pytest.raises(SetupError):
        User(**fields)


@pytest.mark.parametrize("answer", [None, True])
def test_every_route_refuses_whom_the_hook_does_not_name(open_console, answer):
    visitor = open_console(answer)
    pages = [ask(visitor, *one) for one in addresses(visitor, job="j", run="r", kind="k", key="k", plan="p")]
    assert {(page.status, "shop-production" in page.html) for page in pages} == {(403, False)}


def test_the_hook_may_be_async_and_may_send_someone_to_sign_in(stack, visit_app):
    async def authorize(request):
        return User(request.cookies["name"]) if "name" in request.cookies else RedirectResponse("/sign-in")

    mounted = Mount("/admin/jobs", create_app(Client("shop"), authorize=authorize, hosts=["admin.example.com"]))
    visitor = visit_app(Starlette(routes=[mounted]), "https://admin.example.com")
    assert visitor.get("/admin/jobs/").response.url.path == "/sign-in"
    visitor.http.cookies.set("name", "bo")
    page = visitor.send(visitor.get(f"/admin/jobs{START}").form())
    assert "Started by bo" in page.text
    links = [attrs.get("href") or attrs.get("src") or attrs.get("action") for _, attrs in page.tags]
    assert [link for link in filter(None, links) if not link.startswith(("/admin/jobs/", "#"))] == []
    assert visitor.get("/admin/jobs/static/console.css").status == 200


def test_a_hook_that_fails_lets_nobody_in_and_its_message_goes_nowhere(open_console, caplog):
    secret = "fake-" + "session"

    def authorize(request):
        raise ValueError(secret)

    page = open_console(authorize=authorize).get("/")
    assert (page.status, "ValueError" in caplog.text) == (500, True)
    assert secret not in page.html + caplog.text


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:8321", 200), ("[::1]:8321", 200), ("other.example", 400), ("localhost.other.example:80", 400)],
)
def test_it_answers_only_to_its_own_host_names(console, host, status):
    assert console.get("/find", headers={"Host": host}).status == status


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "http://localhost:9999"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_a_form_from_another_origin_changes_nothing(stack, console, headers):
    form = console.get(START).form()
    assert (console.send(form, headers).status, stack.runs()) == (403, [])
    assert console.send(form, {"Origin": "http://localhost", "Sec-Fetch-Site": "same-origin"}).status == 200


def test_a_link_from_another_site_does_not_run_a_preview(stack, console):
    given = scenes.statements(stack)
    page = console.get("/jobs/send_statements/preview?p.period=2027-01-01", {"Sec-Fetch-Site": "cross-site"})
    assert (given, 'value="2027-01-01"' in page.html) == ([], True)


def test_a_form_needs_the_token_of_its_own_browser(stack, console, open_console):
    form = console.get(START).form()
    assert [console.send(form, csrf=token).status for token in ("", "wröng")] == [403, 403]
    assert (open_console().send(form).status, stack.runs()) == (403, [])


def test_a_form_that_is_too_large_is_refused(console):
    assert console.post(START, data="x" * 1_000_000).status == 413


def test_a_start_that_is_sent_again_starts_one_run_even_through_another_process(stack, console, open_console):
    form, other = console.get(START).form(), open_console()
    first = console.send(form)
    stack.settle()
    stack.advance(600)
    other.http.cookies = console.http.cookies
    assert other.send(form).response.url == first.response.url
    assert len(stack.runs()) == 1
    console.send(console.get(START).form())
    assert len(stack.runs()) == 2


def test_a_double_click_retries_once_and_both_clicks_end_on_the_retry(stack, console):
    run, _ = scenes.failing(stack, BROKEN)
    form = console.get(f"{path_of(run)}/retry").form()
    with console.http, ThreadPoolExecutor() as pool:
        pages = list(pool.map(console.send, [form, form]))
    assert [(page.status, "Retry of" in page.text) for page in pages] == [(200, True)] * 2
    assert len(stack.runs("post")) == 2


def test_an_old_yes_is_not_acted_on_again_by_another_process(stack, console, open_console):
    run, _ = scenes.halfway(stack)
    stack.pause("crawl")
    form, other = console.get(f"{path_of(run)}/resume").form(), open_console()
    console.send(form)
    stack.pause("crawl")
    other.http.cookies = console.http.cookies
    assert ("Nothing was done." in other.send(form).text, stack.run("crawl").status) == (True, "paused")


def test_a_reader_can_open_only_the_pages_that_show_and_is_offered_no_change(stack, open_console, doubt):
    reader = open_console(User("cy", read_only=True))
    before = stack.runs(), stack.log()
    pages = {one: ask(reader, *one) for one in addresses(reader, **doubt)}
    run = "/jobs/{job}/runs/{run}".format(**doubt)
    showing = ["/", "/find", "/unsettled", "/jobs/bill_orders", run, f"/jobs/bill_orders/plans/{doubt['plan']}"]
    showing += [f"{run}/{part}" for part in ("failures", "failures.csv", "effects")]
    # A reader may ask for the results too, though this run has collected none.
    allowed = {("GET", path): 200 for path in showing} | {("GET", f"{run}/results"): 409}
    assert {one: page.status for one, page in pages.items() if page.status != 403} == allowed
    assert (stack.runs(), stack.log()) == before
    assert not any(page.form() for page in pages.values())
    links = {href for page in pages.values() for _, href in page.links if href.startswith("/")}
    assert [href for href in links if reader.get(href).status != 200] == []


def test_a_reader_can_download_what_a_run_has_collected(stack, open_console):
    @stack.define
    def add_up(data, ctx):
        ctx.job.each("orders", None, lambda order: {"cents": 5}, collect=True)

    stack.fill("orders", fill.orders(1))
    results = open_console(User("cy", read_only=True)).get(f"{path_of(stack.run_to_end('add_up'))}/results")
    assert (results.status, results.response.text.split()[-1]) == (200, '"5"')


@pytest.mark.parametrize("held", [{"org": "org-2"}, {"user": User("bo", org="org-2")}], ids=["app", "user"])
def test_no_route_shows_or_changes_another_organisations_runs(stack, open_console, doubt, held):
    stack.client.schedules.put("bill_orders", Cron("7 7 * * *"), org="org-1")
    theirs = stack.client.schedules.get("bill_orders", org="org-1")
    stack.client.schedules.resume("bill_orders")
    visitor, before = open_console(**held), stack.runs()
    wanted = {"org": "org-1", "q": "order-000001", "name": theirs.id, "happened": "no", "state": "0.0"}
    pages = {one: ask(visitor, *one, **wanted) for one in addresses(visitor, **doubt)}

    of_theirs = [one for one in pages if "/runs/" in one[1] or doubt["key"] in one[1] or "/schedule/" in one[1]]
    of_theirs += [one for one in pages if "/plans/" in one[1]]
    assert {pages[one].status for one in of_theirs} == {404, 409}
    assert [one for one, page in pages.items() if re.search("order-00000|IN_DOUBT|07:07|failed rows", page.text)] == [
        ("GET", "/find")
    ]
    assert "Nothing was found" in pages["GET", "/find"].text
    assert visitor.post("/jobs/bill_orders/schedule/off").status == 404
    assert [run for run in stack.runs() if run.org != "org-2"] == before
    assert [one.paused for one in stack.client.schedules.list("bill_orders")] == [False, False]
    assert len(stack.client.unsettled()) == 1


def test_someone_held_to_an_organisation_sees_and_runs_its_rows(stack, open_console):
    ours, theirs = fill.invoices(2)
    stack.fill("invoices", [ours | {"org_uid": "org-2"}, theirs])
    visitor = open_console(User("bo", org="org-2"))
    assert "Started by bo" in visitor.send(visitor.get(START, org="org-1").form(), org="org-1").text
    stack.settle()
    assert stack.recipients == [ours["billing_email"]]
    assert open_console(User("bo", org="org-2"), org="org-1").get("/").status == 403


def test_a_rows_text_stays_text(stack, console):
    stack.fill("invoices", [fill.invoices(1)[0] | {"uid": MARKUP, "invoice_number": MARKUP}])
    pages = [console.get("/jobs/remind_overdue/preview"), console.get(START, rows=MARKUP, data=f'"{MARKUP[:10]}"')]
    sent = stack.run_to_end("remind_overdue")
    failed, _ = scenes.failing(stack, {"row-1": ("BAD", MARKUP)})
    paths = [f"{path_of(sent)}/effects", path_of(failed), f"{path_of(failed)}/failures"]
    pages += [*map(console.get, paths), console.get("/find", q=MARKUP)]
    assert [MARKUP in page.text for page in pages] == [True] * 6
    assert [attrs for page in pages for tag, attrs in page.tags if tag == "b"] == []


def test_an_emails_html_is_only_ever_inside_a_sandboxed_frame(stack, console):
    scenes.statements(stack, rows=1, html='"></iframe><b id=mine>Hello</b><link rel=preconnect href=//127.0.0.1:9>')
    page = console.get("/jobs/send_statements/preview?p.period=2027-01-01")
    (frame,) = [attrs for tag, attrs in page.tags if tag in ("iframe", "b")]
    assert (frame["sandbox"], "<b id=mine>" in frame["srcdoc"], "<link" in frame["srcdoc"]) == (None, True, False)


def test_every_answer_has_a_strict_policy_and_is_not_stored(console, open_console):
    for page in (console.get("/"), console.get("/nowhere"), open_console(None).get("/")):
        policy = dict(part.split(" ", 1) for part in page.response.headers["Content-Security-Policy"].split("; "))
        assert (policy["default-src"], policy["frame-ancestors"], policy["script-src"]) == (
            "'none'",
            "'none'",
            "'self'",
        )
        assert set(" ".join(policy.values()).split()) == {"'none'", "'self'", "data:"}
        assert page.response.headers["Cache-Control"] == "no-store"
