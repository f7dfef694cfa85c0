"""`collect=True`: each done row's value is kept once, and is read, exported, attached and written as one list."""

import csv
import io
import json
import random
import shlex
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from eachturn import App, Bucket, Client, Email, IterableJob, Limits, Refused, SetupError, Stripe, Table, job
from eachturn._model.encoding.secrets import SECRET_FIELDS
from eachturn.cli.commands import app
from eachturn.enumerators import sequence
from plans import planned

NAMES = ["ana", "bo", "cy", "di"]


class Tier(Enum):
    GOLD = "gold"


class Line(NamedTuple):
    item: str
    cents: int


@dataclass
class Bill:
    tier: Tier
    line: Line


@pytest.fixture
def dues(stack, club):
    """The job `dues`. Each member returns `value(ctx, member)`, and `after(ctx, result)` follows the loop."""
    stack.deploy_app(
        App(
            tables={"members": Table("members")},
            email={"desk": Email(sender="desk@example.com")},
            stripe={"fees": Stripe(secret_id="stripe-key")},
            buckets={"reports": Bucket("reports", prefix="dues/")},
        )
    )
    stack.client("s3").create_bucket(Bucket="reports")
    club.join(*NAMES)
    job = SimpleNamespace(options={"collect": True, "page_size": 2}, value=lambda ctx, member: member["uid"])
    job.after = lambda ctx, result: list(result.values())

    @stack.define(name="dues")
    def handler(data, ctx):
        result = ctx.job.each("members", None, lambda member: job.value(ctx, member), name="bill", **job.options)
        return job.after(ctx, result)

    return job


def exported(job="dues", **options):
    return "".join(Client("shop").results(job, **options))


def kept(job="dues", **options):
    return [json.loads(line) for line in io.StringIO(exported(job, format="jsonl", **options))]


def collect(stack, values):
    """Runs a job that returns these values, and gives them as the code after its loop reads them."""
    read = []

    @stack.define(name="dues")
    def handler(data, ctx):
        numbers = range(len(values))
        result = ctx.job.each_in(lambda cursor: sequence(numbers, cursor=cursor), values.__getitem__, collect=True)
        read.extend(result.values())

    assert stack.run_to_end("dues").status == "completed"
    return read


def is_chunk(call):
    return "values#" in str(call.params.get("Item", {}).get("pk"))


def files(stack):
    s3 = stack.client("s3")
    keys = [one["Key"] for one in s3.list_objects_v2(Bucket="reports").get("Contents", ())]
    return {key: s3.get_object(Bucket="reports", Key=key)["Body"].read().decode("utf-8-sig") for key in keys}


def mailing(club):
    def value(ctx, member):
        club.mail(ctx, member)
        return member["uid"]

    return value


def test_values_come_back_in_order_with_their_types_and_none_is_left_out(stack):
    values = [
        {"due": date(2027, 1, 4), "sum": Decimal("1.10")},
        (1, "a\tb\n\u2028"),
        Bill(Tier.GOLD, Line("fee", 9)),
        0,
    ]
    assert repr(collect(stack, [None, *values])) == repr(values)
    assert kept() == [
        {"due": "2027-01-04", "sum": 1.1},
        [1, "a\tb\n\u2028"],
        {"tier": "gold", "line": {"item": "fee", "cents": 9}},
        0,
    ]


def test_a_value_is_kept_as_it_was_when_its_row_returned(stack, dues):
    shared = {}
    dues.value = lambda ctx, member: shared.update(uid=member["uid"]) or shared
    assert sorted(one["uid"] for one in stack.run_to_end("dues").result) == NAMES


@pytest.mark.parametrize("width", [{}, {"concurrency": 3}, {"lanes": 2}], ids=str)
@pytest.mark.parametrize("fault", ["kill_before", "kill_after", "lose_answer"])
def test_a_break_at_a_chunk_neither_loses_nor_repeats_a_value(stack, club, dues, width, fault):
    dues.value, dues.options = mailing(club), dues.options | width
    getattr(stack.faults, fault)(service="dynamodb", where=is_chunk)
    run = stack.run_to_end("dues")
    assert (sorted(run.result), kept(), club.mailed) == (NAMES, run.result, NAMES)


