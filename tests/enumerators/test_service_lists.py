"""The enumerators over S3, boto3's paginators and Stripe's lists."""

import random
from datetime import UTC, datetime
from itertools import islice
from types import SimpleNamespace

import boto3
import pytest
import stripe

from eachturn import InvalidCursor, SetupError
from eachturn.enumerators import SKIP, csv_rows, nested, paginate, s3_objects, stripe_list
from resuming import at_random, every, items, name, resumable_items, stored, walk

KEYS = ["in/a b", "in/a#1?x=%20", "in/b", "in/c/d", "in/e", "in/f", "in/é+"]


@pytest.fixture
def s3(stack):
    client = stack.client("s3")
    client.create_bucket(Bucket="files")
    for key in ["a", *KEYS, "z"]:
        client.put_object(Bucket="files", Key=key, Body=b"")
    return client


def listing(s3, page_size=3, **options):
    params = {"Bucket": "files", "Prefix": "in/", "PaginationConfig": {"PageSize": page_size}}
    return lambda cursor: paginate(s3.get_paginator("list_objects_v2"), params, key="Key", cursor=cursor, **options)


def keys(entries):
    return [entry["Key"] for entry in entries]


def test_s3_listings_resume_anywhere(s3):
    assert keys(resumable_items(lambda c: s3_objects("s3://files/in/", s3, cursor=c), 2)) == KEYS
    assert keys(resumable_items(listing(s3), 2)) == KEYS
    assert keys(items(lambda c: s3_objects("s3://files/in/a#1?", s3, cursor=c))) == [KEYS[1]]
    assert len(items(lambda c: s3_objects("s3://files", s3, cursor=c))) == len(KEYS) + 2


def test_a_job_deletes_each_object_that_it_is_given(stack, s3):
    @stack.define
    def purge(data, ctx):
        def delete(entry):
            s3.delete_object(Bucket="files", Key=entry["Key"])

        ctx.job.each_in(lambda cursor: s3_objects("s3://files/in/", cursor=cursor), delete, page_size=2)

    run = stack.run_to_end("purge")
    assert (run.status, run.done) == ("completed", len(KEYS))
    assert keys(s3.list_objects_v2(Bucket="files")["Contents"]) == ["a", "z"]


@pytest.mark.parametrize("seed", range(5))
def test_a_paginated_list_that_the_job_shrinks_loses_no_item(s3, seed):
    doomed = KEYS if seed < 2 else random.Random(seed).sample(KEYS, 4)

    def work(entry):
        if entry["Key"] in doomed:
            s3.delete_object(Bucket="files", Key=entry["Key"])

    assert [named for _, named in walk(listing(s3), at_random(seed) if seed else every(1), work)] == KEYS


@pytest.mark.parametrize(("gone", "expected"), [([2], KEYS[3:]), ([1, 2], KEYS[:1] + KEYS[3:])])
def test_a_page_that_lost_its_marks_repeats_rather_than_skips(s3, gone, expected):
    source = listing(s3, 5)
    *_, (_, cursor) = islice(source(None), 2)
    for at in gone:
        s3.delete_object(Bucket="files", Key=KEYS[at])
    assert [name(after) for _, after in source(stored(cursor))] == expected


def test_a_paginator_s_second_list_resumes_too(s3):
    for folder in "ghi":
        s3.put_object(Bucket="files", Key=f"in/{folder}/x", Body=b"")
    params = {"Bucket": "files", "Prefix": "in/", "Delimiter": "/", "PaginationConfig": {"PageSize": 3}}
    pages = s3.get_paginator("list_objects_v2")
    found = resumable_items(lambda c: paginate(pages, params, items="CommonPrefixes", key="Prefix", cursor=c), 1)
    assert found == [{"Prefix": f"in/{folder}/"} for folder in "cghi"]


def test_binary_tokens_and_empty_pages_are_carried_in_the_cursor(stack):
    dynamodb = stack.client("dynamodb")
    dynamodb.create_table(
        TableName="blobs",
        KeySchema=[{"AttributeName": "id", "KeyType": "HASH"}],
        AttributeDefinitions=[{"AttributeName": "id", "AttributeType": "B"}],
        BillingMode="PAY_PER_REQUEST",
    )
    for n in range(8):
        dynamodb.put_item(TableName="blobs", Item={"id": {"B": bytes([248 + n])}, "n": {"N": str(n)}})
    params = {"TableName": "blobs", "FilterExpression": "n > :n", "ExpressionAttributeValues": {":n": {"N": "4"}}}

    def source(cursor):
        pages = dynamodb.get_paginator("scan")
        return paginate(pages, params | {"Limit": 2}, key=lambda item: item["id"]["B"], cursor=cursor)

    assert sorted(item["n"]["N"] for item in resumable_items(source, 1)) == ["5", "6", "7"]
    assert any(item is SKIP for item, _ in source(None))
    tables = dynamodb.get_paginator("list_tables")
    assert (
        resumable_items(lambda c: paginate(tables, {"Limit": 3}, cursor=c), 1) == dynamodb.list_tables()["TableNames"]
    )


