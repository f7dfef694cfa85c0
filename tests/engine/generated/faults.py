"""Faults that can be written down, such as `lose_answer:write:3x4`, and which of them to try on a run.

That one loses the answer to the third write to the job's tables, and to the three writes that follow it.
"""

import random
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from eachturn.testing import Call, Stack

JOB_TABLES = {"orders", "members", "accounts", "notes", "totals", "settings", "beats"}
READS = ("Get", "BatchGet", "TransactGet", "Query", "Scan", "Describe")
TRIES = 4
"""Enough failures in a row to use up an SDK's retries."""
CHECKPOINT_SECONDS = 6

# How often a sample aims at each kind of call. `own` is eachturn's own tables.
TARGETS = {
    "write": 6,
    "own_write": 5,
    "email": 3,
    "stripe": 3,
    "http": 3,
    "once": 3,
    "read": 1,
    "own_read": 0.5,
    "queue": 0.5,
}
KINDS = {"kill_before": 3, "kill_after": 5, "lose_answer": 4, "hold": 2, "pause": 1.5}
# The kinds that suit only one target. `report` is SES's event, which comes before the sender has heard SES's answer.
AIMED = {"throttle": "table", "unprocessed": "batch", "report": "email"}
REFUSALS = {
    "email": ("TooManyRequestsException", 429, "Daily message quota exceeded."),
    "stripe": ("rate_limit", 429, "Too many requests."),
    "http": ("busy", 429, "Too many requests."),
    "queue": ("RequestThrottled", 400, "Too many requests."),
}
THROTTLED = ("ProvisionedThroughputExceededException", 400, "Throughput exceeded.")


def target_of(call: Call) -> str | None:
    if call.service == "postgres":
        # A "write" is a whole try, and holds the "commit", where a fault matters most.
        return {"read": "read", "commit": "write"}.get(call.operation)
    if call.service != "dynamodb":
        return {"sesv2": "email", "sqs": "queue"}.get(call.service, call.service)
    action = "read" if call.operation.startswith(READS) else "write"
    return action if JOB_TABLES.intersection(call.tables) else f"own_{action}"


def targets_of(call: Call) -> list[str | None]:
    """Adds `table` for any call to DynamoDB, and `batch` for one that can leave items unprocessed."""
    wider = ["table", *["batch"] * call.operation.startswith("Batch")] if call.service == "dynamodb" else []
    return [target_of(call), *wider]


@dataclass(frozen=True)
class Fault:
    kind: str
    """One of `KINDS` or `AIMED`; `slow`, which lets a checkpoint fall due; or `meddle`, another writer's change."""
    target: str
    nth: int
    times: int = 1

    def __str__(self) -> str:
        return f"{self.kind}:{self.target}:{self.nth}" + (f"x{self.times}" if self.times > 1 else "")

    @classmethod
    def parse(cls, text: str) -> "Fault":
        kinds, targets = "|".join([*KINDS, *AIMED]), "|".join([*TARGETS, *AIMED.values()])
        found = re.fullmatch(rf"({kinds}|slow|meddle):({targets}):(\d+)(?:x(\d+))?", text)
        if not found:
            raise ValueError(f"{text!r} is not a fault. Write it as a failure does, such as 'kill_after:write:2'.")
        return cls(found[1], found[2], int(found[3]), int(found[4] or 1))

    def arm(
        self,
        stack: Stack,
        *,
        pause: Callable[[], None],
        meddle: Callable[[], None],
        report: Callable[[], None],
        spared: Callable[[], bool],
        busy: tuple[str, int, str],
    ) -> list[Call]:
        """Returns the list that will hold the calls it strikes. It strikes none while `spared()`.

        `busy` is how the store of the job's tables refuses a call that may be tried again.
        """
        match = {
            "nth": self.nth,
            "times": self.times,
            "optional": True,
            "where": lambda call: self.target in targets_of(call) and not spared(),
        }

        def wait() -> None:
            if self.kind == "pause":
                pause()
            stack.advance(CHECKPOINT_SECONDS)

        if self.kind == "meddle":
            return stack.faults.run_before(meddle, **match).hits
        if self.kind == "report":
            return stack.faults.run_after(report, **match).hits
        if self.kind == "unprocessed":
            return stack.faults.leave_unprocessed(**match).hits
        # A vendor's refusal is the row's own business, so the nearest that a `once` has to a hold is a slow call.
        if self.kind in ("pause", "slow") or (self.kind, self.target) == ("hold", "once"):
            return stack.faults.run_before(wait, **match).hits
        if self.kind in ("hold", "throttle"):
            refusals = REFUSALS | {"read": busy, "write": busy}
            return stack.faults.refuse(*refusals.get(self.target, THROTTLED), **match).hits
        return getattr(stack.faults, self.kind)(**match).hits

    @property
    def only_delays(self) -> bool:
        """Whether it may hold a run at worst: it must fail no turn and no row."""
        return self.kind in AIMED or (self.kind == "hold" and self.target.endswith(("read", "write")))

    def most_doubts(self, threads: int) -> int:
        """How many rows it may leave in doubt. A refusal of the effect itself, or a pause, leaves none."""
        is_refusal = self.kind == "hold" and self.target in ("email", "stripe", "http")
        if is_refusal or self.only_delays or self.kind in ("pause", "slow", "meddle"):
            return 0
        return threads if self.kind.startswith("kill") else max(threads, self.times)