def test_a_cancel_after_a_kill_keeps_the_values_that_only_the_journal_had(stack, club, dues):
    dues.value, dues.options = mailing(club), {"collect": True}
    stack.faults.kill_before(3, service="sesv2")
    stack.fire("dues")
    stack.cancel("dues")
    stack.settle()
    assert (stack.run("dues").done, sorted(kept())) == (2, club.mailed)


def carried_by_record(stack):
    return "'body'" in str(stack.client("dynamodb").scan(TableName=stack.table_name("RunsTable"))["Items"])


def test_a_turns_last_values_travel_in_its_checkpoint_and_stay_out_of_its_status(stack, dues, still_clock):
    stack.fire("dues")
    assert (len(kept()), carried_by_record(stack), any(map(is_chunk, stack.calls))) == (2, True, False)
    assert "body" not in repr(stack.invoke({"action": "status", "job": "dues"}))
    stack.settle()
    assert (sorted(kept()), carried_by_record(stack)) == (NAMES, False)


def test_values_too_large_for_a_checkpoint_are_stored_before_it(stack, dues):
    dues.value = lambda ctx, member: random.Random(member["uid"]).randbytes(20_000).hex()
    stack.fire("dues")
    assert (len(kept()), carried_by_record(stack)) == (2, False)


@pytest.mark.parametrize("halt", ["pause", "cancel"])
def test_a_run_at_rest_keeps_no_values_in_its_record(stack, dues, halt):
    stack.fire("dues")
    first = kept()
    getattr(stack, halt)("dues")
    assert (kept(), carried_by_record(stack)) == (first, False)


@pytest.mark.parametrize(("halt", "then"), [("pause", "sweep"), ("cancel", "sweep"), ("cancel", "forget")])
def test_values_leave_the_record_of_a_run_whose_halt_was_cut_short(stack, dues, still_clock, halt, then):
    stack.fire("dues")
    first, second = kept()
    assert "is queued" in Client("shop").forget(first).kept[0]
    stack.faults.kill_before(service="dynamodb", where=is_chunk)
    getattr(stack, halt)("dues")
    assert carried_by_record(stack)
    if then == "sweep":
        stack.advance(60)
        stack.sweep()
    else:
        assert [Client("shop").forget(first, dry=dry).values for dry in (True, False)] == [1, 1]
    assert (kept(), carried_by_record(stack)) == ([first if then == "sweep" else "(forgotten)", second], False)


@pytest.mark.parametrize(("page_size", "expected"), [(4, [4, 5, 6, 7]), (2, [0, 1, 2, 3])], ids=["own", "carried"])
def test_a_frozen_turn_cannot_overwrite_or_add_values(stack, dues, still_clock, page_size, expected):
    numbers, dues.options["page_size"] = iter(range(100)), page_size
    dues.value = lambda ctx, member: next(numbers)

    def freeze():
        stack.advance(3_600)
        stack.sweep()
        stack.settle()

    stack.faults.run_before(freeze, service="dynamodb", where=is_chunk)
    run = stack.run_to_end("dues")
    assert run.result == kept() == expected


def test_after_retries_the_values_are_the_whole_firings(stack, dues):
    broken = {"bo", "cy"}
    dues.value = lambda ctx, member: 1 / 0 if member["uid"] in broken else member["uid"]
    dues.options |= {"lanes": 2}
    first = stack.run_to_end("dues")
    assert sorted(first.result) == ["ana", "di"]
    for mended in ("cy", "bo"):
        broken.remove(mended)
        retry = stack.retry_failed("dues")
        stack.settle()
    assert stack.run("dues", retry.run).result == kept(run=first.run) == [*first.result, "cy", "bo"]


def test_each_position_has_its_own_values_and_an_operator_must_pick_one(stack):
    @stack.define
    def days(data, ctx):
        day = ctx.job.position or 0
        ctx.job.each_in(lambda c: sequence([1, 2], cursor=c), lambda n: day + n, name=f"day-{day}", collect=True)
        return ctx.job.next(10) if day == 0 else None

    stack.run_to_end("days")
    assert (kept("days", step="day-0"), kept("days", step="day-10")) == ([1, 2], [11, 12])
    for step in (None, "day-1"):
        with pytest.raises(Refused, match="day-0, day-10"):
            kept("days", step=step)