def test_the_markers_of_folders_are_passed_over_unless_asked_for(s3):
    for key, body in {
        "up/": b"",
        "up/a.csv": b"n\n1\n",
        "up/b/": b"",
        "up/b_$folder$": b"",
        "up/c/": b"n\n2\n",
    }.items():
        s3.put_object(Bucket="files", Key=key, Body=body)

    def rows(entry, cursor):
        return csv_rows(f"s3://files/{entry['Key']}", client=s3, cursor=cursor)

    found = items(lambda c: nested(lambda at: s3_objects("s3://files/up/", s3, cursor=at), rows, cursor=c))
    assert found == [{"n": "1"}, {"n": "2"}]
    assert len(items(lambda c: s3_objects("s3://files/up/", s3, folders=True, cursor=c))) == 5


@pytest.mark.parametrize("turn", [1, None], ids=["a turn for each item", "one turn"])
@pytest.mark.parametrize(("lead", "circle", "most"), [(1, 1, 2), (3, 2, 5), (20, 30, 64)])
def test_pages_that_go_round_in_a_circle_are_refused(stack, turn, lead, circle, most):
    s3 = boto3.client("s3", region_name="us-east-1")

    def number(params, context, **_):
        context["page"] = int(params.get("ContinuationToken", 0))

    def answer(context, **_):
        page = context["page"]
        following = page + 1 if page + 1 < lead + circle else lead
        found = {"Contents": [{"Key": str(page)}], "IsTruncated": True, "NextContinuationToken": str(following)}
        return SimpleNamespace(status_code=200), found

    s3.meta.events.register("provide-client-params.s3.ListObjectsV2", number)
    s3.meta.events.register("before-call.s3.ListObjectsV2", answer)
    seen = []

    def note(entry):
        seen.append(entry)
        assert len(seen) < most

    with pytest.raises(InvalidCursor, match="circle"):
        walk(listing(s3), every(turn), note)


def test_bad_arguments_for_aws_lists_are_refused_by_name(s3):
    pages, files = s3.get_paginator("list_objects_v2"), {"Bucket": "files"}
    for pairs, words in [
        (s3_objects("files/in", s3, cursor=None), "s3://bucket/prefix"),
        (s3_objects("s3:///in", s3, cursor=None), "s3://bucket/prefix"),
        (s3_objects("s3://fast--use1-az4--x-s3/", s3, cursor=None), "directory bucket"),
        (s3_objects("s3://files/in/", s3, cursor="z"), "did not make"),
        (paginate(s3, cursor=None), "get_paginator"),
        (paginate(pages, files, cursor=None), "Give key="),
        (paginate(pages, files, key="Size", cursor=None), "same key"),
        (paginate(pages, files, key="Name", cursor=None), "not a field"),
        (paginate(pages, files, items="Content", cursor=None), "Choose from: Contents, CommonPrefixes"),
        (paginate(pages, files | {"PaginationConfig": {"MaxItems": 2}}, cursor=None), "MaxItems"),
        (paginate(pages, files, key="Key", cursor=3), "did not make"),
    ]:
        with pytest.raises(SetupError, match=words):
            next(pairs)


@pytest.fixture
def subscriptions(stack):
    return stripe.StripeClient("sk_test_testing", base_addresses={"api": stack.stripe.url}).v1.subscriptions


def subscribe(stack, seconds):
    """The new ids, newest first."""
    return [stack.stripe.add("subscriptions", created=second).id for second in sorted(seconds)][::-1]


@pytest.mark.parametrize("seed", range(3))
def test_a_stripe_list_resumes_anywhere_even_when_the_job_empties_it(stack, subscriptions, seed):
    choose = random.Random(seed)
    ids = subscribe(stack, [choose.randint(100, 100 + 3 * seed) for _ in range(8)])

    def source(cursor):
        return ((item.id, after) for item, after in stripe_list(subscriptions.list, {"limit": 3}, cursor=cursor))

    assert resumable_items(source, 1) == ids
    assert items(source, at_random(seed), subscriptions.cancel) == ids
    assert items(source) == []


@pytest.mark.parametrize("limit", [1, 2, 3, 4])
def test_a_second_that_runs_over_the_end_of_a_stripe_page_is_read_whole(stack, subscriptions, limit):
    ids = subscribe(stack, [100, 101, 101, 101, 102])
    assert [item.id for item, _ in stripe_list(subscriptions.list, {"limit": limit}, cursor=None)] == ids


@pytest.mark.parametrize("seconds", [[100] * 5, range(100, 105)], ids=["one second", "five seconds"])
def test_a_job_cancels_all_five_subscriptions_at_two_a_page(stack, seconds):
    subscribe(stack, seconds)

    @stack.define
    def cancel_all(data, ctx):
        api = ctx.sdk.stripe("payments").v1.subscriptions
        ctx.job.each_in(
            lambda c: stripe_list(api.list, {"limit": 2}, cursor=c), lambda s: api.cancel(s.id), page_size=2
        )

    run = stack.run_to_end("cancel_all")
    assert (run.status, run.done, run.turns) == ("completed", 5, 3)
    assert [made.status for made in stack.stripe.objects("subscriptions")] == ["canceled"] * 5