Plan = tuple[Fault, ...]


def _repeats(kind: str, target: str) -> tuple[int, ...]:
    if kind == "lose_answer":
        return (1, 3) if target in ("email", "http", "once") else (1, TRIES, 2 * TRIES)
    if kind in AIMED:
        return (1, 100) if kind == "report" else (1, TRIES, 2 * TRIES, 8 * TRIES)
    if kind == "hold":
        return (1,) if target in ("email", "once") else (TRIES, 8 * TRIES)
    return (1,)


def _with_own_calls(calls: Mapping[str, int]) -> dict[str, int]:
    """Adds a low estimate of eachturn's own calls to the numbers of those that the handler makes."""
    acts = sum(times for target, times in calls.items() if target != "read")
    every = {**calls, "own_write": 3 + acts, "own_read": 4, "queue": 2}
    return {target: every[target] for target in TARGETS if every.get(target)}


def every_plan(calls: Mapping[str, int]) -> list[Plan]:
    """Each single fault at each of these calls."""
    return [
        (Fault(kind, target, nth, times),)
        for target, made in calls.items()
        for nth in range(1, made + 1)
        for kind in (*KINDS, *AIMED)
        if (AIMED[kind] == target if kind in AIMED else target in TARGETS)
        for times in _repeats(kind, target)
    ]


def draw_plan(calls: Mapping[str, int], draw: random.Random, size: int, kinds: Mapping[str, float] = KINDS) -> Plan:
    """`size` faults for a handler that makes so many calls of each kind."""
    made = _with_own_calls(calls)

    def pick(weights: Mapping[str, float]) -> str:
        return draw.choices(list(weights), list(weights.values()))[0]

    plan: list[Fault] = []
    while len(plan) < size:
        if plan and draw.random() < 0.25:
            # A kill soon after a fault falls in the recovery from it.
            last = plan[-1]
            plan.append(Fault(draw.choice(("kill_before", "kill_after")), last.target, last.nth + last.times))
            continue
        kind = pick({**kinds, "slow": 3} if plan else kinds)
        target = pick({target: TARGETS[target] for target in made})
        plan.append(Fault(kind, target, draw.randint(1, made[target]), draw.choice(_repeats(kind, target))))
    return tuple(plan)


def draw_delays(calls: Mapping[str, int], draw: random.Random, size: int) -> Plan:
    """`size` throttles, unprocessed batches and early events from SES."""
    made = _with_own_calls(calls)
    most = {"table": 2 * sum(made.values()), "batch": 3, "email": made.get("email", 1)}
    kinds = draw.choices(list(AIMED), (3, 1, 1), k=size)
    return tuple(
        Fault(kind, AIMED[kind], draw.randint(1, most[AIMED[kind]]), draw.choice(_repeats(kind, AIMED[kind])))
        for kind in kinds
    )