def test_lanes_see_the_values_of_an_earlier_step(stack, dues):
    def after(ctx, result):
        earlier = list(result.values())
        return list(ctx.job.each("members", None, lambda _: len(earlier), name="b", lanes=2, collect=True).values())

    dues.after = after
    assert stack.run_to_end("dues").result == [4, 4, 4, 4]


def test_an_iterable_job_collects(stack):
    @stack.define
    class Squares(IterableJob):
        def loop_options(self):
            return {"collect": True}

        def build_enumerator(self, *, cursor):
            return sequence([1, 2, 3], cursor=cursor)

        def each_iteration(self, n):
            return n * n

        def on_complete(self):
            return sum(self.loop_result.values())

    assert (stack.run_to_end("squares").result, kept("squares")) == (14, [1, 4, 9])


@pytest.mark.parametrize("fault", ["kill_before", "kill_after", "lose_answer", "refuse"])
def test_a_break_at_a_chunk_that_is_stored_beside_the_loop_loses_nothing(stack, club, dues, fault):
    def value(ctx, member):
        club.mail(ctx, member)
        return member["uid"].ljust(90_000)

    dues.value, dues.options, dues.after = value, {"collect": True}, lambda ctx, result: None
    getattr(stack.faults, fault)(*["ValidationException"] * (fault == "refuse"), service="dynamodb", where=is_chunk)
    stack.run_to_end("dues")
    assert sorted(map(str.strip, kept())) == NAMES


def test_a_try_stores_no_chunk_however_much_it_collects(stack, club, dues):
    dues.value, dues.options = lambda ctx, member: mailing(club)(ctx, member).ljust(90_000), {"collect": True}
    dues.after = lambda ctx, result: sum(1 for _ in result.values())
    assert (stack.invoke({"action": "try", "job": "dues"})["result"], any(map(is_chunk, stack.calls))) == (4, False)


def test_large_values_are_saved_in_mid_page_in_chunks_that_fit(stack):
    values = [random.Random(n).randbytes(45_000).hex() for n in range(25)]
    read = []
    stack.faults.run_after(lambda: read.append(stack.run("dues").done), 9, service="dynamodb", where=is_chunk)
    assert collect(stack, values) == values
    assert 0 < read[0] < len(values)


@pytest.mark.parametrize("bad", [object(), "x" * 100_001, float("nan")], ids=["object", "large", "nan"])
def test_a_value_that_cannot_be_kept_fails_its_row_which_is_not_charged_again(stack, club, dues, bad):
    returns = {"bo": bad}

    def value(ctx, member):
        club.charge(ctx, member)
        return returns.get(member["uid"], member["uid"])

    dues.value = value
    run = stack.run_to_end("dues")
    assert (run.status, [(one.uid, one.code) for one in run.failures]) == ("partial", [("bo", "VALUE_NOT_KEPT")])
    returns.clear()
    assert club.send("retry_failed").status == "completed"
    assert (sorted(kept()), len(stack.stripe.payments)) == (NAMES, 4)


def test_rows_that_were_done_without_collect_are_not_a_silent_gap(stack, dues):
    dues.options["collect"] = False
    stack.fire("dues")
    dues.options["collect"] = True
    stack.settle()
    assert stack.run("dues").error.code == "VALUES_MISSING"
    with pytest.raises(SetupError, match="2 rows of step 'bill' were done without collect"):
        kept()


def test_a_loop_without_collect_has_no_values(stack, dues):
    dues.options = {}
    assert "Give the loop collect=True" in stack.run_to_end("dues").error.message
    with pytest.raises(Refused, match="has collected nothing"):
        kept()


def test_values_expire_and_a_missing_chunk_is_an_error(stack, dues):
    stack.run_to_end("dues")
    table, dynamodb = stack.table_name("LogTable"), stack.client("dynamodb")
    first, _ = [item for item in dynamodb.scan(TableName=table)["Items"] if item["pk"]["S"] == "values#dues"]
    assert round((int(first["expires"]["N"]) - stack.now.timestamp()) / 86_400) == 97
    dynamodb.delete_item(TableName=table, Key={"pk": first["pk"], "sk": first["sk"]})
    with pytest.raises(SetupError, match="have expired or been deleted"):
        kept()
    dynamodb.put_item(TableName=table, Item=first)
    stack.advance(timedelta(days=98))
    with pytest.raises(SetupError, match="have expired or been deleted"):
        kept()