@pytest.mark.parametrize(
    ("created", "expected"),
    [
        (102, [102]),
        ({"gte": datetime.fromtimestamp(103, UTC), "lt": None}, [104, 103]),
        ({"gt": 100, "lt": 104}, [103, 102, 101]),
        ({"gte": 102, "lte": 103}, [103, 102]),
    ],
)
def test_a_stripe_list_keeps_to_the_job_s_own_bounds(stack, subscriptions, created, expected):
    subscribe(stack, range(100, 105))
    found = items(lambda c: stripe_list(subscriptions.list, {"created": created, "limit": 2}, cursor=c), every(1))
    assert [item.created for item in found] == expected


def test_bad_arguments_for_a_stripe_list_are_refused_by_name(stack, subscriptions):
    subscribe(stack, range(100, 103))

    def without_created(params):
        raise stripe.InvalidRequestError("Received unknown parameter: created", "created", code="parameter_unknown")

    def oldest_first(params):
        page = subscriptions.list(params)
        page.data.reverse()
        return page

    for pairs, words in [
        (stripe_list(subscriptions.list(), cursor=None), "Give a function"),
        (stripe_list(subscriptions.list, {"starting_after": "sub_1"}, cursor=None), "its own paging"),
        (stripe_list(subscriptions.list, {"created": "2027-01-01"}, cursor=None), "epoch seconds"),
        (stripe_list(subscriptions.list, cursor="sub_1"), "did not make"),
        (stripe_list(subscriptions.list_async, cursor=None), "async method"),
        (stripe_list(subscriptions.list, {"limit": 0}, cursor=None), "1 or more"),
        (stripe_list(lambda _: SimpleNamespace(data=[], next_page_url=None), cursor=None), "not a v1 list"),
        (stripe_list(without_created, cursor=None), "does not accept `created`"),
        (stripe_list(lambda _: subscriptions.list(), {"created": {"gt": 101}}, cursor=None), "ignores `created`"),
        (stripe_list(oldest_first, cursor=None), "newest first"),
        (stripe_list(lambda _: subscriptions.list(), {"created": 100}, cursor=None), "ignores `created`"),
    ]:
        with pytest.raises(SetupError, match=words):
            next(pairs)


@pytest.mark.parametrize("limit", [1, 2])
def test_an_object_that_leaves_between_two_stripe_pages_costs_no_other(stack, subscriptions, limit):
    ids = subscribe(stack, [100] * 5)

    def racing(params):
        if params.get("starting_after") == ids[1]:
            subscriptions.cancel(ids[1])
        return subscriptions.list(params)

    assert [item.id for item, _ in stripe_list(racing, {"limit": limit}, cursor=None)] == [ids[0], *ids[2:]]


@pytest.mark.parametrize(
    ("later", "error"),
    [("the same", InvalidCursor), ("missing", stripe.InvalidRequestError)],
)
def test_stripe_paging_that_gets_no_further_is_stopped(later, error):
    calls = []

    def method(params):
        calls.append(params)
        assert len(calls) < 20
        if "starting_after" in params and later == "missing":
            raise stripe.InvalidRequestError("No such invoice", "starting_after", code="resource_missing")
        return SimpleNamespace(data=[{"id": "in_1", "created": 100}], has_more=True)

    with pytest.raises(error):
        next(stripe_list(method, cursor=None))


@pytest.mark.parametrize("seconds", [[], [100], [100, 100, 100], [102, 101, 101, 100]])
def test_a_stripe_list_that_always_says_it_has_more_ends_at_its_empty_page(seconds):
    made = [{"id": f"in_{9 - n}", "created": second} for n, second in enumerate(seconds)]

    def method(params):
        newest, after = params["created"].get("lte", 102), params.get("starting_after", "z")
        found = [one for one in made if one["created"] <= newest and one["id"] < after]
        return SimpleNamespace(data=found[:2], has_more=True)

    assert resumable_items(lambda cursor: stripe_list(method, cursor=cursor)) == made


def test_invoice_items_are_paged_by_their_date():
    made = [{"id": f"ii_{second}", "date": second} for second in (102, 101, 100)]

    def method(params):
        assert params["limit"] == 100
        found = [item for item in made if item["date"] <= params["created"].get("lte", 102)]
        return SimpleNamespace(data=found, has_more=False)

    assert resumable_items(lambda c: stripe_list(method, {"limit": 500}, cursor=c)) == made


def test_the_stand_in_pages_both_ways_and_by_at_most_a_hundred(stack, subscriptions):
    ids = subscribe(stack, range(100, 201))
    assert len(subscriptions.list({"limit": 101}).data) == 100
    page = subscriptions.list({"ending_before": ids[3], "limit": 2})
    assert ([item.id for item in page.data], page.has_more) == (ids[1:3], True)
    with pytest.raises(stripe.InvalidRequestError, match="only specify one"):
        subscriptions.list({"ending_before": ids[3], "starting_after": ids[0]})
