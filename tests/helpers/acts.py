"""One act of each kind on the sample app, so that a test can hold every kind to the same rule."""

from eachturn import Add, NotMade, job
from invoicing import fill

CALLS = ["stripe", "http", "once"]
EFFECTS = [*CALLS, "email", "start"]
ACCOUNT = "vendor-000001"


class Acts:
    """Each act says a word, and `made` lists the words that arrived. A `once` refuses the words in `refused`."""

    def __init__(self, stack):
        self.stack = stack
        self.refused = set()
        self._paid_out, self._started = [], []
        stack.fill("vendors", [fill.vendors(1)[0] | {"balance": 0}])
        stack.define(job(overlap="queue")(lambda data, ctx: self._started.append(data["word"])), name="follow")

    def make(self, kind, ctx, word="a", **options):
        return getattr(self, f"_{kind}")(ctx, word, **options)

    def made(self, kind):
        match kind:
            case "stripe":
                return [payment.metadata.word for payment in self.stack.stripe.payments]
            case "http":
                return [call.json["word"] for call in self.stack.http.calls if call.url.endswith("/payouts")]
            case "once":
                return self._paid_out
            case "email":
                return [email.subject for email in self.stack.emails if email.to == ["desk@example.com"]]
            case "start":
                return sorted(self._started)
            case "create":
                return sorted(row.word for row in self.stack.rows("charges"))
            case "add":
                return ["a"] * int(self.account.balance)

    @property
    def account(self):
        return self.stack.rows("vendors")[0]

    def edit_account(self, **values):
        self.stack.fill("vendors", [self.account | values])

    def _stripe(self, ctx, word, key=None):
        params = {"amount": 500, "currency": "usd", "payment_method": "pm_card_visa", "confirm": True}
        options = {"idempotency_key": key} if key else {}
        return ctx.sdk.stripe("payments").v1.payment_intents.create(params | {"metadata": {"word": word}}, options).id

    def _http(self, ctx, word, **options):
        ctx.sdk.http("sms").post("/payouts", json={"word": word}, **options).raise_for_status()

    def _once(self, ctx, word, name=None, **options):
        def pay_out():
            if word in self.refused:
                raise NotMade("The account is closed.")
            self._paid_out.append(word)
            return word

        return ctx.sdk.once(name or f"payout:{word}", pay_out, **options)

    def _email(self, ctx, word, **options):
        ctx.sdk.send_email("billing", **{"to": "desk@example.com", "subject": word, "body": "Hello."} | options)

    def _start(self, ctx, word, **options):
        ctx.job.start("follow", {"word": word}, **options)

    def _create(self, ctx, word):
        ctx.sdk.create("charges", {"org_uid": "org-1", "word": word})

    def _add(self, ctx, word):
        ctx.sdk.update("vendors", ACCOUNT, {"balance": Add(1)})
