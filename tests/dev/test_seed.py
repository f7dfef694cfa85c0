"""Seed files, as people save them and as they get them wrong."""

from decimal import Decimal
from pathlib import Path

import pytest

from adopting import edit
from eachturn.errors import SetupError
from examples import blocks
from local_shop import opened, write

pytestmark = pytest.mark.usefixtures("shop")

SEED = """\
tables:
  customers:
    - uid: zoe
      name: Zoë
      note: |
        one
        two

    - {uid: bo, name: Bo}
"""
ROWS = [{"uid": "bo", "name": "Bo"}, {"uid": "zoe", "name": "Zoë", "note": "one\ntwo\n"}]


def customers(local):
    return sorted(local.stack.rows("customers"), key=lambda row: row.uid)


def name_a_table_made_elsewhere():
    edit("src/shop/__init__.py", "tables={", 'tables={"orders": Table("orders", indexes=["by-status"]), ')


@pytest.mark.parametrize(
    "saved",
    [SEED, "\ufeff" + SEED.replace("\n", "\r\n"), SEED.replace("\n", "\r"), f"---\n# Mine\n{SEED}    -\nrun:\n\n"],
    ids=["clean", "windows", "cr", "left empty"],
)
def test_a_seed_reads_alike_however_it_was_saved(saved):
    Path("seed.yaml").write_bytes(saved.encode())
    with opened() as local:
        assert customers(local) == ROWS


def test_only_what_json_would_take_for_a_number_or_a_truth_is_one():
    row = "{uid: a, phone: +15005550006, zip: 01234, at: 12:30, country: NO, due: 2027-01-04, price: 19.90, n: -3"
    write("seed.yaml", f'tables: {{customers: [&a {row}, vip: True, gone: null, code: "7"}}, {{<<: *a, uid: b}}]}}')
    texts = {"phone": "+15005550006", "zip": "01234", "at": "12:30", "country": "NO", "due": "2027-01-04", "code": "7"}
    others = {"price": Decimal("19.90"), "n": -3, "vip": True, "gone": None}
    with opened() as local:
        assert customers(local) == [{"uid": uid} | texts | others for uid in "ab"]


def test_a_seed_makes_tables_files_and_stripe_objects_and_sets_the_environment():
    name_a_table_made_elsewhere()
    edit("src/shop/__init__.py", 'Table("orders"', 'Table(Env("ORDERS")')
    seed = """\
        env: {ORDERS: shop-orders}
        tables:
          orders:
            key: {customer: S, number: N}
            indexes: {by-status: {status: S}}
            rows: [{customer: ana, number: 1, status: new}]
        buckets: {prices: {2027/01.csv: "sku,cents"}}
        stripe: {subscriptions: [{id: sub_1, status: past_due}]}
    """
    write("seed.yaml", seed)
    with opened() as local:
        stack = local.stack
        assert stack.client("dynamodb").scan(TableName="shop-orders", IndexName="by-status")["Count"] == 1
        assert stack.client("s3").get_object(Bucket="prices", Key="2027/01.csv")["Body"].read() == b"sku,cents"
        assert [(one.id, one.status) for one in stack.stripe.objects("subscriptions")] == [("sub_1", "past_due")]


def test_an_app_needs_no_seed_but_one_that_is_named_must_exist():
    Path("seed.yaml").unlink()
    with opened() as local:
        assert customers(local) == []
    with pytest.raises(SetupError, match=r"mine\.yaml cannot be read: No such file"), opened(seed=Path("mine.yaml")):
        pass


BAD_SEEDS = [
    (b"tables:\n\tcustomers: []", 2, "This is not YAML", "Indent with spaces"),
    (b"tables:\n  customers:\n    - {name: Ana\n    - {name: Bo}", 4, "from line 3", "close each bracket"),
    (b"tables:\n  customers:\n    - name: Zo\xeb", 3, "not UTF-8", "Save the file as UTF-8"),
    ("run: []".encode("utf-16-le"), 1, "U+0000", "save the file as UTF-8"),
    (b"- name: Ana", 1, "must be names with values", "Write `name: value`"),
    (b"run: []\ntabels: {}", 2, "cannot have 'tabels'", "Did you mean tables?"),
    (b"tables:\n  customers: []\n  customers: []", 3, "already on line 2", "Remove one"),
    (b"tables:\n  customers:\n    - {name: Smith, Jo}", 3, "'Jo' has no value", "quote text that holds a comma"),
    (b"tables:\n  customer: []", 2, "no table 'customer'", "Did you mean customers?"),
    (b"tables:\n  customers:\n    - {uid: a}\n    - {uid: a}", 4, "same uid as the one on line 3", "Change one"),
    (b"tables:\n  customers:\n    - {uid: 7}", 3, "must be non-empty text", "Put it in quotes"),
    (b"tables:\n  customers:\n    - {n: " + b"1" * 50 + b"}", 3, "DynamoDB cannot hold", "at most 38 digits"),
    (b"tables:\n  orders: [{n: 1}]", 2, "does not make the table 'orders'", "Give its primary key"),
    (b"tables:\n  orders:\n    key: {n: int}", 3, "A primary key is one or two columns", "N for a number"),
    (b"tables:\n  orders:\n    key: {n: N}\n    rows:\n      - {m: 1}", 5, "has no 'n'", "Add it"),
    (b"parameters:\n  stage: production", 2, "no parameter 'stage'", "Did you mean Stage?"),
    (b"env:\n  EACHTURN_STRIPE_URL: http://127.0.0.1:9", 2, "lead away from the emulated Stripe", "Remove it"),
    (b"http:\n  - {url: /sms}", 2, "`method` is missing", "Add it"),
    (b"run:\n  - welcom", 2, "cannot be started", "Did you mean welcome?"),
    (b"run:\n  - {job: welcome, params: {mesage: Hi}}", 2, "mesage", "message"),
]


@pytest.mark.parametrize(("text", "line", "cause", "remedy"), BAD_SEEDS, ids=[case[2] for case in BAD_SEEDS])
def test_a_bad_seed_gets_its_line_cause_and_remedy(text, line, cause, remedy):
    name_a_table_made_elsewhere()
    Path("seed.yaml").write_bytes(text)
    with pytest.raises(SetupError) as raised, opened():
        pass
    said = str(raised.value)
    assert said.startswith(f"seed.yaml, line {line}: ")
    assert cause in said
    assert remedy in said


def test_loading_the_seed_again_replaces_the_rows_unless_it_is_bad():
    write("seed.yaml", SEED)
    with opened() as local:
        local.stack.fill("customers", [{"uid": "cy"}])
        write("seed.yaml", SEED + "    - {uid: 7}\n")
        with pytest.raises(SetupError, match="line 10"):
            local.load_seed_again()
        assert [row.uid for row in customers(local)] == ["bo", "cy", "zoe"]

        write("seed.yaml", SEED)
        local.load_seed_again()
        assert customers(local) == ROWS


def test_the_testing_guides_seed_loads():
    write("seed.yaml", blocks("docs/guides/testing.md", "yaml")[0])
    with opened() as local:
        local.stack.settle()
        assert local.stack.recipients == ["ana@example.com"]


def test_the_manuals_seed_loads():
    name_a_table_made_elsewhere()
    write("seed.yaml", blocks("docs/reference/test-stack.md", "yaml")[0])
    with opened() as local:
        local.stack.settle()
        assert [row.total for row in local.stack.rows("orders")] == [Decimal("19.90")]
        assert local.stack.emails[0].text.split() == ["Hello", "Ana,", "Hello"]
