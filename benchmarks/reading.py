"""What the operator's commands and the console's pages cost on a large stack."""

from statistics import median

from benchmarks.findings import Line, Target, figure

JOB = "each_row"
COMMANDS = [
    "jobs",
    "runs",
    "runs JOB --status stopped",
    "show JOB",
    "failures JOB --json",
    "find row-0000042",
    "unsettled",
]
# Left out are the pages that wait for the function to run a job's code or to plan a backfill, which the servers do not
# do, and the questions that need a run or a backfill to be under way.
PAGES = [
    "/",
    "/jobs/job-000",
    "/jobs/job-000/new?ticket=1",
    "/jobs/job-000/start?ticket=1",
    "/jobs/job-000/plan",
    "/jobs/job-000/schedule/on",
    "/jobs/daily",
    "/jobs/daily/plans/PLAN",
    "/jobs/each_row/runs/RUN",
    "/jobs/each_row/runs/RUN/failures",
    "/jobs/each_row/runs/RUN/failures?cause=CAUSE",
    "/jobs/each_row/runs/RUN/retry",
    "/jobs/each_row/runs/RUN/retry?cause=CAUSE",
    "/jobs/each_row/runs/RUN/dismiss",
    "/jobs/emails/runs/RUN",
    "/jobs/emails/runs/RUN/effects",
    "/jobs/capped/runs/RUN",
    "/jobs/capped/runs/RUN/approve",
    "/jobs/capped/runs/RUN/reject",
    "/jobs/capped/runs/RUN/cancel",
    "/jobs/charges/runs/RUN",
    "/find?q=row-0000042",
    "/find?q=row-0000001",
    "/unsettled",
    "/unsettled/charges/DOUBT",
]
# A file takes as long as it has rows, so these have no target.
FILES = ["/jobs/each_row/runs/RUN/failures.csv", "/jobs/emails/runs/RUN/results"]
_UNFINISHED = 60
# A daily job sends and charges this often before the log lets go of the first time.
_DAYS = 97


def fill(arena, size):
    """Makes real runs of a few jobs, and copies a small one for the others. Returns the jobs, and a plan's key."""
    arena.measure("ours", "fail", size.failing, delayed=False)
    real = {
        "small": {"rows": 2, "work": "nothing"},
        "emails": {"rows": size.emails, "work": "mail", "collect": True},
    }
    for job, options in real.items():
        arena.run("ours", "start", arena.home(), job=job, **options)
    plan = arena.run("ours", "repeat", arena.home(), job="daily", times=_DAYS, works=["mail", "bill"])
    named = [JOB, "daily", *real]
    jobs = [f"job-{n:03}" for n in range(size.jobs - len(named))]
    arena.control("dynamodb")("copy", job="small", to=jobs, runs=size.runs // size.jobs)
    arena.control("aws")("deploy", jobs=[*named, *jobs])
    arena.run("ours", "keep_sweeping", arena.home(), jobs=size.jobs)
    return [*named, *jobs], plan


def add_trouble(arena, jobs):
    """Adds a run that waits for approval, and one with unfinished rows. Only the pages are measured with them."""
    arena.run("ours", "start", arena.home(), job="capped", rows=10, work="mail", limits={"emails": 5})
    arena.run("ours", "start", arena.home(), job="charges", rows=2 * _UNFINISHED, work="bill_and_fail")
    arena.control("aws")("deploy", jobs=[*jobs, "capped", "charges"])


def reading(arena, size):
    jobs, plan = fill(arena, size)
    title, peaks = f"Reading {size.jobs:,} jobs, {size.runs:,} runs and {size.failing:,} failures", []
    for command in COMMANDS:
        found = arena.run("operator", "command", arena.home(), words=command.replace("JOB", JOB).split())
        if command in ("jobs", "unsettled"):
            yield Target(f"`eachturn {command}`, {size.jobs} jobs", "calls", [found["calls"]], high=30)
        peaks.append(found["peak"] / 1e6)
        yield Line(title, {"": f"`eachturn {command}`", "calls": found["calls"], "cost": f"{peaks[-1]:.0f} MB"})
    yield Target("the reading commands", "the highest peak of memory, MB", [max(peaks)], high=200)
    add_trouble(arena, jobs)
    times = {}
    for path, found in arena.run("operator", "pages", arena.home(), paths=PAGES + FILES, plan=plan).items():
        times[path] = [seconds * 1000 for seconds in found["times"]]
        name = f"the {'file' if path in FILES else 'page'} `{path}`"
        yield Line(
            title,
            {"": name, "calls": f"{found['calls']:.0f}", "cost": f"{figure(median(times[path]))} ms"},
        )
    slowest = max(PAGES, key=lambda path: median(times[path]))
    yield Target("the console's pages", f"the slowest, `{slowest}`, in ms", times[slowest], high=300)
    arena.report()
