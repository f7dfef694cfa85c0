"""Run now: the form, its preview, the confirmation and the start.

The first of these pages puts a random `ticket` in its address, and the later ones carry it on. The start's key is made
from it, so Back, a reload or a second click comes to the same key, and leads to the run that it has started.
"""

import hashlib
import json
import re
import secrets
from collections import Counter
from datetime import date, datetime, time
from typing import Any
from urllib.parse import urlencode

from starlette.responses import Response

from eachturn import StartReview
from eachturn._model.encoding.codec import to_json
from eachturn._model.limits import MAX_CHOSEN
from eachturn._model.money import amount_of, money_text
from eachturn._model.params import Field, fields_of, from_text, spelled
from eachturn.console._jobs import followers
from eachturn.console._request import Visit
from eachturn.console._templates import job_path, run_path
from eachturn.errors import InvalidParams, NoAnswer, Refused

_OWN_FIELDS = ("data", "org", "rows", "ticket")
_TYPES = {"int": "a whole number", "float": "a decimal number", "str": "text", "bool": "true or false"}
_MOMENTS: dict[str, tuple[type[date | time], str]] = {
    "date": (date, "a date, such as 2026-12-25"),
    "date-time": (datetime, "a date and time, such as 2026-12-25T09:00:00Z"),
    "time": (time, "a time of day, such as 09:00:00"),
}


def _plain(fault: str) -> str:
    """Puts the names of types, which are in backquotes, into words that need no Python."""
    return re.sub(r"`([^`]*)`", lambda name: _TYPES.get(name[1], name[1]), fault)


class StartForm:
    """`errors` are by field name. The one under "" is about the whole form."""

    def __init__(self, visit: Visit, job: str) -> None:
        self._visit, self.job = visit, job
        self.described = visit.client.describe(job)
        schema = self.described.params
        self.fields = None if schema is None else {f"p.{field.name}": field for field in fields_of(schema)}
        names = *(self.fields or ()), *_OWN_FIELDS
        self.typed: dict[str, Any] = {name: text for name in names if (text := visit.given.get(name))}
        self.errors: dict[str, str] = {}
        self.params: Any = None
        self.org = visit.org
        # A ticked row is taken as it is, since "ann " and "ann" are two customers. Typed ones are a line each.
        ticked = visit.given.getlist("row")
        lines = [line.strip() for line in visit.given.get("rows", "").splitlines()]
        self.rows = list(dict.fromkeys(filter(None, [*ticked, *lines])))
        self.typed |= {"row": ticked} if ticked else {}

    @property
    def key(self) -> str:
        """The engine starts one run for a key, whichever process is sent the form, and however often."""
        ticket = self.typed.get("ticket") or self._visit.form.get("once") or secrets.token_hex()
        asked = repr((ticket, self.params, self.org, sorted(self.rows)))
        return "console-" + hashlib.sha256(asked.encode()).hexdigest()

    def is_valid(self) -> bool:
        """Parses the values, and has the deployed function check them as it would for a start."""
        try:
            self.org = self._visit.chosen_org
        except Refused as error:
            self.errors["org"] = str(error)
        if len(self.rows) > MAX_CHOSEN:
            self.errors["rows"] = f"That is {len(self.rows):,} rows. Name up to {MAX_CHOSEN}, or none for all of them."
        self.params = self._untyped() if self.fields is None else self._typed(self.fields)
        if self.params is not None:
            try:
                self._visit.client.describe(self.job, self.params)
            except InvalidParams as error:
                self._place(error)
            except Refused as error:
                self.errors[""] = error.reason
        return not self.errors

    def _untyped(self) -> Any:
        try:
            return from_text(text) if (text := self.typed.get("data", "").strip()) else None
        except ValueError as error:
            self.errors["data"] = f"""This is not JSON: {error}. Write it as in {{"days": 7}}."""
            return None

    def _typed(self, fields: dict[str, Field]) -> dict[str, Any]:
        params: dict[str, Any] = {}
        for name, field in fields.items():
            place = params
            for part in field.path[:-1]:
                place = place.setdefault(part, {})
            if text := self.typed.get(name):
                try:
                    place[field.path[-1]] = field.value(text)
                except ValueError as error:
                    self.errors[name] = f"This is not JSON: {error}."
            elif field.is_required:
                self.errors[name] = "This is required."
        return params

    def _place(self, error: InvalidParams) -> None:
        """Puts each fault beside its field. If no field is at fault, the reason goes above the form."""
        for place, fault in error.faults.items():
            at_fault = (name for name in self.fields or () if re.match(rf"{re.escape(name)}($|[.\[])", f"p.{place}"))
            if name := next(at_fault, None):
                self.errors.setdefault(name, self._in_words(name, fault))
        if not any(name not in ("org", "rows") for name in self.errors):
            self.errors[""] = error.reason

    def _in_words(self, name: str, fault: str) -> str:
        """A date that cannot be read gets an example, in place of the parser's own message."""
        field = (self.fields or {})[name]
        if field.form in _MOMENTS and not field.is_list:
            kind, example = _MOMENTS[field.form]
            try:
                kind.fromisoformat(self.typed.get(name, ""))
            except ValueError:
                return f"Give {example}."
        return _plain(fault)


