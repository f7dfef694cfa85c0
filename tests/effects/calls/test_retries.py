"""Which of a row's calls a retry makes, and how calls outside the loops are told apart."""

from contextlib import suppress

import pytest

from eachturn import Hold, IterableJob, NotMade
from lending import codes


def delivered(stack):
    return [call.body.decode() for call in stack.http.calls if call.method == "POST" and call.status == 200]


def texting(keyed=False):
    def handle(ctx, member):
        crm = ctx.sdk.http("crm")
        for answer in [crm.post("/sms", data=phone, key=phone if keyed else None) for phone in member["phones"]]:
            answer.raise_for_status()

    return handle


@pytest.mark.parametrize("phones", [["111", "222"], ["typo", "222"]], ids=["unchanged", "corrected"])
def test_a_retry_makes_a_refused_call_that_another_followed_only_when_told_to(gym, stack, phones):
    stack.http.answer("POST", status=422, times=1)
    gym.each(texting(), [{"uid": "ana", "phones": phones}])
    stack.fill("members", [{"uid": "ana", "phones": ["111", "222"]}])

    assert (gym.send("retry_failed").failed, delivered(stack)) == (1, ["222"])
    assert (codes(gym.send("retry_failed", changed="new")), delivered(stack)) == ([], ["222", "111"])


@pytest.mark.parametrize("kind", ["http", "once"])
def test_a_call_that_moved_into_a_refused_ones_place_is_not_made_again(gym, stack, kind):
    sent = []

    def send(phone):
        if phone == "typo":
            raise NotMade
        sent.append(phone)

    def handle(ctx, member):
        for phone in member["phones"]:
            if kind == "once":
                ctx.sdk.once("sms", lambda phone=phone: send(phone))
            else:
                ctx.sdk.http("crm").post("/sms", data=phone).raise_for_status()

    stack.http.answer("POST", status=422)
    stack.http.answer("POST", times=1)
    gym.each(handle, [{"uid": "ana", "phones": ["111", "typo"]}])
    stack.http.answer("POST")
    stack.fill("members", [{"uid": "ana", "phones": ["222", "111"]}])

    assert (codes(gym.send("retry_failed")), sent or delivered(stack)) == (["ROW_DIVERGED"], ["111"])


def test_calls_that_have_gained_keys_are_still_known(gym, stack):
    stack.http.answer("POST", status=422, times=1)
    gym.each(texting(), [{"uid": "ana", "phones": ["typo", "222"]}])
    gym.define(texting(keyed=True), [{"uid": "ana", "phones": ["111", "222"]}])

    assert (gym.send("retry_failed").failed, delivered(stack)) == (1, ["222"])
    assert (codes(gym.send("retry_failed", changed="new")), delivered(stack)) == ([], ["222", "111"])


def test_a_retry_tells_the_listed_contact_who_was_refused(gym, stack):
    stack.http.answer("POST", status=422, times=1)
    stack.fill("contacts", [{"member": "ana", "uid": name} for name in ("father", "mother")])

    def handle(ctx, member):
        contacts = ctx.sdk.read_list("contacts", {"member": "ana"})
        for answer in [ctx.sdk.http("crm").post("/sms", data=contact["uid"]) for contact in contacts]:
            answer.raise_for_status()

    gym.each(handle)
    assert (gym.send("retry_failed", changed="new").status, delivered(stack)) == ("completed", ["mother", "father"])


@pytest.mark.parametrize("status", [400, 500])
def test_a_retry_runs_a_block_whose_call_was_not_made(gym, stack, status):
    stack.http.answer("POST", status=status, times=1)

    def handle(ctx, member):
        def welcome():
            with suppress(Exception):
                ctx.sdk.http("slack").post(data="hi")

        ctx.sdk.with_idempotency("welcome:ana", welcome)

    assert len(codes(gym.each(handle))) == 1
    if status == 500:
        gym.send("settle", row="ana", happened=False)
    assert (gym.send("retry_failed").status, delivered(stack)) == ("completed", ["hi"])


@pytest.mark.parametrize("width", [{"page_size": 1}, {"lanes": 2}, {"concurrency": 3}])
def test_posts_before_and_after_a_loop_are_each_made_once(gym, stack, width):
    stack.fill("members", [{"uid": one} for one in "abc"])

    @stack.define
    def work(data, ctx):
        slack = ctx.sdk.http("slack")
        slack.post(data="start")
        ctx.job.each("members", {}, lambda member: slack.post(data=member["uid"]), **width)
        slack.post(data="end")

    stack.run_to_end("work")
    assert sorted(delivered(stack)) == ["a", "b", "c", "end", "start"]


def test_a_post_that_only_the_first_turn_reaches_is_not_taken_for_the_last(gym, stack):
    stack.fill("members", [{"uid": one} for one in "abc"])
    announcements = ["start"]

    @stack.define
    def work(data, ctx):
        if announcements:
            ctx.sdk.http("slack").post(data=announcements.pop())
        ctx.job.each("members", {}, lambda member: None, page_size=1)
        ctx.sdk.http("slack").post(data="end")

    stack.run_to_end("work")
    assert delivered(stack) == ["start", "end"]


@pytest.mark.parametrize("hook", ["on_start", "on_resume", "on_stop"])
def test_a_hooks_post_is_not_taken_for_another_hooks(gym, stack, hook):
    holds = [Hold(60)]

    class Work(IterableJob):
        def build_enumerator(self, cursor=None):
            return ((number, number) for number in range(0 if cursor is None else cursor + 1, 2))

        def each_iteration(self, number):
            if holds:
                raise holds.pop()

        def on_complete(self):
            self.sdk.http("slack").post(data="finished")

    setattr(Work, hook, lambda self: self.sdk.http("slack").post(data=hook))
    stack.define(Work, name="work")
    stack.run_to_end("work")

    assert sorted(delivered(stack)) == ["finished", hook]
