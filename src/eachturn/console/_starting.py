"""Run now: the form, the preview, the question and the start."""

from __future__ import annotations

import hashlib
from collections import Counter
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from eachturn._effects.registry import KINDS
from eachturn._model.encoding import values
from eachturn._model.limits import MAX_CHOSEN
from eachturn._model.run import ACTIVE, FINISHED
from eachturn._queries import listing
from eachturn.console._catalogue import followers
from eachturn.console._start_form import StartForm
from eachturn.console._templates import run_path
from eachturn.console._visit import Visit

_LIMITS = (10, 25, 100)
_OWN_SECTIONS = ("emails", "stripe_calls", "writes")


def form_page(visit: Visit, job: str) -> Response:
    return _form(visit, StartForm(visit, job))


def _form(visit: Visit, form: StartForm) -> Response:
    return visit.render("start.html", status=422 if form.errors else 200, job=form.job, form=form)


def preview(visit: Visit, job: str) -> Response:
    form = StartForm(visit, job)
    if visit.is_from_elsewhere or not form.is_valid():
        return _form(visit, form)
    limit = next((one for one in _LIMITS if str(one) == visit.query.get("limit")), _LIMITS[0])
    limit = max(limit, len(form.rows))
    answer = visit.client.try_job(job, form.params, org=form.org, rows=form.rows or None, limit=limit)
    is_whole = answer["status"] in FINISHED and all(one["done"] + one["failed"] < limit for one in answer["steps"])
    more = None if is_whole or form.rows else next((one for one in _LIMITS if one > limit), None)
    return visit.render("preview.html", job=job, form=form, is_whole=is_whole, more=more, **previewed(answer))


def previewed(answer: dict[str, Any]) -> dict[str, Any]:
    """A dry try's answer, with what `previewed.html` needs beside it."""
    totals: Counter[tuple[str, str]] = Counter()
    amounts = [values.amount_of(call["params"]) for call in answer["stripe_calls"]]
    for call, amount in zip(answer["stripe_calls"], amounts, strict=True):
        if amount:
            totals[call["path"], amount[1]] += amount[0]
    # A whole refund, for one, names no amount.
    unpriced = Counter(call["path"] for call, amount in zip(answer["stripe_calls"], amounts, strict=True) if not amount)
    others = [(kind.noun, answer.get(kind.try_list)) for kind in KINDS if kind.try_list not in _OWN_SECTIONS]
    rows = dict.fromkeys(one.get("row") for kind in KINDS for one in answer.get(kind.try_list, ()))
    return {
        "answer": answer,
        "amounts": [amount and values.in_words(*amount) for amount in amounts],
        "totals": [
            (path, values.in_words(total, unit), unpriced.pop(path, 0)) for (path, unit), total in totals.items()
        ],
        "others": [(noun, calls) for noun, calls in others if calls],
        "uids": [uid for uid in rows if uid][:MAX_CHOSEN],
    }


def start(visit: Visit, job: str) -> Response:
    form = StartForm(visit, job)
    if not form.is_valid():
        return _form(visit, form)
    if "some" in visit.given and not form.rows:
        raise HTTPException(400, "No row was ticked, so nothing was started. Go back, and tick at least one.")
    if visit.is_asking:
        return _ask(visit, form)
    # The engine starts one run for a key, whichever process is sent the form, and however often.
    key = "console-" + hashlib.sha256(repr((visit.by, visit.form.multi_items())).encode()).hexdigest()
    run = visit.client.start(
        job, form.params, org=form.org, rows=form.rows or None, key=key, by=visit.by, why=visit.why
    )
    return visit.redirect(run_path(job, run.run))


def _ask(visit: Visit, form: StartForm) -> Response:
    earlier, _ = listing.runs(visit.runtime, form.job, org=form.org)
    whole = (one for one in earlier if one.org == form.org and not (one.parent or one.only))
    met = visit.query.get("met", "")
    return visit.render(
        "start_question.html",
        job=form.job,
        form=form,
        last=next((one for one in whole if one.status in FINISHED), None),
        unfinished=next((one for one in earlier if one.status in ACTIVE and one.has_begun), None),
        previewed=int(met) if met.isdecimal() and len(met) < 10 else None,
        followers=[] if form.rows else followers(visit, form.job),
    )
