"""A job that fires each minute. The rehearsal adds it to its own copy of the sample app."""

from dataclasses import dataclass
from datetime import date
from typing import Any

from eachturn import Context, Every, job


@dataclass
class Params:
    word: str
    day: date


# Scheduler and CloudFormation each fill in such text, but in a job's parameters it must arrive unchanged.
@job(
    schedule=Every(
        minutes=1,
        params=Params("<aws.scheduler.scheduled-time> {{resolve:ssm:x}}", date(2027, 1, 1)),
        enabled=["rehearsal"],
    ),
    params=Params,
)
def handler(params: Params, ctx: Context) -> dict[str, Any]:
    return {"word": params.word, "year": params.day.year}
