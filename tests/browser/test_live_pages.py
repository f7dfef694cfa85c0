"""Live updates, and what an email may do in its frame."""

import socket

import pytest
from playwright.sync_api import expect

import scenes
from scenes import path_of

pytestmark = pytest.mark.browser


def test_an_update_keeps_the_scroll_the_focus_and_the_typing(stack, page):
    _, done = scenes.halfway(stack, rows=40)
    page.set_viewport_size({"width": 900, "height": 200})
    page.goto("/jobs/crawl")
    page.get_by_label("Status").select_option("partial")
    box = page.get_by_label("Organisation")
    box.press_sequentially("org-")
    page.evaluate("scrollTo(0, 90)")
    stack.take_turn()
    expect(page.locator("[data-label=Done]")).to_have_text(str(len(done)))
    assert page.evaluate("scrollY") == 90
    page.keyboard.type("1")
    expect(box).to_have_value("org-1")
    expect(page.get_by_label("Status")).to_have_value("partial")


def test_figures_that_cannot_be_updated_are_marked_as_old(stack, page, server, errors, inspect):
    run, _ = scenes.halfway(stack)
    page.goto(path_of(run))
    cookies = page.context.cookies()
    page.context.clear_cookies()
    expect(page.get_by_role("alert")).to_contain_text("Open the link that eachturn printed")
    page.context.add_cookies(cookies)
    expect(page.get_by_role("alert")).to_be_hidden()
    server.close()
    expect(page.get_by_role("alert")).to_contain_text("The console does not answer.")
    inspect("stale")
    page.close()
    errors[:] = [error for error in errors if "Failed to load resource" not in error]


def test_what_needs_a_person_is_gathered_from_every_page_of_jobs(stack, page, inspect):
    for n in range(16):
        stack.define(lambda data, ctx: None, name=f"a{n:02}")
        stack.run_now(f"a{n:02}")
    # The first page of jobs has the need that matters least.
    stack.client.pause(stack.client.start("a00"))
    scenes.payment_in_doubt(stack)
    page.goto("/")
    expect(page.locator("#needs")).to_contain_text("Every job was checked")
    expect(page.locator("#needs li")).to_contain_text(["needs checking", "1 row failed", "paused"])
    expect(page.locator("#job-bill_orders")).to_have_count(0)
    inspect("many-jobs")
    page.get_by_role("link", name="Needs checking").click()
    expect(page.get_by_role("link", name="Check order-000001")).to_be_visible()


def test_an_email_runs_no_script_and_loads_nothing(stack, page, errors):
    with socket.create_server(("127.0.0.1", 0)) as remote:
        there = f"http://127.0.0.1:{remote.getsockname()[1]}"
        html = f"""<p id="said">As written</p><a href="{there}/clicked" target="_self">Pay</a>
            <script>said.textContent = "A script ran"</script><img src="{there}/pixel">
            <link rel="preconnect" href="{there}"><link rel="stylesheet" href="{there}/style">
            <meta http-equiv="refresh" content="0; url={there}/refresh"><iframe src="{there}/frame"></iframe>
            <style>@import url({there}/import);</style><p style="background: url({there}/background)">Bye</p>"""
        scenes.statements(stack, rows=1, html=html)
        page.goto("/jobs/send_statements/preview?p.period=2027-01-01", wait_until="networkidle")
        expect(page.frame_locator("iframe").locator("#said")).to_have_text("As written")
        assert page.evaluate("document.querySelector('iframe').contentDocument") is None
        page.frame_locator("iframe").get_by_role("link", name="Pay").click()
        page.reload(wait_until="networkidle")
        remote.setblocking(False)
        with pytest.raises(BlockingIOError):
            remote.accept()
    errors[:] = [error for error in errors if "Content Security Policy" not in error and "sandbox" not in error]
