"""What the stack's function and its schedules say of the jobs."""

from __future__ import annotations

import time
from collections.abc import Collection
from typing import Any, NamedTuple

from eachturn._client.connection import check_names
from eachturn._queries import listing
from eachturn.console._visit import Visit
from eachturn.errors import NoAnswer, Refused

_KEPT_SECONDS = 60


class Catalogue(NamedTuple):
    """`note` says why the function was not heard from: a reader's credentials may not invoke it."""

    described: dict[str, dict[str, Any]]
    note: str | None
    read_at: float


def catalogue(visit: Visit) -> Catalogue:
    """Each page asks the function afresh, and its live updates once a minute."""
    state = visit.request.app.state
    kept: Catalogue | None = getattr(state, "catalogue", None)
    if kept and visit.is_update and 0 <= time.time() - kept.read_at < _KEPT_SECONDS:
        return kept
    try:
        kept = Catalogue({one["job"]: one for one in visit.connection.send("describe")["jobs"]}, None, time.time())
    except (NoAnswer, Refused) as error:
        kept = Catalogue({}, f"Descriptions, and jobs that have never run, are not shown. {error}", time.time())
    state.catalogue = kept
    return kept


def followers(visit: Visit, job: str) -> list[str]:
    """The jobs that run when one of this job's firings completes."""
    return [name for name, described in catalogue(visit).described.items() if job in described["after"]]


def schedules(
    visit: Visit, jobs: Collection[str], known: Collection[str], org: str | None, *, of_orgs: int = 0
) -> tuple[listing.Scheduled, str | None]:
    """Returns the jobs' schedules, or why they cannot be listed."""
    try:
        group = visit.connection.outputs("ScheduleGroup", older="has no schedules that can be listed")["ScheduleGroup"]
    except Refused as error:
        return listing.Scheduled([], {}), str(error)
    return listing.schedules(visit.runtime, group, jobs, org, known=known, of_orgs=of_orgs), None


def chosen_org(visit: Visit) -> str | None:
    """The organisation that the user is held to, or else the one that they ask for."""
    org = visit.org or visit.given.get("org", "").strip() or None
    check_names(org=org)
    return org
