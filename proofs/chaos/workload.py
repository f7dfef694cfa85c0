"""The jobs and rows that a seed stands for."""

import itertools
import random
from dataclasses import dataclass
from typing import Any

Item = dict[str, Any]

OWNER = "owner@example.com"
NIGHTS = (1, 2)
GOOD_CARD, DECLINED_CARD = "pm_card_visa", "pm_card_chargeDeclined"
# The status of the rows of each loop.
OPEN, PAYABLE = "open", "payable"
# The places outside the loops, each with the status of the rows that come next and add to its total.
PLACES = {"above": OPEN, "between": PAYABLE, "after": None}
# What each total holds before a night. It is more than the rows can add, so it shows whether the total was zeroed.
STALE_TOTAL = 1_000_000
SHAPES: dict[str, dict[str, Any]] = {
    "serial": {},
    "threads": {"concurrency": 4},
    "lanes": {"lanes": 3},
    "all": {"lanes": 2, "concurrency": 3, "rate": 20},
}
# Where a job's rows are: in a table of DynamoDB or of PostgreSQL, or in PostgreSQL behind SQL of the job's own.
DYNAMODB, POSTGRES, SQL = "dynamodb", "pg", "sql"
# Whether a job bills or emails, and whether its rows leave the filter.
_KINDS = ((False, False), (False, True), (True, False), (True, True))
# The jobs on PostgreSQL all bill. By shape: each one's store, and whether its rows leave the filter.
_ON_POSTGRES = {
    "serial": ((POSTGRES, True), (SQL, False)),
    "threads": ((POSTGRES, False), (SQL, False)),
    "lanes": ((POSTGRES, False),),
    "all": ((POSTGRES, True),),
}
_FIRST_NIGHT_SHARE = 0.7
# Of each planted trouble. A run lists only its first 100 failures, and the audit needs them all.
_PLANTED_SHARE = 0.01
_PAYABLE_SHARE = 0.25
# So many rows in succession that fail after their payout stop a run.
_OUTAGE = 5
_BAD_ADDRESS = {"email": "no address"}


@dataclass(frozen=True)
class Job:
    name: str
    bills: bool
    leaves: bool
    options: dict[str, Any]
    # By night: the rows that are put in the job's table before it is fired.
    arrivals: dict[int, list[Item]]
    credits: dict[str, int]
    # The night on which the operator cancels the run and leaves it so.
    abandoned_on: int | None = None
    store: str = DYNAMODB

    @property
    def data(self) -> dict[str, Any]:
        return {"bills": self.bills, "leaves": self.leaves, "store": self.store, "options": self.options}

    @property
    def places(self) -> dict[str, str]:
        """Each place outside the loops, by the uid that stands for a row's in its acts."""
        return {f"{self.name}-{place}": place for place in PLACES}

    @property
    def rows_at_once(self) -> int:
        return self.options.get("concurrency", 1) * self.options.get("lanes", 1)


def address(uid: str) -> str:
    return f"{uid}@example.com"


def plan(seed: int, rows: int, shapes: list[str]) -> list[Job]:
    """Every kind of job in every shape, with `rows` matching rows between them and a tenth more that do not match."""
    chance = random.Random(f"{seed}:rows")
    kinds = [(shape, DYNAMODB, *kind) for shape, kind in itertools.product(shapes, _KINDS)]
    kinds += [(shape, store, True, leaves) for shape in shapes for store, leaves in _ON_POSTGRES[shape]]
    each = -(-rows // len(kinds))
    first = round(each * _FIRST_NIGHT_SHARE)
    # One job of each shape is abandoned, and each is of another kind.
    abandoned = dict(zip(shapes, chance.sample(_KINDS, len(shapes)), strict=True))
    jobs = []
    for shape, store, bills, leaves in kinds:
        name = f"{'bill' if bills else 'mail'}-{'leave' if leaves else 'stay'}-{store}-{shape}"
        # Only a serial loop is sure to meet the outage's rows in succession.
        outage = _OUTAGE if shape == "serial" else 0
        arrivals = {1: _rows(chance, name, 1, first, outage), 2: _rows(chance, name, 2, each - first)}
        if store == SQL:
            # A retry sees the visit that `write_sql` added, so what a row owes must not depend on its visits.
            arrivals = {night: [row | {"late_fee": 0} for row in new] for night, new in arrivals.items()}
        credits = {row["uid"]: chance.choice((0, chance.randrange(1, 99))) for row in arrivals[1] + arrivals[2]}
        page_size = min(chance.randint(10, 40), max(2, first // chance.randint(4, 6)))
        abandoned_on = 1 if store == DYNAMODB and abandoned[shape] == (bills, leaves) else None
        options = SHAPES[shape] | {"page_size": page_size}
        jobs.append(Job(name, bills, leaves, options, arrivals, credits, abandoned_on, store))
    return jobs


def _rows(chance: random.Random, job: str, night: int, matching: int, outage: int = 0) -> list[Item]:
    """One night's new rows. The last `outage` of them are extra, and all fail after their payout."""
    payable = max(2, round(matching * _PAYABLE_SHARE))
    counts = [matching - payable, payable, matching // 10]
    statuses = chance.sample([OPEN, PAYABLE, "other"], counts=counts, k=sum(counts))
    rows = [_row(chance, job, f"{night}{number:05}", status) for number, status in enumerate(statuses)]
    # Every job meets each trouble on its first night, however few its rows, and a failed payout on both.
    troubles = [_BAD_ADDRESS, {"card": DECLINED_CARD}]
    _plant(chance, rows, OPEN, troubles * max(int(matching * _PLANTED_SHARE), night == 1))
    _plant(chance, rows, PAYABLE, [_BAD_ADDRESS] * max(int(matching * _PLANTED_SHARE), 1))
    for number in range(len(rows), len(rows) + outage):
        rows.append(_row(chance, job, f"{night}{number:05}", PAYABLE) | _BAD_ADDRESS | {"mendable": number % 2 == 0})
    return rows


def _row(chance: random.Random, job: str, created_at: str, status: str) -> Item:
    return {
        "uid": (uid := f"{job}-{created_at}"),
        "created_at": created_at,
        "status": status,
        "cents": chance.randrange(100, 1_000_000),
        "late_fee": chance.randrange(100, 500),
        "visits": 0,
        "email": address(uid),
        "card": GOOD_CARD,
        "keyed": chance.random() < 0.5,
        "posts_to": chance.choice((None, None, None, "chat", "crm")),
        "mendable": False,
    }


def _plant(chance: random.Random, rows: list[Item], status: str, troubles: list[Item]) -> None:
    """Gives each trouble to two rows of this status. The operator will mend one of the two."""
    planted = [trouble | {"mendable": mendable} for trouble in troubles for mendable in (False, True)]
    chosen = chance.sample([row for row in rows if row["status"] == status], len(planted))
    for row, trouble in zip(chosen, planted, strict=True):
        row.update(trouble)
