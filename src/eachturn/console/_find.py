"""Find and Needs checking: the pages that are about customers, whatever the job."""

from dataclasses import replace
from typing import Any

from starlette.responses import Response

from eachturn import Finding
from eachturn._model.limits import MAX_FOUND
from eachturn.console._jobs import JOBS_A_PAGE
from eachturn.console._paging import by_number, by_reading
from eachturn.console._request import Visit
from eachturn.console._templates import run_path
from eachturn.errors import Refused

# The Stripe paths that take money from a customer, unlike a refund or a transfer.
_CHARGES = ("/v1/payment_intents", "/v1/charges", "/v1/invoices", "/v1/subscriptions")
# Needs checking reads at least this many to give its total. No stored count has it, since each must be checked.
_COUNTED = 200


def find(visit: Visit) -> Response:
    typed = visit.query.get("q", "")
    term, findings = "", None
    # A pasted term often has a space at its end, but so may a row's uid.
    for term in dict.fromkeys([typed, typed.strip()] if typed.strip() else []):
        if (findings := visit.client.find(term, org=visit.org, limit=MAX_FOUND)).found:
            break
    # Every page reads the whole story, so that its totals and warnings are the same on each.
    paged = findings and replace(by_number(visit, findings.found), is_cut=findings.truncated)
    return visit.render("find.html", term=term, story=findings, paged=paged)


def unsettled(visit: Visit) -> Response:
    job, after = visit.query.get("job"), visit.query.get("after", "")
    later = [name for name in ([job] if job else visit.client.job_names()) if name > after]

    def read(limit: int) -> tuple[list[Finding], bool]:
        limit = max(limit, _COUNTED)
        doubts = visit.client.unsettled(later[:JOBS_A_PAGE], org=visit.org, limit=limit + 1)
        return doubts[:limit], len(doubts) > limit

    return visit.render(
        "unsettled.html",
        job=job,
        after=after,
        paged=by_reading(visit, read),
        waiting=[] if after else visit.client.awaiting_approval(job or None, org=visit.org),
        following=later[JOBS_A_PAGE - 1] if len(later) > JOBS_A_PAGE else None,
    )


def settle(visit: Visit, job: str, kind: str, key: str) -> Response:
    run = visit.given.get("run") or None
    try:
        doubt, errors = visit.client.get_unsettled(job, run, kind=kind, key=key, org=visit.org), {}
    except Refused as error:
        if error.code != "NOTHING_TO_SETTLE" or run is None:
            raise
        notice = "Nothing was done. That no longer needs checking: someone has answered it, or a retry has finished it."
        return visit.turn_back(run_path(job, run), notice)
    # This keeps a form with a mistake from being shown again for a later attempt. `settle` makes the final check.
    if not visit.is_asking and visit.form.get("made_at") != doubt.at.isoformat():
        return _tried_again(visit, run)
    words = _words_for(doubt)
    answer, made = visit.form.get("happened"), visit.form.get("id", "").strip()
    if not visit.is_asking and answer not in ("yes", "no", "release"):
        errors["happened"] = "Say whether it happened."
    elif not visit.is_asking:
        happened = answer == "yes"
        try:
            said = visit.client.settle(
                job,
                run,
                org=visit.org,
                key=key,
                happened=None if answer == "release" else happened,
                release=answer == "release",
                id=(happened and made) or None,
                made_at=doubt.at,
                by=visit.by,
                why=visit.why,
            )
        except Refused as error:
            if error.code == "TRIED_AGAIN":
                return _tried_again(visit, run)
            # The id is the only field that reaches the function as it was typed.
            is_about_id = error.code == "NOT_THAT_CALL" or (error.code == "BAD_EVENT" and happened and made)
            errors["id" if is_about_id and doubt.settles_by_id else ""] = error.reason
        else:
            released = f"Released. The next run that finds this row will {words['again']}."
            notice = released if said.released else _confirmed(doubt, visit.by, happened=happened)
            return visit.redirect(run_path(job, said.run) if said.run else "/unsettled", notice=notice)
    return visit.render("settle.html", status=422 if errors else 200, doubt=doubt, errors=errors, **words)


def _tried_again(visit: Visit, run: str | None) -> Response:
    reason = "Nothing was done. It has been tried again since you were asked. Check this attempt too."
    return visit.turn_back(visit.path, reason, run=run)


def _words_for(doubt: Finding) -> dict[str, Any]:
    """How to say that this email, charge or other call is repeated, and that it is not."""
    if doubt.kind == "email":
        return {"is_charge": False, "again": "send it again", "never_again": "This email will not be sent again"}
    if doubt.service == "Stripe" and any(path in doubt.what for path in _CHARGES):
        return {
            "is_charge": True,
            "again": "charge them again",
            "never_again": "This customer will not be charged again",
        }
    return {"is_charge": False, "again": "make this call again", "never_again": "This call will not be made again"}


def _confirmed(doubt: Finding, by: str | None, *, happened: bool) -> str:
    done = "sent" if doubt.kind == "email" else "done"
    said = f"Confirmed as {'not ' * (not happened)}{done}, by {by}. Retry the failed rows, or resume a stopped run."
    if not happened:
        return f"{said} It will then be {done}."
    return f"{said} {_words_for(doubt)['never_again']}."
