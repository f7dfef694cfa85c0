"""The missed-firing scan: finds the times at which a schedule should have fired and no run was started."""

from collections import defaultdict
from datetime import UTC, datetime, timedelta
from itertools import islice

from msgspec.structs import replace

from eachturn._maintenance import notices
from eachturn._model.encoding.codec import to_json
from eachturn._model.entries import MissedFiring, MissedFirings, MissedFiringScan
from eachturn._model.firings import Definition, fire_event, firings, without_the_stack
from eachturn._model.run import INDEX_LAG, Trigger, run_key
from eachturn._model.starts import firing_key, new_run
from eachturn._model.summaries import ScheduleCopy
from eachturn._queries.lookup import still_missed
from eachturn._queries.overview import is_for
from eachturn._store import starts
from eachturn._store.aws_errors import AWS_ERRORS, aws_code
from eachturn._store.runtime import Runtime
from eachturn.errors import check_names

# Scheduler and Lambda both retry, so a firing may be minutes late and still come.
GRACE = timedelta(minutes=15)
_PAGE = 100
_FIRINGS_OF_ONE = 20
_KEPT = 1_000


def scan(runtime: Runtime, until: float) -> bool:
    """Scans one page of schedules. Returns False after an AWS error, which must not fail the rest of the sweep."""
    try:
        _scan_page(runtime, until)
    except AWS_ERRORS as error:
        runtime.log.error("patrol.failed", code=aws_code(error))
        return False
    return True


def _scan_page(runtime: Runtime, until: float) -> None:
    """Continues the scan that is in progress, or begins a new one every quarter of an hour."""
    log, group, now = runtime.stores.log, runtime.settings.schedule_group, runtime.now()
    if not group:
        return
    if (last := log.last_scan()) is None:
        log.save_scan(MissedFiringScan(since=now - GRACE, until=now - GRACE))
        return
    if last.page is None and now - GRACE < last.until + GRACE:
        return
    period = last if last.page else MissedFiringScan(since=last.until, until=now - GRACE)
    scheduler, missed = runtime.client("scheduler"), defaultdict(list)
    definitions = []
    try:
        page = {"NextToken": period.page} if period.page else {}
        listed = scheduler.list_schedules(GroupName=group, State="ENABLED", MaxResults=_PAGE, **page)
    except scheduler.exceptions.ValidationException:
        # The page's token has expired, so leave this period to the next scan.
        log.save_scan(MissedFiringScan(since=period.since, until=period.since))
        return
    for one in listed["Schedules"]:
        if runtime.clock() >= until:
            return
        try:
            definition = scheduler.get_schedule(GroupName=group, Name=one["Name"])
            if (event := fire_event(definition)) and (time := _first_missed(runtime, definition, period)):
                missed[event["job"]].append(MissedFiring(without_the_stack(one["Name"]), event.get("org"), time))
            definitions.append(definition)
        except scheduler.exceptions.ResourceNotFoundException:
            continue
        except AWS_ERRORS:
            raise
        except Exception as error:
            # The fault is this schedule's, and would recur at every scan, so the others are checked without it.
            runtime.log.error("schedule.unchecked", schedule=one["Name"], code=type(error).__name__)
    # Try every job's notice, even if one fails. The page is scanned again until all have been sent.
    if all([_tell(runtime, job, found) for job, found in missed.items()]):  # noqa: C419
        log.save_scan(replace(period, page=listed.get("NextToken")))
    _copy_for_listings(runtime, definitions)


def _copy_for_listings(runtime: Runtime, definitions: list[Definition]) -> None:
    """Stores the schedules that are for no organisation, so that `jobs` need not read each one."""
    store, now = runtime.stores.summaries, runtime.now()
    # A schedule that has only just changed could change again and keep its time of change, so it is not copied yet.
    wanted = [one for one in definitions if is_for(one["Name"], None) and one["LastModificationDate"] < now - INDEX_LAG]
    stored = store.schedules() if wanted else {}
    new = (one for one in wanted if not ((copy := stored.get(one["Name"])) and copy.matches(one)))
    store.save_schedules(ScheduleCopy.of(one, now) for one in new)


def _first_missed(runtime: Runtime, definition: Definition, period: MissedFiringScan) -> datetime | None:
    event, expression = fire_event(definition) or {}, definition["ScheduleExpression"]
    job, org, changed = event["job"], event.get("org"), definition["LastModificationDate"]
    check_names(job=job, org=org)
    start, zone = definition.get("StartDate"), definition.get("ScheduleExpressionTimezone") or "UTC"
    times = firings(
        expression,
        zone,
        # Scheduler keeps no earlier versions, so firings before the schedule's last change cannot be checked.
        after=max(period.since, changed),
        until=min(period.until, definition.get("EndDate") or period.until),
        start=start or changed,
    )
    data = None if event.get("data") is None else to_json(event["data"])
    for time in (one.astimezone(UTC) for one in islice(times, _FIRINGS_OF_ONE)):
        wanted = new_run(Trigger.SCHEDULE, time, time, job=job, handler=event.get("handler"), data=data, org=org)
        if expression.startswith("rate("):
            # A rate's times are known only roughly, so any firing in its last interval will do.
            interval = next(firings(expression, "UTC", after=time, start=time)) - time
            has_run = not still_missed(runtime, job, MissedFiring("", org, time - interval), wanted)
        else:
            at_that_time = runtime.stores.runs.starting_with(job, firing_key(time, org))
            has_run = any(run.inputs == wanted.inputs for run in at_that_time)
        if not has_run:
            return time
    return None


def _tell(runtime: Runtime, job: str, found: list[MissedFiring]) -> bool:
    """Tells the owner of each schedule once, until it has fired again. Returns False if that must be tried again."""
    log = runtime.stores.log
    told = {one.schedule: one for one in log.missed(job).firings}
    new = [
        one for one in found if one.schedule not in told or _has_fired_between(runtime, job, told[one.schedule], one)
    ]
    if not new:
        return True
    runtime.log.error("firing.missed", job=job, run=run_key(new[0].time), schedules=len(new))
    # A firing that arrived and was refused has had its own notice.
    refused = log.last_refusal_told(job)
    is_told = refused is not None and refused.at >= min(one.time for one in new) - notices.BETWEEN_REFUSALS
    if not (is_told or notices.send_missed_firings(runtime, job, new)):
        return False
    kept = sorted((told | {one.schedule: one for one in new}).values(), key=lambda one: one.time)
    log.save_missed(job, MissedFirings(firings=tuple(kept[-_KEPT:])))
    return True


def _has_fired_between(runtime: Runtime, job: str, told: MissedFiring, new: MissedFiring) -> bool:
    between = starts.newest_first(runtime, job, told.org, after=run_key(told.time), before=run_key(new.time) + "~")
    return told.time < new.time and any(run.trigger is Trigger.SCHEDULE for run in islice(between, 20))
