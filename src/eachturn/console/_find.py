"""Find and Needs checking: the pages that are about customers, whatever the job."""

from starlette.responses import Response

from eachturn import Finding
from eachturn.console._jobs import JOBS_A_PAGE
from eachturn.console._request import Visit
from eachturn.console._templates import run_path
from eachturn.errors import Refused

_FOUND, _MOST_FOUND = 50, 500
_DOUBTS_SHOWN = 25
_RELEASED = "Released. The next run that finds this row will charge or call for it again."


def find(visit: Visit) -> Response:
    typed, limit = visit.query.get("q", ""), _MOST_FOUND if "older" in visit.query else _FOUND
    term, findings = "", None
    # A pasted term often has a space at its end, but so may a row's uid.
    for term in dict.fromkeys([typed, typed.strip()] if typed.strip() else []):
        if (findings := visit.client.find(term, org=visit.org, limit=limit)).found:
            break
    return visit.render("find.html", term=term, story=findings)


def unsettled(visit: Visit) -> Response:
    job, after = visit.query.get("job"), visit.query.get("after", "")
    later = [name for name in ([job] if job else visit.client.job_names()) if name > after]
    doubts = visit.client.unsettled(later[:JOBS_A_PAGE], org=visit.org, limit=_DOUBTS_SHOWN + 1)
    return visit.render(
        "unsettled.html",
        job=job,
        after=after,
        doubts=doubts[:_DOUBTS_SHOWN],
        waiting=[] if after else visit.client.awaiting_approval(job or None, org=visit.org)[:_DOUBTS_SHOWN],
        has_more=len(doubts) > _DOUBTS_SHOWN,
        following=later[JOBS_A_PAGE - 1] if len(later) > JOBS_A_PAGE else None,
    )


def settle(visit: Visit, job: str, kind: str, key: str) -> Response:
    run = visit.given.get("run") or None
    doubt, errors = visit.client.get_unsettled(job, run, kind=kind, key=key, org=visit.org), {}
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
                by=visit.by,
                why=visit.why,
            )
        except Refused as error:
            # The id is the only field that reaches the function as it was typed.
            is_about_id = error.code == "NOT_THAT_CALL" or (error.code == "BAD_EVENT" and happened and made)
            errors["id" if is_about_id and doubt.settles_by_id else ""] = error.reason
        else:
            notice = _RELEASED if said.released else _confirmed(doubt, visit.by, happened=happened)
            return visit.redirect(run_path(job, said.run) if said.run else "/unsettled", notice=notice)
    return visit.render("settle.html", status=422 if errors else 200, doubt=doubt, errors=errors)


def _confirmed(doubt: Finding, by: str | None, *, happened: bool) -> str:
    done = "sent" if doubt.kind == "email" else "done"
    said = f"Confirmed as {'not ' * (not happened)}{done}, by {by}. Retry the failed rows, or resume a stopped run."
    if not happened:
        return f"{said} It will then be {done}."
    return f"{said} It will not be {done} again."
