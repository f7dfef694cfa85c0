"""The app that wrote the files in data/format_1/journal. Stored keys depend on it, so only ever add to it.

Each act has a label, such as "bo charge": its subject, its description in Stripe, or a field of its body or row.
"""

import hashlib

from eachturn import Add, App, Email, Http, IterableJob, Stripe, Table, job
from eachturn.enumerators import table_rows

PEOPLE = ("ana", "bo", "cy")
TABLES = ("people", "plans", "notes")
ROW_ACTS = ("charge", "sms", "fax", "receipt")
OUTSIDE_ACTS = ("email", "charge", "note", "fax", "start")
LETTERS = 40
APP = App(
    tables={name: Table(name) for name in TABLES},
    email={"mail": Email(sender="jobs@example.com")},
    stripe={"cards": Stripe(secret_id="cards")},
    http={"sms": Http("https://sms.example.com", secret_id="sms")},
)
# The label of each `once` function that has run.
faxes = []
# Set only while a file is recorded: what to call when the job has passed a label.
interruptions = {}


def passed(label):
    interruptions.pop(label, lambda: None)()


def charge(sdk, label, amount=500):
    intent = {"amount": amount, "currency": "usd", "confirm": True, "description": label}
    payment = sdk.stripe("cards").v1.payment_intents.create(intent)
    passed(label)
    return payment.id


def text(sdk, label):
    sdk.http("sms").post("/messages", json={"label": label}).raise_for_status()
    passed(label)


def fax(sdk, label):
    def send():
        faxes.append(label)
        return f"sent {label}"

    answer = sdk.once("fax", send)
    passed(label)
    return answer


def mail(sdk, label, to="office@example.com"):
    sdk.send_email("mail", to=to, subject=label, body="Hello.")
    passed(label)


def bill(sdk, person):
    uid = person["uid"]
    price = int(sdk.read("plans", "basic")["price"])
    passed(f"{uid} read")
    payment = charge(sdk, f"{uid} charge", price)
    text(sdk, f"{uid} sms")
    answer = fax(sdk, f"{uid} fax")
    mail(sdk, f"{uid} receipt", person["email"])
    sdk.update("people", uid, {"fees": Add(1)})
    passed(f"{uid} add")
    return {"price": price, "payment": payment, "fax": answer}


def mark_served(ctx, person, columns):
    ctx.job.count("served")
    ctx.sdk.update("people", person["uid"], {"status": "served", **columns})
    passed(f"{person['uid']} update")


def serve(ctx, person):
    mark_served(ctx, person, bill(ctx.sdk, person))


def act_outside(ctx, place):
    sdk = ctx.sdk
    mail(sdk, f"{place} email")
    if place == "above":
        charge(sdk, "above charge")
    else:
        sdk.stripe("cards").v1.charges.create({"amount": 500, "currency": "usd", "description": "below charge"})
    sdk.update("plans", "totals", {place: Add(1)})
    passed(f"{place} add")
    sdk.create("notes", {"label": f"{place} note"})
    passed(f"{place} note")
    fax(sdk, f"{place} fax")
    ctx.job.start("started", {"label": f"{place} start"})
    passed(f"{place} start")


def billing(data, ctx):
    """`data` holds the loop's options."""
    ctx.job.each("people", {"status": "new"}, lambda person: serve(ctx, person), name="serve", **(data or {}))


def headed(data, ctx):
    act_outside(ctx, "above")
    ctx.job.each("people", {"status": "new"}, lambda person: serve(ctx, person), name="serve", page_size=1)


def framed(data, ctx):
    headed(data, ctx)
    act_outside(ctx, "below")


class Hooked(IterableJob):
    def build_enumerator(self, *, cursor):
        return table_rows("people", cursor=cursor)

    def on_start(self):
        act_outside(self.ctx, "above")

    def each_iteration(self, person):
        serve(self.ctx, person)

    def on_complete(self):
        act_outside(self.ctx, "below")


def in_a_block(data, ctx):
    def serve_once(person):
        mark_served(ctx, person, ctx.sdk.with_idempotency(f"bill:{person['uid']}", lambda: bill(ctx.sdk, person)))

    ctx.job.each("people", {"status": "new"}, serve_once, name="serve")


def long_history(data, ctx):
    def write_letters(person):
        for number in range(LETTERS if person["uid"] == "bo" else 0):
            ctx.sdk.read("plans", "terms")
            mail(ctx.sdk, f"bo letter {number}")
        serve(ctx, person)

    ctx.job.each("people", {"status": "new"}, write_letters, name="serve")


def started(data, ctx):
    return data["label"]


@job(overlap="queue")
def daily(data, ctx):
    day = ctx.job.window_start.date()

    def greet(person):
        mail(ctx.sdk, f"{person['uid']} {day}", person["email"])

    ctx.job.each("people", None, greet, name="greet", page_size=2)


def person(uid, **columns):
    return {"uid": uid, "status": "new", "email": f"{uid}@example.com"} | columns


def deploy(stack):
    faxes.clear()
    interruptions.clear()
    stack.deploy_app(APP)
    for table in TABLES:
        stack.create_table(table)
    for handler in (billing, headed, framed, Hooked, in_a_block, long_history, started, daily):
        stack.define(handler)


def fill(stack):
    terms = "".join(hashlib.sha256(bytes([number])).hexdigest() for number in range(8))
    stack.fill("people", [person(uid) for uid in PEOPLE])
    stack.fill("plans", [{"uid": "basic", "price": 500}, {"uid": "totals"}, {"uid": "terms", "text": terms}])


def sent(stack):
    """The label of each email, text and fax that this stack has sent."""
    return [*(email.subject for email in stack.emails), *(call.json.label for call in stack.http.calls), *faxes]


def paid(stack):
    """The label of each payment, by its idempotency key. Stripe takes one payment for a key, however often asked."""
    return {call.key: call.params["description"] for call in stack.stripe.calls if call.status == 200}
