"""What a row must come to in one night, worked out from its columns alone, and what the code outside the loops must."""

from typing import NamedTuple

from proofs.chaos.workload import DECLINED_CARD, OPEN, PAYABLE, Item, Job, address

EMAIL, PAYMENT, WRITE = "email", "payment", "write"
TEXT, POST, PAYOUT = "SMS", "post", "payout"
CALLS = (TEXT, POST, PAYMENT, PAYOUT)
BAD_ADDRESS, DECLINED = "EMAIL_BAD_ADDRESS", "card_declined"


class Act(NamedTuple):
    kind: str
    what: str


CLOSED, VISITED, CREDIT_SPENT = Act(WRITE, "closed"), Act(WRITE, "one more visit"), Act(WRITE, "credit spent")
ZEROED = Act(WRITE, "total zeroed")


def entered(owed: int, *, paid: bool) -> Act:
    """A row in the ledger. `paid` says that it holds the id of a payment which Stripe took for this row."""
    return Act(WRITE, f"ledger entry for {owed}{', with its payment' if paid else ''}")


class Course(NamedTuple):
    """A row's acts in order, and the code with which it then fails, if it does."""

    acts: list[Act]
    fails: str | None = None

    def before(self, *kinds: str) -> int:
        """How many acts come before the first of these kinds, or all of them if there is none."""
        return next((place for place, act in enumerate(self.acts) if act.kind in kinds), len(self.acts))


# What each place outside the loops makes.
OUTSIDE = Course(
    [ZEROED, VISITED, entered(0, paid=False), Act(TEXT, "sms of 0"), Act(POST, "chat of 0"), Act(EMAIL, "Progress")]
)


def unbroken(job: Job, row: Item, credit: int) -> Course:
    if row["status"] == PAYABLE:
        return _paid_out(job, row)
    if row["status"] != OPEN:
        return Course([])
    owed = row["cents"] + row["visits"] * row["late_fee"] - credit
    acts = [CLOSED if job.leaves else VISITED, *([CREDIT_SPENT] if credit else [])]
    if row["posts_to"]:
        acts += [Act(TEXT, f"sms of {owed}"), Act(POST, f"{row['posts_to']} of {owed}")]
    if job.bills:
        if row["card"] == DECLINED_CARD:
            return Course(acts, DECLINED)
        acts += [Act(PAYMENT, str(owed)), entered(owed, paid=True)]
    if row["email"] != address(row["uid"]):
        return Course(acts, BAD_ADDRESS)
    if job.bills:
        acts.append(Act(EMAIL, f"Receipt for {owed}"))
    else:
        acts += [Act(EMAIL, f"{'Final' if row['visits'] else 'First'} reminder for {owed}"), entered(owed, paid=False)]
    return Course([*acts, VISITED] if job.leaves else acts)


def _paid_out(job: Job, row: Item) -> Course:
    owed = row["cents"] + row["visits"] * row["late_fee"]
    acts = [CLOSED if job.leaves else VISITED, Act(PAYOUT, f"bank of {owed}"), entered(owed, paid=False)]
    if row["email"] != address(row["uid"]):
        return Course(acts, BAD_ADDRESS)
    return Course([*acts, Act(EMAIL, f"Paid {owed}")])
