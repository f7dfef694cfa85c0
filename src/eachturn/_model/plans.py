"""What people are told of a plan. No I/O."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from eachturn._model.encoding.codec import from_json, without_exact_copy
from eachturn._model.money import money_text
from eachturn._model.run import ACTIVE, FINISHED, Error, Failure, Run
from eachturn._model.tally import LargeRow, SampleEmail, Tally
from eachturn._model.usage import Breach, Usage, figure_text
from eachturn.errors import counted


@dataclass(frozen=True, kw_only=True)
class PlanReport:
    """What a run would do, as far as its plan has got. `plan` is the plan's key, and `status` is as a run's.

    - `summary` says it in a sentence. `is_clear` is true if the plan has finished and passes no limit.
    - `totals` are the rows, emails and money. `usual` is the median of the job's recent runs and `last` the latest
      of them, or None if it has had none.
    - `limits_passed` has a sentence for each limit that the run would reach.
    - `largest` has up to 5 rows for each currency, `failures` the first 100 of the `failed` rows, and `emails` the
      first 3 with different subjects.
    - `unforeseen` has a sentence for each reason why the run may do something else.
    """

    job: str
    plan: str
    status: str
    ended: bool
    finished: bool
    is_clear: bool
    summary: str
    totals: Usage
    usual: Usage | None
    last: Usage | None
    limits_passed: tuple[str, ...]
    largest: tuple[LargeRow, ...]
    failed: int
    failures: tuple[Failure, ...]
    emails: tuple[SampleEmail, ...]
    unforeseen: tuple[str, ...]
    warnings: tuple[str, ...]
    error: Error | None
    # How far the present step is, if its size is known.
    percent: int | None
    params: Any
    org: str | None
    rows: tuple[str, ...]
    window_start: datetime
    started_at: datetime
    code_version: str | None


def breaches(plan: Run) -> list[Breach]:
    """The limits that a run with the plan's totals would reach. A canary is a planned pause, and so is left out."""
    bounds, used = plan.bounds, (plan.tally or Tally()).used_in_period
    of_firing = [one for one in bounds.breaches(Usage(), plan.usage) if one.per == "firing" and one.limit != "canary"]
    return of_firing + [one for one in bounds.breaches(used, plan.usage) if one.per != "firing"]


def plan_report(plan: Run) -> PlanReport:
    tally, is_finished = plan.tally or Tally(), plan.status in FINISHED
    passed = [_in_words(breach) for breach in breaches(plan)]
    if tally.over_row_limit:
        passed.append(f"{counted(tally.over_row_limit, 'row')} would pass the limit on money for one row, and fail.")
    return PlanReport(
        job=plan.job,
        plan=plan.run,
        status=plan.status.value,
        ended=plan.status not in ACTIVE,
        finished=is_finished,
        is_clear=is_finished and not passed,
        summary=_summary(plan, tally),
        totals=plan.usage,
        usual=plan.usual,
        last=tally.last,
        limits_passed=tuple(passed),
        largest=tally.largest,
        failed=plan.failed,
        failures=plan.failures,
        emails=tally.emails,
        unforeseen=(*tally.unforeseen, *_unforeseen(plan)),
        warnings=plan.warnings,
        error=plan.error,
        percent=(plan.progress or {}).get("percent"),
        params=without_exact_copy(from_json(plan.data)),
        org=plan.org,
        rows=plan.only.rows,
        window_start=plan.window_start,
        started_at=plan.created_at,
        code_version=plan.code_version,
    )


def _summary(plan: Run, tally: Tally) -> str:
    totals, usual, acts = plan.usage, plan.usual, []

    def usually(figure: str) -> str:
        if usual is None:
            return ""
        return f" (usually {_bare(usual[figure], figure)})"

    if totals.emails or (usual and usual.emails):
        acts.append(f"email {totals.emails:,} {'person' if totals.emails == 1 else 'people'}{usually('emails')}")
    if currencies := sorted({*totals.money, *(usual.money if usual else ())}):
        acts.append("charge " + " and ".join(money_text(totals[one], one) + usually(one) for one in currencies))
    said = [f"would {' and '.join(acts)}" if acts else f"would handle {counted(totals.rows, 'row')}{usually('rows')}"]
    if not acts:
        said[0] += ", and email and charge nobody"
    for currency in sorted(totals.money):
        if top := next((one for one in tally.largest if one.currency == currency), None):
            amount = _bare(top.amount, currency) if len(currencies) == 1 else money_text(top.amount, currency)
            said.append(f"the largest is {amount}, for {'row ' * (top.batch_of is None)}{top.label}")
    if plan.failed:
        said.append(f"{counted(plan.failed, 'row')} would fail")
    return "; ".join(said)


def _bare(n: int, figure: str) -> str:
    """An amount without its unit."""
    return figure_text(figure, n).rpartition(" ")[0]


def _in_words(breach: Breach) -> str:
    would, most = figure_text(breach.figure, breach.least), figure_text(breach.figure, breach.value)
    if breach.limit == "growth":
        return f"{would} is too far above the usual figure: the limit on growth allows {most}."
    if used := breach.so_far[breach.figure]:
        would += f", with the {figure_text(breach.figure, used)} that other runs have used,"
    return f"{would} is past the limit of {most} for one {'run' if breach.per == 'firing' else breach.per}."


def _unforeseen(plan: Run) -> list[str]:
    said, limits = [], plan.policy.limits
    if limits and limits.per not in (None, "firing"):
        said.append(
            f"The limits are for a whole {limits.per}, so runs that are under way or come first may use them up."
        )
    if any(one.event == "deployed" for one in plan.history):
        said.append("A new version of the job was deployed during the plan, so two versions made these figures.")
    return said