_FINISHED = ("completed", "partial")
_LIMITS = (10, 25, 100)
_OWN_SECTIONS = ("emails", "stripe_calls", "writes")


def form_page(visit: Visit, job: str) -> Response:
    form = StartForm(visit, job)
    return _begin(visit, form) or _form(visit, form)


def _begin(visit: Visit, form: StartForm) -> Response | None:
    """On the first page, redirects to an address with a new ticket. An empty form gets the schedule's parameters."""
    if "ticket" in form.typed or not visit.is_asking:
        return None
    query = {name: visit.query.getlist(name) for name in visit.query} | {"ticket": [secrets.token_urlsafe(9)]}
    path, notice = visit.path, None
    if not any(name == "data" or name.startswith("p.") for name in visit.query):
        scheduled = _scheduled_params(visit, form)
        if scheduled is None or len(scheduled) > 1:
            path = f"{job_path(form.job)}/new"
            why = "cannot be read" if scheduled is None else "have different parameters"
            notice = f"The schedules of this job {why}, so no parameters have been filled in."
        elif scheduled and scheduled[0] is not None:
            query |= {name: [text] for name, text in _as_typed(scheduled[0], form.fields).items()}
            notice = "The parameters are those of the schedule."
    return visit.redirect(f"{path}?{urlencode(query, doseq=True)}", notice=notice)


def _scheduled_params(visit: Visit, form: StartForm) -> list[Any] | None:
    """The different parameters of the organisation's schedules, or else of the job's. None if they cannot be read."""
    schedules = visit.client.schedules
    try:
        org = visit.chosen_org
        own = schedules.list(form.job, org=org) if org else []
        found = own or [one for one in schedules.list(form.job) if one.org is None]
    except (NoAnswer, Refused):
        return None
    return list({json.dumps(one.params, sort_keys=True, default=str): one.params for one in found}.values())


def _as_typed(params: Any, fields: dict[str, Field] | None) -> dict[str, str]:
    """The text of each form field that would give these parameters."""
    if fields is None:
        return {"data": to_json(params)}
    typed = {}
    for name, field in fields.items():
        value = params
        try:
            for part in field.path:
                value = value[part]
        except (KeyError, TypeError):
            continue
        if field.is_list and isinstance(value, list):
            typed[name] = "\n".join(map(spelled, value))
        else:
            typed[name] = to_json(value) if field.form == "json" else spelled(value)
    return typed


def _form(visit: Visit, form: StartForm) -> Response:
    return visit.render("start.html", status=422 if form.errors else 200, job=form.job, form=form)


