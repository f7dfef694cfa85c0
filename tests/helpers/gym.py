from eachturn import App, Cron, Email, Stripe, Table, job

VISA = "pm_card_visa"
NO_FUNDS = "pm_card_chargeDeclinedInsufficientFunds"
DECLINED = "pm_card_chargeDeclined"


class Gym:
    """A gym's app for the console's tests, which is not the sample.

    Its job `renew` has a schedule with parameters, and two steps. `charge` takes each due member's fee and sends a
    receipt. `suspend` suspends each member who has lapsed, and tells them.
    """

    def __init__(self, stack):
        self.stack = stack
        # Called with each member after the payment and before the receipt. Set it to fail a row, or to pass time.
        self.after_charge = lambda member: None
        stack.deploy_app(
            App(
                tables={"members": Table("members", org_column="org", find_by=["email"])},
                email={"desk": Email(sender="desk@gym.example.com")},
                stripe={"fees": Stripe(secret_id="stripe-key")},
            )
        )
        stack.create_table("members")

        @stack.define
        @job(schedule=Cron("0 6 * * *", tz="Europe/London", enabled=True, params={"plan": "monthly"}))
        def renew(data, ctx):
            """Charges the members who are due, and suspends those who have lapsed."""
            wanted = {"plan": data["plan"]} if data and data.get("plan") else {}
            ctx.job.each("members", wanted | {"state": "due"}, lambda one: self._charge(ctx, one), name="charge")
            ctx.job.each("members", wanted | {"state": "lapsed"}, lambda one: self._suspend(ctx, one), name="suspend")

    def join(self, *names, **columns):
        """Adds members, or replaces them. Give `card=NO_FUNDS`, `state="lapsed"`, or `receipts=False` for no email."""
        usual = {"plan": "monthly", "state": "due", "card": VISA, "fee": 4900, "currency": "usd", "receipts": True}
        own = [{"uid": name, "email": f"{name}@example.com", "customer": f"cus_{name}"} for name in names]
        self.stack.fill("members", [usual | one | columns for one in own])

    def run(self, **fields):
        return self.stack.run_to_end("renew", **fields)

    def _charge(self, ctx, member):
        payment = {"amount": member["fee"], "currency": member["currency"], "customer": member["customer"]}
        ctx.sdk.stripe("fees").v1.payment_intents.create(payment | {"payment_method": member["card"], "confirm": True})
        self.after_charge(member)
        if member["receipts"]:
            ctx.sdk.send_email("desk", to=member["email"], subject="Your receipt", body="Thank you.")
        ctx.sdk.update("members", member, {"state": "paid"})

    def _suspend(self, ctx, member):
        ctx.sdk.send_email("desk", to=member["email"], subject="Your membership is suspended", body="Please call us.")
        ctx.sdk.update("members", member, {"state": "suspended"})
