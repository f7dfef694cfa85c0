"""Checks what the jobs declare: their schedules, their parameters and the jobs that they follow."""

import json
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from graphlib import CycleError, TopologicalSorter
from itertools import combinations

from eachturn._deploy.checks.collisions import declared_meeting
from eachturn._deploy.checks.handlers import Imported
from eachturn._deploy.checks.report import Report, nearest
from eachturn._deploy.template import Template
from eachturn._model.jobs import Declaration, followers_setting
from eachturn._model.params import from_data, schema_of
from eachturn._model.schedules import named
from eachturn.errors import BadEvent, SetupError
from eachturn.settings import Settings


def check_jobs(imported: Imported, report: Report) -> None:
    for job, declaration in imported.jobs.items():
        try:
            report.problems += _start_problems(job, declaration)
        except (BadEvent, SetupError) as error:
            report.problems.append(f"The job {job}: {error}")
        for leader in declaration.after:
            if leader not in (imported.modules or ()):
                report.problems.append(
                    f"The job {job} has after={leader!r}, and there is no such job.{nearest(leader, imported.jobs)} "
                    "Name a module in jobs/."
                )
    try:
        TopologicalSorter({job: declaration.after for job, declaration in imported.jobs.items()}).prepare()
    except CycleError as error:
        report.problems.append(
            f"Jobs follow one another in a circle, and would never stop: {' > '.join(error.args[1])}. "
            "Take one out of its follower's `after`."
        )


def params_problem(job: str, declaration: Declaration | None, data: object) -> str | None:
    try:
        if declaration and declaration.params:
            from_data(declaration.params, data, job)
    except (BadEvent, SetupError) as error:
        return str(error).removesuffix(" Correct `data`.")
    return None


def missing_from(template: Template, settings: Settings, jobs: Mapping[str, Declaration]) -> Iterator[str]:
    """What the jobs declare and a hand-written template would never do."""
    inputs = [str(schedule["Target"].get("Input")) for _, schedule in template.schedules()]
    for job, declaration in jobs.items():
        if declaration.schedules and not any(json.dumps(job) in text for text in inputs):
            yield f"The job {job} declares a schedule, and the template has none for it. Run: eachturn sync"
    wanted = followers_setting(jobs)
    if set(settings.followers.replace(" ", "").split(",")) != set(wanted.split(",")):
        yield (
            f"By the jobs' `after`, EACHTURN_FOLLOWERS should be {wanted!r}, and it is {settings.followers!r}. "
            "Set it under JobsFunction's Environment, or remove it there and run: eachturn sync"
        )


def _start_problems(job: str, declaration: Declaration) -> Iterator[str]:
    if declaration.params:
        schema_of(declaration.params)
    for name, schedule in named(job, declaration.schedules).items():
        if problem := params_problem(job, declaration, schedule.data):
            yield f"Schedule {name}: {problem} Correct the schedule's `params`."
    for (first, one), (second, other) in combinations(named(job, declaration.schedules).items(), 2):
        if met := declared_meeting(one, other, datetime.now(UTC)):
            yield (
                f"Schedules {first} and {second} both fire at {met:%Y-%m-%d %H:%M} UTC with different params, and a "
                'job has one run for each time. Move one by a minute, and give the job overlap="queue".'
            )
    if declaration.after and (problem := params_problem(job, declaration, None)):
        yield f"The job {job} follows another, and so starts with no parameters. {problem} Give each a default."
