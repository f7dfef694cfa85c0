"""What holds on every page: support staff's words, one time zone, isolated text, and lists that page."""

import re
from html.parser import HTMLParser
from urllib.parse import urlsplit

import scenes
from eachturn import IterableJob, Limits, job
from eachturn.enumerators import sequence
from eachturn.errors import StopRun
from gym import NO_FUNDS
from scenes import COMMAND_LINE, path_of

A_TIME = re.compile(r"\d\d:\d\d(:\d\d)? UTC")
# A row's key, which would turn the text after it round if it were not isolated.
REVERSING = "mal\u202eory"


class Shown(HTMLParser):
    """A page's pieces of text, each with the elements around it."""

    def __init__(self, html):
        super().__init__()
        self.pieces, self._open = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        if tag not in ("input", "img", "meta", "link", "br"):
            self._open.append(tag)

    def handle_endtag(self, tag):
        self._open.pop()

    def handle_data(self, data):
        self.pieces.append((data, set(self._open)))


def every_page(console, *starts):
    """Follows every link within the console, once for each path and set of query fields."""
    waiting, seen = list(starts), set()
    while waiting:
        link = urlsplit(address := waiting.pop())
        kind = link.path, re.sub(r"=[^&]*", "", link.query)
        if kind not in seen and link.path.startswith("/") and not link.netloc and not link.path.endswith(".csv"):
            seen.add(kind)
            page = console.get(address)
            waiting += [href for _, href in page.links]
            yield address, page


def make_trouble(stack, gym):
    """A decline, a payment in doubt, a row that a later run must leave, a limit, a wait, a stop and a dead turn."""
    gym.join("ana", REVERSING, card=NO_FUNDS, email="ana@example.com", customer="cus_ana")
    gym.join("bo")
    stack.faults.lose_answer(service="stripe", times=3, where=lambda call: "cus_bo" in str(call.params))
    gym.run()
    stack.advance(60)
    stack.run_now("renew", rows=["bo", "nobody"])
    stack.settle()

    @stack.define
    @job(limits=Limits(rows=1))
    def limited(data, ctx):
        ctx.job.each("members", {}, lambda member: None)

    @stack.define
    def stops(data, ctx):
        raise StopRun("The ledger is closed. Ask Bo to open it. Then send retry_failed.")

    @stack.define
    def fails(data, ctx):
        ctx.job.each_in([1], print)

    @stack.define
    def dies(data, ctx):
        ctx.sdk.stripe("fees").v1.customers.create({"name": "Cy"})

    stack.run_to_end("limited")
    stack.run_to_end("stops")
    stack.faults.kill_after(service="stripe")
    stack.run_to_end("dies")
    stack.run_now("fails")
    stack.take_turn()


def test_no_page_of_a_troubled_app_speaks_as_the_command_line_does(stack, gym, console):
    make_trouble(stack, gym)
    pages = dict(every_page(console, "/", "/jobs/nothing/runs/latest", "/find?q=bo"))
    faults = set()
    for address, page in pages.items():
        assert page.status < 500, address
        for text, around in Shown(page.html).pieces:
            if COMMAND_LINE.search(text):
                faults.add(("the command line's words", text.strip()))
            if "LEASE_" in text and "details" not in around:
                faults.add(("a code in the engine's terms that is not folded away", text.strip()))
            if A_TIME.search(text) and "time" not in around:
                faults.add(("a time that stays in UTC", text.strip()))
            if REVERSING in text and not around & {"bdi", "textarea"}:
                faults.add(("a row's text that is not isolated", address))
    assert sorted(faults) == []

    everything = " ".join(page.text for page in pages.values())
    troubles = ["The run was cut off", "insufficient funds", "Needs approval", "The ledger is closed.", REVERSING]
    assert [one for one in troubles if one not in everything] == []
    assert "1 row failed, since Stripe did not say whether a call went through" in pages["/"].text
    assert "For a developer The ledger is closed. Ask Bo to open it. Then press Retry." in everything
    assert "For a developer JOB_LEASE_EXPIRED: The turn never reported back" in everything


