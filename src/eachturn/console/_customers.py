"""Find, and what is unsettled: the pages that are about customers, whatever the job."""

from __future__ import annotations

from starlette.responses import Response

from eachturn._client.connection import check_names
from eachturn._queries import effect_details, listing, overview
from eachturn.console._templates import run_path
from eachturn.console._visit import Visit
from eachturn.errors import Refused

_FOUND, _MOST_FOUND = 50, 500


def find(visit: Visit) -> Response:
    typed, limit = visit.query.get("q", ""), _MOST_FOUND if "older" in visit.query else _FOUND
    term, findings = "", None
    # A pasted term often has a space at its end, but so may a row's uid.
    for term in dict.fromkeys([typed, typed.strip()] if typed.strip() else []):
        if (findings := visit.client.find(term, org=visit.org, limit=limit)).found:
            break
    return visit.render(
        "find.html",
        term=term,
        found=effect_details.of_findings(visit.runtime, findings.found) if findings else [],
        has_more=bool(findings and findings.truncated),
    )


def unsettled(visit: Visit) -> Response:
    job, after = visit.query.get("job"), visit.query.get("after", "")
    if job:
        check_names(job=job)
    jobs, following = listing.page_of([job] if job else overview.job_names(visit.runtime), after)
    doubts, has_more = effect_details.unsettled(visit.runtime, jobs, visit.org)
    return visit.render("unsettled.html", job=job, after=after, doubts=doubts, has_more=has_more, following=following)


def settle(visit: Visit, job: str, kind: str, key: str) -> Response:
    run = visit.given.get("run") or None
    check_names(job=job, run=run)
    doubt, errors = effect_details.doubt(visit.runtime, job, run, kind, key, visit.org), {}
    answer, made = visit.form.get("happened"), visit.form.get("id", "").strip()
    if not visit.is_asking and answer not in ("yes", "no"):
        errors["happened"] = "Say whether it happened."
    elif not visit.is_asking:
        happened = answer == "yes"
        try:
            said = visit.client.settle(
                job,
                run,
                org=visit.org,
                key=key,
                happened=happened,
                id=(happened and made) or None,
                by=visit.by,
                why=visit.why,
            )
        except Refused as error:
            is_about_id = error.code == "NOT_THAT_CALL" or "`id`" in error.reason
            errors["id" if is_about_id and doubt.settles_by_id else ""] = error.reason
        else:
            notice = f"Settled as {'made' if happened else 'not made'}. "
            notice += said.next.replace("Send retry_failed", "Retry the failed rows")
            return visit.redirect(run_path(job, said.run) if said.run else "/unsettled", notice=notice)
    return visit.render("settle.html", status=422 if errors else 200, doubt=doubt, errors=errors)