def test_a_failed_read_ends_the_turn_even_if_the_job_catches_it(stack, dues):
    def after(ctx, result):
        try:
            return len(list(result.values()))
        except Exception:
            return "some"

    dues.after = after
    stack.faults.refuse("ValidationException", operation="Query", where=lambda call: "values#" in str(call.params))
    assert stack.run_to_end("dues").result == 4


@pytest.mark.parametrize("field", SECRET_FIELDS)
def test_no_secret_field_of_a_flat_dict_is_stored(stack, field):
    collect(stack, [{field.upper(): "hunter2"}])
    assert "hunter2" not in exported(format="jsonl")


def test_secrets_are_not_stored(stack):
    @dataclass
    class Grant:
        access_token: str

    read = collect(stack, [{"id": 1, "client_secret": "hush"}, Grant("hush"), "https://a.example/?id_token=hush"])
    assert "hush" not in repr(read) + exported()
    assert kept()[0] == {"id": 1, "client_secret": "eachturn-did-not-store-this-secret"}


def test_the_csv_starts_no_formula_keeps_numbers_and_has_every_key(stack):
    values = [{"=a": "=1+1", "n": -5}, {"n": Decimal("-0.10"), "late": ["x;@y"], 1: True, "1": "-5"}, "@you"]
    collect(stack, values)
    assert list(csv.reader(io.StringIO(exported()))) == [
        ["'=a", "n", "late", "1", "1", "value"],
        ["'=1+1", "-5", "", "", "", ""],
        ["", "-0.10", '["x;\'@y"]', "true", "'-5", ""],
        ["", "", "", "", "", "'@you"],
    ]
    assert kept()[::2] == [{"=a": "=1+1", "n": -5}, "@you"]
    assert kept()[1][2:] == [[1, True], ["1", "-5"]]


def test_the_command_prints_either_format_and_says_when_rows_are_missing(stack, dues, cli):
    dues.value = lambda ctx, member: {"uid": member["uid"]} if member["uid"] == "ana" else 1 / 0
    stack.run_to_end("dues")
    assert (printed := cli("results", "dues")).stdout == '"uid"\n"ana"\n'
    assert "the run is partial: 1 done, 3 failed" in printed.stderr
    assert cli("results", "dues", "--json", "--step", "bill").stdout == '{"uid":"ana"}\n'


def send_to_finance(ctx, result):
    file = result.attachment("dues.csv")
    ctx.sdk.send_email("desk", to="finance@example.com", subject="Dues", body="Attached.", attachments=[file])


def test_one_call_attaches_the_values(stack, dues):
    dues.after = send_to_finance
    stack.run_to_end("dues")
    ((file,),) = [email.attachments for email in stack.emails]
    assert (file.filename, file.content.decode()) == ("dues.csv", "\ufeff" + exported())


def test_an_attachment_past_what_ses_takes_is_refused_before_sending(stack, dues):
    def after(ctx, result):
        rows = ctx.job.each_in(
            lambda cursor: sequence(range(265), cursor=cursor),
            lambda n: "x" * 99_000,
            page_size=None,
            collect=True,
        )
        send_to_finance(ctx, rows)

    dues.after = after
    stack.fire("dues")
    while not stack.run("dues").error:
        stack.take_turn()
    assert ("sdk.write_results" in stack.run("dues").error.message, stack.emails) == (True, [])


def write_file(ctx, result):
    return ctx.sdk.write_results("reports", "all.csv", result).url


@pytest.mark.parametrize("fault", ["kill_before", "kill_after", "lose_answer"])
def test_a_file_is_written_once_and_whole(stack, dues, fault):
    def after(ctx, result):
        url = write_file(ctx, result)
        ctx.job.each("members", None, lambda member: None, name="later", page_size=2)
        return url

    dues.after = after
    getattr(stack.faults, fault)(operation="PutObject")
    run = stack.run_to_end("dues")
    assert (run.result, files(stack)) == ("s3://reports/dues/all.csv", {"dues/all.csv": exported()})
    assert sum(call.operation == "PutObject" for call in stack.calls) == 1 + (fault == "kill_before")


