from eachturn import App, Email, Http, Stripe, Table

DECLINED = "pm_card_chargeDeclined"


class Club:
    """A club's app, which is not the sample. Its job `dues` charges each member who owes, and sends a receipt."""

    def __init__(self, stack):
        self.stack = stack
        stack.deploy_app(
            App(
                tables={"members": Table("members", org_column="org")},
                email={"desk": Email(sender="desk@example.com")},
                stripe={"fees": Stripe(secret_id="stripe-key")},
                http={"crm": Http("https://crm.example.com", secret_id="crm-key")},
            )
        )
        stack.create_table("members")

    def join(self, *names, **columns):
        rows = [{"uid": name, "email": f"{name}@example.com", "owes": True, "card": "pm_card_visa"} for name in names]
        self.stack.fill("members", [row | columns for row in rows])

    def decline(self, *names):
        self.join(*names, card=DECLINED)

    @staticmethod
    def charge(ctx, member):
        params = {"amount": 900, "currency": "usd", "payment_method": member["card"], "confirm": True}
        return ctx.sdk.stripe("fees").v1.payment_intents.create(params)

    @staticmethod
    def mail(ctx, member, **more):
        return ctx.sdk.send_email("desk", **{"to": member["email"], "subject": "Receipt", "body": "Thanks."} | more)

    def collect(self, ctx, member):
        self.charge(ctx, member)
        self.mail(ctx, member)
        ctx.sdk.update("members", member, {"owes": False})

    def define(self, handle=None, declare=lambda handler: handler, name="dues", **options):
        def handler(data, ctx):
            ctx.job.each("members", {"owes": True}, lambda member: (handle or self.collect)(ctx, member), **options)

        self.stack.define(declare(handler), name=name)

    def run(self, *arguments, **options):
        self.define(*arguments, **options)
        return self.stack.run_to_end(options.get("name", "dues"))

    def send(self, action, **fields):
        answer = self.stack.invoke({"action": action, "job": "dues", **fields})
        self.stack.settle()
        return self.stack.run("dues", answer.run)

    @property
    def mailed(self):
        return sorted(address.partition("@")[0] for address in self.stack.recipients)

    @property
    def told(self):
        return [notice.subject.partition("] ")[2] for notice in self.stack.notices]

    def everything(self):
        """All that eachturn's two tables hold, references included."""
        scan = self.stack.client("dynamodb").scan
        return [scan(TableName=self.stack.table_name(table))["Items"] for table in ("RunsTable", "LogTable")]