def preview(visit: Visit, job: str) -> Response:
    form = StartForm(visit, job)
    if begun := _begin(visit, form):
        return begun
    if visit.is_from_elsewhere or not form.is_valid():
        return _form(visit, form)
    limit = next((one for one in _LIMITS if str(one) == visit.query.get("limit")), _LIMITS[0])
    # One more than the named rows, so that meeting them all does not read as being cut short.
    limit = max(limit, len(form.rows) + 1)
    answer = visit.client.try_job(job, form.params, org=form.org, rows=form.rows or None, limit=limit)
    is_whole, is_cut = not answer["unseen"], any(one["done"] + one["failed"] >= limit for one in answer["steps"])
    more = next((one for one in _LIMITS if one > limit), None) if is_cut and not form.rows else None
    return visit.render("preview.html", job=job, form=form, is_whole=is_whole, more=more, **previewed(answer))


def previewed(answer: dict[str, Any]) -> dict[str, Any]:
    """A dry try's answer, with what `previewed.html` needs beside it."""
    totals: Counter[tuple[str, str]] = Counter()
    amounts = [amount_of(call["params"]) for call in answer["stripe_calls"]]
    for call, amount in zip(answer["stripe_calls"], amounts, strict=True):
        if amount:
            totals[call["path"], amount[1]] += amount[0]
    # Some calls name no amount, such as a full refund.
    unpriced = Counter(call["path"] for call, amount in zip(answer["stripe_calls"], amounts, strict=True) if not amount)
    others = [(noun, answer.get(name)) for name, noun in answer["nouns"].items() if name not in _OWN_SECTIONS]
    rows = dict.fromkeys(one.get("row") for name in answer["nouns"] for one in answer.get(name, ()))
    return {
        "answer": answer,
        "amounts": [amount and money_text(*amount) for amount in amounts],
        "totals": [(path, money_text(total, unit), unpriced.pop(path, 0)) for (path, unit), total in totals.items()],
        "others": [(noun, calls) for noun, calls in others if calls],
        "uids": [uid for uid in rows if uid][:MAX_CHOSEN],
    }


def start(visit: Visit, job: str) -> Response:
    form = StartForm(visit, job)
    if begun := _begin(visit, form):
        return begun
    if not form.is_valid():
        return _form(visit, form)
    if "some" in visit.given and not form.rows:
        reason = "No row was ticked, so nothing was started. Tick at least one, below."
        return visit.turn_back(f"{job_path(job)}/preview", reason, **form.typed)
    which: dict[str, Any] = {"org": form.org, "rows": form.rows or None, "key": form.key}
    review = visit.client.review_start(job, form.params, **which)
    if review.started:
        notice = "That run has already been started, and this is it. To start another, open the job and press Run now."
        return visit.turn_back(run_path(job, review.started.run), notice)
    # Ask again if a run that the question did not name has covered these rows meanwhile.
    if visit.is_asking or (review.same_rows and review.same_rows.run != visit.form.get("after")):
        return _ask(visit, form, review)
    run = visit.client.start(job, form.params, **which, by=visit.by, why=visit.why)
    return visit.redirect(run_path(job, run.run))


def _ask(visit: Visit, form: StartForm, review: StartReview) -> Response:
    earlier = visit.client.runs_page(form.job, org=form.org).items
    whole = (one for one in earlier if one.org == form.org and not (one.parent or one.only))
    met = visit.query.get("met", "")
    return visit.render(
        "start_question.html",
        job=form.job,
        form=form,
        last=next((one for one in whole if one.status in _FINISHED), None),
        unfinished=next((one for one in earlier if one.begun and not one.ended), None),
        status=200 if visit.is_asking else 409,
        same_rows=review.same_rows,
        previewed=int(met) if met.isdecimal() and len(met) < 10 else None,
        followers=[] if form.rows else followers(visit, form.job),
    )