def test_the_key_of_a_file_never_changes(stack, dues, monkeypatch):
    monkeypatch.setattr("uuid6.uuid7", lambda: "00000000-0000-7000-8000-000000000001")
    dues.after = write_file
    stack.run_to_end("dues")
    assert [one.key[:16] for one in stack.log() if one.get("kind") == "file"] == ["ff994a562c47531e"]


def test_a_refused_file_fails_the_turn_and_is_written_later(stack, dues):
    dues.after = write_file
    stack.faults.refuse("AccessDenied", status=403, operation="PutObject")
    run = stack.run_to_end("dues")
    assert [one.code for one in run.history if one.what == "turn failed"] == ["FILE_NOT_WRITTEN"]
    assert files(stack) == {"dues/all.csv": exported()}


def test_a_retry_leaves_the_file_and_the_email_and_says_so(stack, club, dues, cli):
    dues.value = lambda ctx, member: 1 / 0 if member["uid"] == "bo" else member["uid"]
    dues.after = lambda ctx, result: (write_file(ctx, result), send_to_finance(ctx, result))
    stack.run_to_end("dues")
    before = files(stack)
    dues.value = lambda ctx, member: member["uid"]
    retry = club.send("retry_failed")
    assert (retry.status, len(retry.differences), files(stack), len(stack.emails)) == ("completed", 2, before, 1)
    stack.sweep()
    (notice,) = [one.text for one in stack.notices if "differs after a retry" in one.subject]
    command = shlex.join(["eachturn", "results", "dues", retry.run, "--step", "bill"])
    assert ("lacks the retried rows" in notice, command in notice) == (True, True)
    assert "bo" in cli("results", "dues", retry.run, "--step", "bill").stdout


def test_the_owner_is_told_how_to_get_the_whole_file_while_rows_are_still_failed(stack, club, dues, cli):
    failing = {"bo", "di"}
    dues.value = lambda ctx, member: 1 / 0 if member["uid"] in failing else member["uid"]
    dues.after = send_to_finance
    stack.run_to_end("dues")
    failing.remove("bo")
    # The second retry finishes no row, and finance still lacks bo's.
    for _ in range(2):
        retry = club.send("retry_failed")
        stack.sweep()
        notice = [one.text for one in stack.notices if "differs after a retry" in one.subject][-1]
        command = ["results", "dues", retry.run, "--step", "bill"]
        assert (retry.status, shlex.join(command) in notice, "bo" in cli(*command).stdout) == ("partial", True, True)


def test_the_commands_csv_is_the_attachments_when_it_is_saved_to_a_file(stack, dues, cli, tmp_path):
    dues.value, dues.after = lambda ctx, member: {"name": "Zoë"}, send_to_finance
    stack.run_to_end("dues")
    with (tmp_path / "dues.csv").open("w") as file, redirect_stdout(file), suppress(SystemExit):
        app(["results", "dues"])
    assert (tmp_path / "dues.csv").read_bytes() == stack.emails[0].attachments[0].content
    assert cli("results", "dues").stdout.startswith('"name"')


def test_a_retry_makes_the_file_and_the_email_anew_if_their_keys_hold_the_count(stack, club, dues):
    def after(ctx, result):
        ctx.sdk.write_results("reports", f"{result.done}.csv", result)
        club.mail(ctx, {"email": "x@example.com"}, attachments=[result.attachment("a.csv")], key=f"n-{result.done}")

    dues.value, dues.after = lambda ctx, member: 1 / 0 if member["uid"] == "bo" else member["uid"], after
    stack.run_to_end("dues")
    dues.value = lambda ctx, member: member["uid"]
    assert not club.send("retry_failed").differences
    assert (files(stack)["dues/4.csv"], club.mailed) == (exported(), ["x", "x"])