def test_a_fold_keeps_the_whole_remedy_and_names_buttons_in_place_of_events(stack, console):
    remedies = {
        "Its lease on flat 4 has ended. See --help.": "Its lease on flat 4 has ended. See --help.",
        "Run `eachturn sync`, and deploy.": "Run eachturn sync, and deploy.",
        "Fix it; then retry_failed finishes it. Ask Bo.": "Fix it; then Retry finishes it. Ask Bo.",
        "resume can ask, or say so with settle.": "Resume can ask, or say so under Needs checking.",
        'Send resume with "changed": "new".': 'Press Resume with "It is a new one".',
        "Put it back in the filter and send retry_failed.": "Put it back in the filter and press Retry.",
        "Search for the key k1, and send settle.": "Search for the key k1, and send your answer under Needs checking.",
        "Its `status` is NULL.": "Its status is NULL.",
        "`status` shows whether SES has confirmed it.": "The run's page shows whether SES has confirmed it.",
        "Look at `status` again.": "Look at the run's page again.",
        "Run the SQL that `eachturn markers-sql` prints.": "Run the SQL that eachturn markers-sql prints.",
    }
    broken = {f"row-{n}": ("BAD", f"It broke. {remedy}") for n, remedy in enumerate(remedies)}
    run, _ = scenes.failing(stack, broken, rows=20)
    text = console.get(f"{path_of(run)}/failures").text
    shown = re.findall(r"BAD It broke\. (?:For a developer It broke\. (.*?) )?scenes\.py", text)
    assert shown == list(remedies.values())


def test_a_remedy_that_names_a_choice_has_it_on_the_retry_page(stack, console):
    names, broken = ["ana", "bo"], {"bo"}

    def greet(name):
        if name in broken:
            raise KeyError(name)

    stack.define(lambda data, ctx: ctx.job.each_in(lambda at: sequence(names, cursor=at), greet) and None, name="greet")
    first = stack.run_to_end("greet")
    assert "It is the same one" not in console.get(f"{path_of(first)}/retry").text
    names[1] = "Bo"
    console.send(console.get(f"{path_of(first)}/retry").form("/retry"))
    stack.settle()
    page = console.get(path_of(stack.client.get("greet")))
    assert 'press Retry with "It is the same one"' in page.text
    question = console.get(page.link("Retry 1"))
    assert "It is the same one" in question.text
    console.send(question.form("/retry"), changed="same")
    stack.settle()
    assert stack.client.get("greet").status == "completed"


def test_an_iterable_jobs_step_has_a_plain_name_for_people(stack, console):
    @stack.define
    class Walk(IterableJob):
        def build_enumerator(self, *, cursor):
            return [("ana", 1), "not a pair"]

        def each_iteration(self, item):
            pass

    run = stack.run_to_end("walk")
    told = stack.notices[-1].text
    page = console.get(path_of(run))
    assert run.steps[0].name == f"it-{run.run_uid}"
    assert "Step 'items' yielded" in told
    assert "Failed items" in page.text
    assert f"it-{run.run_uid}" not in page.text + told


def test_failed_rows_are_paged_with_their_total(stack, console):
    run, _ = scenes.failing(stack, {f"row-{n}": ("BAD", "Bad.") for n in range(60)}, rows=60)
    first = console.get(f"{path_of(run)}/failures")
    assert re.search(r"1 to 50 of \d+ rows", first.text)[0] == f"1 to 50 of {run.failed} rows"
    last = console.get(first.link("Next"))
    assert (f"51 to {run.failed} of {run.failed} rows" in last.text, last.link("Next")) == (True, None)


def test_too_many_ticks_lead_back_to_the_list_with_the_ticks_kept(stack, console):
    run, _ = scenes.failing(stack, {f"row-{n}": ("BAD", "Bad.") for n in range(1, 27)}, rows=28)
    rows = [one.uid for one in stack.client.failures(run.job, run.run)]
    page = console.get(f"{path_of(run)}/retry", some="yes", row=rows)
    assert "26 rows were ticked. Tick from 1 to 25." in page.text
    assert [attrs["value"] for _, attrs in page.tags if "checked" in attrs] == rows


def test_every_email_of_a_run_is_on_one_of_its_pages(stack, gym, console):
    @stack.define
    def greet(data, ctx):
        for n in range(52):
            ctx.sdk.send_email("desk", to=f"m{n}@example.com", subject="Hello", body="Hello.")

    first = console.get(f"{path_of(stack.run_to_end('greet'))}/effects")
    last = console.get(first.link("Next"))
    assert "1 to 50 of 52 emails and calls" in first.text
    assert "51 to 52 of 52 emails and calls" in last.text
    assert sorted(map(int, re.findall(r"m(\d+)@example", first.text + last.text))) == list(range(52))
