"""The app that wrote the files in data/format_1/upgrade. Stored keys depend on it, so only ever add to it.

Each row makes one effect under each kind of key that the first release stored.
"""

from eachturn import Add, App, Email, Stripe, Table

PEOPLE = ("ana", "bo", "cy")
# A row's effects, in order. Each is known by a label such as "bo deposit": its subject, or its description in Stripe.
EFFECTS = ("deposit", "welcome", "balance", "terms", "fee", "fee notice", "receipt")

app = App(
    tables={"people": Table("people")},
    email={"mail": Email(sender="jobs@example.com")},
    stripe={"cards": Stripe(secret_id="cards")},
)


def pay(sdk, label, card="pm_card_visa", **options):
    intent = {"amount": 500, "currency": "usd", "payment_method": card, "confirm": True, "description": label}
    sdk.stripe("cards").v1.payment_intents.create(intent, options)


def mail(sdk, label, to="office@example.com", **options):
    sdk.send_email("mail", to=to, subject=label, body="Hello.", **options)


def serve(sdk, person):
    uid = person["uid"]

    def charge_fee():
        pay(sdk, f"{uid} fee")
        mail(sdk, f"{uid} fee notice")
        sdk.update("people", uid, {"fees": Add(1)})

    pay(sdk, f"{uid} deposit")
    mail(sdk, f"{uid} welcome")
    pay(sdk, f"{uid} balance", person["card"], idempotency_key=f"balance-{uid}")
    mail(sdk, f"{uid} terms", key=f"terms-{uid}")
    sdk.with_idempotency(f"fee:{uid}", charge_fee)
    mail(sdk, f"{uid} receipt", person["email"])
    sdk.update("people", uid, {"status": "served"})


def person(uid, **columns):
    return {"uid": uid, "status": "new", "email": f"{uid}@example.com", "card": "pm_card_visa"} | columns


def deploy(stack):
    stack.deploy_app(__name__)
    stack.create_table("people")
