"""When a template's schedule fires, and whether Scheduler would accept its cron(), rate() or at() expression."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice, pairwise, takewhile
from zoneinfo import ZoneInfo, available_timezones

from eachturn._deploy.report import did_you_mean
from eachturn._model.cron import to_aws, weekdays_by_name
from eachturn._model.firings import firings, first_meeting


class BadSchedule(Exception):
    """A schedule that cannot work. The message gives the cause and the remedy."""


@dataclass(frozen=True)
class Timing:
    """A schedule's expression and time zone, with its StartDate and EndDate."""

    expression: str
    tz: str
    start: datetime | None = None
    end: datetime | None = None

    def validate(self, now: datetime) -> None:
        """Raises BadSchedule if Scheduler would refuse the schedule, or its cron expression would never fire."""
        if self.tz not in (zones := available_timezones()):
            remedy = "Give an IANA name, such as Europe/London."
            raise BadSchedule(f"{self.tz!r} is no time zone.{did_you_mean(self.tz, zones)} {remedy}")
        match re.split(r"[()]", self.expression):
            case ["cron", text, ""]:
                if not self._has_unknown_times:
                    self._validate_cron(text, now)
            case ["rate", text, ""]:
                if not re.fullmatch(r"[1-9][0-9]{0,4} (minute|hour|day)s?", text):
                    remedy = "Write one like rate(15 minutes)."
                    raise BadSchedule(f"rate({text}) needs 1 to 99999 minutes, hours or days. {remedy}")
            case ["at", text, ""]:
                self._at_time(text)
            case [text] if len(text.split()) in (5, 6):
                self._validate_cron(text, now)
                raise BadSchedule(f"{text!r} needs its wrapper. Write cron({text}).")
            case _:
                examples = "cron(0 9 ? * MON *), rate(1 hour) or at(2027-01-31T09:00:00)"
                raise BadSchedule(f"{self.expression!r} is no schedule. Write one like {examples}.")

    def upcoming(self, count: int, now: datetime) -> list[datetime]:
        """The next firings, in the schedule's zone, if it were deployed now."""
        return list(islice(self._firings_from(_minute_of(now) if self._counts_from_deploy else now, now), count))

    def first_shared(self, other: "Timing", now: datetime) -> datetime | None:
        """The first time at which both schedules fire, in UTC. None if there is none, or if that cannot be known."""
        # A rate with no StartDate can be compared only with another such rate, since one deploy starts both.
        if self._counts_from_deploy != other._counts_from_deploy:
            return None
        return first_meeting(partial(self._first_from, now=now), partial(other._first_from, now=now), now)

    def notes(self, now: datetime) -> Iterator[str]:
        """Yields what may surprise the author of a valid schedule."""
        kind, text, _ = re.split(r"[()]", self.expression)
        if self._counts_from_deploy:
            yield "a rate with no StartDate fires as soon as it is deployed. The times are for a deploy now."
        elif kind == "at" and self._at_time(text) <= now:
            yield f"at({text}) is in the past."
        elif kind == "cron":
            weekday = text.split()[4]
            if self._has_unknown_times:
                yield f"the times of {weekday} cannot be worked out here."
                return
            if (named := weekdays_by_name(weekday)) != weekday:
                yield f"AWS counts weekdays from Sunday, so {weekday} means {named}."
            if self.upcoming(1, now) and (gap := self._next_skipped(now)):
                yield f"{gap:%Y-%m-%d %H:%M} is skipped, as the clocks go forward. To fire that day, use another hour."

    @property
    def _counts_from_deploy(self) -> bool:
        return self.expression.startswith("rate") and self.start is None

    @property
    def _has_unknown_times(self) -> bool:
        """True for a weekday such as L-2, whose firings aws-croniter cannot work out."""
        return re.fullmatch(r"cron\((\S+ +){4}L-[1-7] +\S+\)", self.expression) is not None

    def _firings_from(self, moment: datetime, now: datetime) -> Iterator[datetime]:
        if self._has_unknown_times:
            return iter(())
        start = _minute_of(now) if self._counts_from_deploy else self.start
        times = firings(self.expression, self.tz, after=moment - timedelta(microseconds=1), start=start)
        return takewhile(lambda time: self.end is None or time <= self.end, times)

    def _first_from(self, moment: datetime, now: datetime) -> datetime | None:
        return next((time.astimezone(UTC) for time in self._firings_from(moment, now)), None)

    def _next_skipped(self, now: datetime) -> datetime | None:
        """The first firing in the coming year that does not happen, because the clocks jump over its time."""
        zone = ZoneInfo(self.tz)
        skipped: list[datetime] = []
        for before, after in pairwise(now + timedelta(days=number) for number in range(367)):
            if before.astimezone(zone).utcoffset() != after.astimezone(zone).utcoffset():
                list(firings(self.expression, self.tz, after=before, until=after, skipped=skipped.append))
        return next(iter(skipped), None)

    def _at_time(self, text: str) -> datetime:
        try:
            return datetime.strptime(text, "%Y-%m-%dT%H:%M:%S").replace(tzinfo=ZoneInfo(self.tz))
        except ValueError:
            remedy = "Write one like at(2027-01-31T09:00:00)."
            raise BadSchedule(f"at({text}) needs a real time, with no zone. {remedy}") from None

    def _validate_cron(self, text: str, now: datetime) -> None:
        """Validates with `Cron`'s parser, which also takes forms that Scheduler needs to have translated."""
        fields = text.split()
        try:
            translated = to_aws(text)
        except ValueError as error:
            raise BadSchedule(f"cron({text}) is not valid. {error}{_unix_advice(fields)}") from None
        if len(fields) != 6:
            needed = "minute, hour, day, month, weekday and year"
            raise BadSchedule(f"cron({text}) lacks the six fields that AWS takes: {needed}. Write {translated}.")
        try:
            first = next(firings(f"cron({text})", self.tz, after=now, start=self.start), None)
        except ValueError:
            raise BadSchedule(f"cron({text}) is in a form that Scheduler does not take. Write {translated}.") from None
        if first is None:
            raise BadSchedule(f"cron({text}) matches no time to come. Look at its day, month and year.")


def _unix_advice(fields: list[str]) -> str:
    """How to write six invalid fields for AWS, if the first five are a valid Unix expression."""
    with suppress(ValueError):
        if fields[5:] == ["*"]:
            return f" For what Unix would make of it, write {to_aws(' '.join(fields[:5]))}."
    return ""


def _minute_of(time: datetime) -> datetime:
    return time.replace(second=0, microsecond=0)
