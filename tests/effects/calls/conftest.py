import pytest

from eachturn import App, Email, Http, Stripe, Table, Webhooks

CONNECTIONS = {
    "crm": Http("https://crm.example.com/v2", secret_id="crm-key", reads=["/search"]),
    "pay": Http("https://pay.example.com", idempotency_header="Idempotency-Key", idempotency_window=3_600),
    "slack": Http(secret_id="slack-url"),
    "hooks": Webhooks(secret_id="hook-key"),
}


class Gym:
    """A gym's app, which is not the sample. `each` makes a job of one member's function, and runs it."""

    def __init__(self, stack):
        self.stack = stack
        self.connect()
        stack.create_table("members")
        stack.create_table("contacts", {"member": "S", "uid": "S"})

    def connect(self, **connections):
        self.stack.deploy_app(
            App(
                tables={"members": Table("members"), "contacts": Table("contacts")},
                email={"desk": Email(sender="desk@example.com")},
                stripe={"fees": Stripe(secret_id="stripe-key")},
                http=CONNECTIONS | connections,
            )
        )

    def define(self, handle, members=("ana",), declare=lambda handler: handler, **options):
        self.stack.fill("members", [one if isinstance(one, dict) else {"uid": one} for one in members])

        def work(data, ctx):
            ctx.job.each("members", {}, lambda member: handle(ctx, member), **options)

        self.stack.define(declare(work), name="work")

    def each(self, *arguments, **options):
        self.define(*arguments, **options)
        return self.stack.run_to_end("work")

    def send(self, action, **fields):
        answer = self.stack.invoke({"action": action, "job": "work", **fields})
        self.stack.settle()
        return answer if action in ("settle", "try") else self.stack.run("work", answer.run)

    def killed_before_the_end(self):
        """Kills the function at the first write to a member, so that the row is replayed up to there."""
        return self.stack.faults.kill_before(
            where=lambda call: call.operation == "UpdateItem" and "members" in call.tables
        )


@pytest.fixture
def gym(stack):
    return Gym(stack)