def test_a_dry_try_and_a_plan_read_their_values_and_hold_the_file_back(stack, dues):
    def after(ctx, result):
        write_file(ctx, result)
        for uid in result.values():
            ctx.sdk.send_email("desk", to=f"{uid}@example.com", subject="Hello", body="Hello.")

    dues.after = after
    tried = stack.try_job("dues")
    assert (tried.files, len(tried.emails)) == (
        [{"row": None, "url": "s3://reports/dues/all.csv", "step": "bill", "values": 2}],
        2,
    )
    assert not any(map(is_chunk, stack.calls))
    assert (planned("dues").totals.emails, files(stack), stack.emails) == (4, {}, [])


def test_forget_erases_a_persons_values_once_the_run_has_ended(stack, club, dues):
    def value(ctx, member):
        club.mail(ctx, member)
        return {"bo": {"friend": "ANA@example.com"}}.get(member["uid"], f"the {member['uid']}")

    dues.value, dues.after = value, lambda ctx, result: club.mail(ctx, {"email": "finance@example.com"}).duplicate
    client = Client("shop")
    stack.fire("dues")
    stack.pause("dues")
    first = kept()
    assert (client.forget("ana@example.com").values, kept()) == (0, first)
    stack.resume("dues")
    stack.settle()
    assert (client.forget("ana@example.com", dry=True).values, len(set(map(str, kept())))) == (2, 4)
    assert (client.forget("ana@example.com").values, client.forget("cy").values) == (2, 1)
    assert sorted(kept()) == [*["(forgotten)"] * 3, "the di"]


def test_a_retry_after_forget_leaves_the_erased_value_out_and_warns(stack, club, dues):
    dues.options = {"collect": True}
    dues.value = lambda ctx, member: 1 / 0 if member["uid"] == "bo" else member["email"]
    dues.after = lambda ctx, result: ctx.sdk.read("members", "di") and club.mail(ctx, {"email": "x@example.com"}) and 1
    stack.run_to_end("dues")
    erased = Client("shop").forget("ana@example.com")
    assert (erased.values, erased.kept) == (1, ())
    dues.value, dues.after = lambda ctx, member: member["email"], lambda ctx, result: sorted(result.values())
    retry = club.send("retry_failed")
    assert retry.result == ["bo@example.com", "cy@example.com", "di@example.com"]
    assert any("erased by forget" in warning for warning in retry.warnings)


def test_forget_erases_the_copy_in_a_cancelled_runs_journal(stack, club):
    club.join("ana", "bo")

    @stack.define
    def dues(data, ctx):
        club.mail(ctx, {"email": "finance@example.com"})
        ctx.job.each("members", None, lambda member: member["email"], page_size=1, collect=True)

    stack.fire("dues")
    stack.cancel("dues")
    erased = Client("shop").forget(*kept())
    assert (erased.values, erased.kept) == (1, ())


def test_forget_by_address_erases_the_value_of_an_item_in_a_batch(stack, club, dues):
    dues.options = {"collect": True, "batch_size": 4}
    dues.value, dues.after = lambda ctx, batch: [mailing(club)(ctx, one) for one in batch], lambda ctx, result: None
    stack.run_to_end("dues")
    assert Client("shop").forget("ana@example.com").kept == ()
    assert sorted(kept()) == ["(forgotten)", "bo", "cy", "di"]


def test_a_batch_that_was_reordered_does_not_give_one_items_value_to_another(stack, dues):
    def value(ctx, batch):
        batch.reverse()
        batch.fail(batch[0], "Declined.")
        return [member["uid"] for member in batch]

    dues.value, dues.options = value, {"collect": True, "batch_size": 4}
    run = stack.run_to_end("dues")
    assert (run.result, sum("reordered the batch" in one.message for one in run.failures)) == ([], 3)


def test_money_per_row_says_that_it_is_for_a_whole_batch(stack, club):
    club.join("ana", "bo")
    limited = job(limits=Limits(money_per_row={"usd": 1_000}))
    run = club.run(lambda ctx, batch: [club.charge(ctx, one) for one in batch], limited, batch_size=2)
    assert "bring the batch to 18.00 USD" in run.failures[0].message


def test_a_job_that_writes_its_results_is_crash_safe(stack, dues):
    dues.after = write_file
    stack.assert_crash_safe("dues")
