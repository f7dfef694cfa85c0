"""Holds each night against an unbroken one, and what eachturn says of it against what happened."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from proofs.chaos.evidence import Claims, Night, World
from proofs.chaos.expected import CALLS, EMAIL, OUTSIDE, PAYMENT, PAYOUT, POST, TEXT, WRITE, Act, Course, unbroken
from proofs.chaos.log_audit import LOG_PROMISES, Log
from proofs.chaos.ses import Accepted
from proofs.chaos.workload import GOOD_CARD, OPEN, PAYABLE, PLACES, STALE_TOTAL, Item, Job, address

_NOUNS = {EMAIL: "emails", PAYMENT: "payments", TEXT: "SMS", POST: "posts", PAYOUT: "payouts", WRITE: "writes"}
DUPLICATED = {kind: f"duplicate {noun}" for kind, noun in _NOUNS.items()}
LOST = {kind: f"lost {noun}" for kind, noun in _NOUNS.items()}
WRONG_ROWS, WRONG_FAILURES = "rows with a wrong email, payment or write", "rows failed without cause, or not at all"
UNCOUNTED, WRONG_COUNTS, WRONG_TOTALS = "rows uncounted", "wrong counts", "wrong totals"
UNTOLD, STOPS_UNTOLD = "doubts and unfinished rows not told to the owner", "stops not told to the owner"
RESTLESS = "runs not at rest"
MUST_BE_ZERO = (
    *DUPLICATED.values(),
    *LOST.values(),
    *(WRONG_ROWS, WRONG_FAILURES, UNCOUNTED, WRONG_COUNTS, WRONG_TOTALS, UNTOLD, STOPS_UNTOLD, RESTLESS),
    *LOG_PROMISES,
)
DOUBTS, KEPT_FROM_PAYING = "doubts that status lists", "unfinished rows kept from calling again"
KEPT_FROM_PAYOUT = "unfinished rows kept from a second payout"

_IN_DOUBT = {"EMAIL_IN_DOUBT": (EMAIL,), "STRIPE_IN_DOUBT": (PAYMENT,), "EFFECT_IN_DOUBT": (TEXT, POST, PAYOUT)}
_LISTS = {
    EMAIL: "unsettled_emails",
    PAYMENT: "unsettled_stripe",
    TEXT: "unsettled_calls",
    POST: "unsettled_http",
    PAYOUT: "unsettled_http",
}
_KINDS_IN_LOG = {EMAIL: "email", PAYMENT: "stripe", TEXT: "once", POST: "http", PAYOUT: "http"}
_UNFINISHED = "ROW_UNFINISHED"
# A freeze can take a row past its time limit. A retry must then finish it.
_TIMED_OUT = "JOB_ITEM_TIMEOUT"
# What a notice says before it names doubts and unfinished rows.
_TELLING = "These need a person:"


@dataclass
class Audit:
    figures: Counter[str] = field(default_factory=Counter)
    failure_codes: Counter[str] = field(default_factory=Counter)
    broken: dict[str, list[str]] = field(default_factory=lambda: {promise: [] for promise in MUST_BE_ZERO})
    # Rows that made a call on an earlier night, or may have, and did not finish.
    unfinished: set[str] = field(default_factory=set)
    # Rows that made every act in a run which was cancelled before it had counted them all.
    perhaps_unfinished: set[str] = field(default_factory=set)

    def add(self, night: Night, jobs: list[Job], claims: dict[str, Claims]) -> None:
        by_job: dict[str, dict[str, Counter[Act]]] = defaultdict(dict)
        for uid, acts in night.acts().items():
            by_job[uid.rpartition("-")[0]][uid] = acts
        for job in jobs:
            _JobAudit(self, night, job, claims[job.name], by_job.pop(job.name, {})).run()
        self.broken[WRONG_ROWS] += [f"{uid} is no job's row" for strays in by_job.values() for uid in strays]

    def add_log(self, log: Log, world: World, events: list[tuple[Accepted, str]]) -> None:
        """The log, the world and the events each hold all the nights so far, so a case can be met twice."""
        for promise, cases in log.broken(world, events).items():
            self.broken[promise] += [case for case in cases if case not in self.broken[promise]]
        for name, figure in (log.figures | {"events that SES sent": len(events)}).items():
            self.figures[name] = figure

    def release(self, rows: set[str]) -> None:
        """The operator has released these rows, so the next night must make all their acts again."""
        self.unfinished -= rows
        self.perhaps_unfinished -= rows


class _JobAudit:
    """One job on one night."""

    def __init__(self, audit: Audit, night: Night, job: Job, claims: Claims, made: dict[str, Counter[Act]]) -> None:
        self._audit, self._night, self._job, self._claims = audit, night, job, claims
        self._made = defaultdict(Counter, made)
        self._firing, self._failed = claims.firing, claims.firing.failed
        self._label = f"{job.name} {claims.firing.chain[0]['run']}"
        self._rows = {uid: row for uid, row in night.before.rows.items() if uid.rpartition("-")[0] == job.name}
        self._open = {uid for uid, row in self._rows.items() if row["status"] in (OPEN, PAYABLE)}
        self._payable = {uid for uid in self._open if self._rows[uid]["status"] == PAYABLE}
        self._doubts = {kind: self._listed(kind, name) for kind, name in _LISTS.items()}
        self._sent_after_all = {kind: self._listed(kind, "sent_after_all") for kind in _LISTS}
        self._whole = {uid for uid in self._open - self._failed.keys() if self._is_whole(uid)}

    def run(self) -> None:
        for run in self._firing.restless:
            self._break(RESTLESS, f"{run['job']} {run['run']} is {run['status']}: {run.get('error')}")
        for uid in self._rows.keys() | self._made.keys() - self._job.places.keys():
            self._check_acts(uid, self._course(uid), *self._bounds(uid))
        for uid, place in self._job.places.items():
            self._check_outside(uid, place)
        self._check_failures()
        self._check_counts()
        called = {uid for uid in self._open if self._took(uid, *self._guarded_kinds(uid))}
        unfinished = (called - self._whole).union(*(self._doubts[kind] & self._open for kind in CALLS))
        self._check_notices(unfinished)
        self._add_figures()
        self._audit.unfinished |= unfinished
        if self._firing.abandoned and self._firing.chain[0]["done"] < len(self._whole):
            self._audit.perhaps_unfinished |= called & self._whole

    def _break(self, promise: str, case: str, times: int = 1) -> None:
        self._audit.broken[promise] += [case] * int(times)

    def _listed(self, kind: str, name: str) -> set[str]:
        """The rows that one of `status`'s lists has for this kind. A payable row's only HTTP call is its payout."""
        rows = self._claims.listed(name, _KINDS_IN_LOG[kind] if name == "sent_after_all" else None)
        return rows & self._payable if kind == PAYOUT else rows - self._payable if kind == POST else rows

    def _guarded_kinds(self, uid: str) -> tuple[str, ...]:
        """The calls that leave this row unfinished if it fails. A payment in a with_idempotency block does not."""
        return (TEXT, POST, PAYOUT) if self._job.leaves and self._rows[uid]["keyed"] else CALLS

    def _course(self, uid: str, *, mended: bool = True) -> Course:
        if (row := self._rows.get(uid)) is None:
            return Course([])
        if mended and uid in self._night.mended:
            row = row | {"email": address(uid), "card": GOOD_CARD}
        return unbroken(self._job, row, self._night.before.credits[uid])

    def _is_whole(self, uid: str) -> bool:
        course = self._course(uid)
        return not course.fails and all(act in self._made[uid] for act in course.acts)

    def _took(self, uid: str, *kinds: str) -> bool:
        return any(act.kind in kinds for act in self._made[uid])

    def _listed_kind(self, uid: str, code: str) -> str | None:
        """The kind of the row's effect that `status` lists, if that explains the code with which it failed."""
        kinds = reversed(_IN_DOUBT.get(code, ()))
        return next((kind for kind in kinds if uid in self._doubts[kind] | self._sent_after_all[kind]), None)

    def _bounds(self, uid: str) -> tuple[int, int]:
        """How many of its acts the row must have made, and how many it may have. It may never skip one."""
        course, code = self._course(uid), self._failed.get(uid)
        if uid in self._audit.unfinished or code == _UNFINISHED:
            return 0 if self._firing.abandoned else course.before(*CALLS), course.before(*CALLS)
        if kind := code and self._listed_kind(uid, code):
            place = course.before(kind)
            return place + (uid in self._sent_after_all[kind]), place + 1
        if self._firing.abandoned and code in (None, _TIMED_OUT):
            return 0, len(course.acts)
        return len(course.acts), len(course.acts)

    def _check_outside(self, uid: str, place: str) -> None:
        """A place outside the loops acts and counts once in a firing, whatever its turns, lanes and retries."""
        chain, abandoned = self._firing.chain, self._firing.abandoned
        begun = sum(bool(self._made[row]) for row in self._open if self._rows[row]["status"] == PLACES[place])
        # A cancel may have come before the place or in the midst of it, unless the loop below it has begun.
        was_passed = bool(begun) or not abandoned
        # The handler goes on after a doubt, so a doubt excuses only its own act.
        acts = [act for act in OUTSIDE.acts if act in self._made[uid] or uid not in self._doubts.get(act.kind, ())]
        self._check_acts(uid, Course(acts), len(acts) if was_passed else 0, len(acts))
        if not was_passed <= (counted := sum(run["counts"].get(place, 0) for run in chain)) <= 1:
            self._break(WRONG_COUNTS, f"{self._label} counts {place} {counted} times")
        # A row adds to the total just after its first write, and only a cancel that stood can leave it between the two.
        cut_off = self._job.rows_at_once + list(self._failed.values()).count(_TIMED_OUT) if abandoned else 0
        if not begun - cut_off <= (total := self._night.after.totals[uid]["total"] % STALE_TOTAL) <= begun:
            self._break(WRONG_TOTALS, f"{uid} is {total}, after {begun} rows")
        self._audit.figures["acts made outside the loops"] += self._made[uid].total()

    def _check_acts(self, uid: str, course: Course, least: int, most: int) -> None:
        made, allowed = self._made[uid], course.acts[:most]
        reached = max((place + 1 for place, act in enumerate(allowed) if act in made), default=0)
        for act in allowed[: max(least, reached)]:
            if act not in made:
                self._break(LOST[act.kind], f"{uid}: {act.what}")
        for kind in _LISTS:
            earlier = kind in CALLS and uid in self._audit.unfinished
            self._break(DUPLICATED[kind], uid, earlier + sum(n for act, n in made.items() if act.kind == kind) - 1)
        for act, n in made.items():
            if act.kind == WRITE:
                self._break(DUPLICATED[WRITE], f"{uid}: {act.what}", n - 1)
        if wrong := [f"{act.kind} {act.what}" for act in made if act not in allowed]:
            self._break(WRONG_ROWS, f"{uid}: {', '.join(wrong)}")

    def _check_failures(self) -> None:
        audit, chain = self._audit, self._firing.chain
        for run in chain:
            # A retry follows every run but the last, and must put a fault's damage right unless it is a listed doubt.
            passing = () if run is chain[-1] else _IN_DOUBT
            passing = (*passing, _TIMED_OUT) if passing or self._firing.abandoned else ()
            for uid, code in self._firing.failures(run).items():
                if code == _UNFINISHED:
                    caused = uid in audit.unfinished | audit.perhaps_unfinished
                else:
                    planted = self._course(uid, mended=run is not chain[0]).fails
                    caused = code == planted or code in passing or self._listed_kind(uid, code)
                if not caused:
                    self._break(WRONG_FAILURES, f"{uid}: {code} in {run['run']}")
        if not self._firing.abandoned:
            for uid in self._open - self._failed.keys():
                if code := _UNFINISHED if uid in audit.unfinished else self._course(uid).fails:
                    self._break(WRONG_FAILURES, f"{uid} did not fail with {code}")

    def _check_counts(self) -> None:
        """Each run must count every row that it was given, as done or as failed."""
        given, done_so_far = self._open, 0
        for run in self._firing.chain:
            label, failed = f"{run['job']} {run['run']}", self._firing.failures(run)
            if run["failed"] != len(failed):
                self._break(WRONG_COUNTS, f"{label} counts {run['failed']} failed and lists {len(failed)}")
            if self._firing.abandoned:
                self._check_abandoned(run)
                return
            done = given - failed.keys()
            cents, counted = sum(self._rows[uid]["cents"] for uid in done), run["counts"].get("cents", 0)
            self._break(UNCOUNTED, label, len(done) - run["done"])
            if run["done"] > len(done) or counted != cents:
                self._break(WRONG_COUNTS, f"{label} has {run['done']} done for {counted}, not {len(done)} for {cents}")
            # In a retry, the loops return the totals of the whole firing.
            done_so_far += run["done"]
            if run.get("result") != {"done": done_so_far, "failed": run["failed"]}:
                self._break(WRONG_COUNTS, f"{label} is {run['summary']}, and its loop said {run.get('result')}")
            given = given & failed.keys()

    def _check_abandoned(self, run: Item) -> None:
        """The cancel may have cut off one row on each thread, which is then neither done nor failed."""
        begun = {uid for uid in self._open - self._failed.keys() if self._made[uid]}
        cut_off = len(begun) - int(run["done"])
        self._audit.figures["rows cut off by a cancel that stood"] += max(cut_off, 0)
        self._break(UNCOUNTED, self._label, cut_off - self._job.rows_at_once)
        cents, done = sorted(self._rows[uid]["cents"] for uid in self._whole), int(run["done"])
        if done > len(cents) or not sum(cents[:done]) <= run["counts"].get("cents", 0) <= sum(cents[::-1][:done]):
            self._break(WRONG_COUNTS, f"{self._label} counts {done} done, {run['counts']}, of {len(cents)} whole rows")

    def _check_notices(self, unfinished: set[str]) -> None:
        notices, chain = self._night.notices(self._job.name), self._firing.chain
        stopped = sum(notice.subject.endswith(" stopped") for notice in notices)
        self._break(STOPS_UNTOLD, self._label, self._claims.stops - stopped)
        owing = defaultdict(list)
        for uid in unfinished.union(*self._doubts.values()):
            planted = self._course(uid, mended=False)
            fails_after_a_call = planted.fails and planted.before(*self._guarded_kinds(uid)) < len(planted.acts)
            causes = (*_IN_DOUBT, *([planted.fails] if fails_after_a_call else []))
            first = next((run for run in chain if self._firing.failures(run).get(uid) in causes), chain[0])
            owing[first["run"]].append(uid)
        self._audit.figures["runs that had a doubt or unfinished row to tell"] += len(owing)
        told = [notice.body for notice in notices if _TELLING in notice.body]
        for run, uids in owing.items():
            if not any(run in text for text in told):
                self._break(UNTOLD, f"{run}, for {' '.join(sorted(uids)[:3])}")

    def _add_figures(self) -> None:
        figures = self._audit.figures
        self._audit.failure_codes.update(self._failed.values())
        figures["rows that matched, over both nights"] += len(self._open)
        figures["  counted done"] += sum(int(run["done"]) for run in self._firing.chain)
        figures["  of those, by a retry"] += sum(int(run["done"]) for run in self._firing.chain[1:])
        figures["  still failed"] += len(self._failed)
        for kind, noun in _NOUNS.items():
            figures[f"{noun} made"] += sum(
                n for made in self._made.values() for act, n in made.items() if act.kind == kind
            )
        figures[DOUBTS] += sum(map(len, self._doubts.values()))
        figures["  of which did take effect"] += sum(
            self._took(uid, kind) for kind, uids in self._doubts.items() for uid in uids
        )
        figures["  of which SMS, posts and payouts"] += sum(len(self._doubts[kind]) for kind in (TEXT, POST, PAYOUT))
        figures["doubts settled late"] += sum(map(len, self._sent_after_all.values()))
        figures[KEPT_FROM_PAYING] += sum(code == _UNFINISHED for code in self._failed.values())
        figures[KEPT_FROM_PAYOUT] += sum(self._failed.get(uid) == _UNFINISHED for uid in self._payable)
