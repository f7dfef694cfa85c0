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
PAGES = ["/", "/jobs/job-000", "/jobs/JOB/runs/RUN", "/jobs/JOB/runs/RUN/failures", "/find?q=row-0000042", "/unsettled"]


def reading(arena, size):
    """The failures come from a real run. The other runs are copies of a small one."""
    arena.measure("ours", "fail", size.failing, delayed=False)
    arena.run("ours", "start", arena.home(), rows=2, work="nothing", job="small")
    jobs = [f"job-{n:03}" for n in range(size.jobs - 2)]
    arena.control("dynamodb")("copy", job="small", to=jobs, runs=size.runs // size.jobs)
    arena.control("aws")("deploy", jobs=[JOB, "small", *jobs])
    arena.run("ours", "keep_sweeping", arena.home(), jobs=size.jobs)
    title, peaks = f"Reading {size.jobs:,} jobs, {size.runs:,} runs and {size.failing:,} failures", []
    for command in COMMANDS:
        found = arena.run("operator", "command", arena.home(), words=command.replace("JOB", JOB).split())
        if command in ("jobs", "unsettled"):
            yield Target(f"`eachturn {command}`, {size.jobs} jobs", "calls", [found["calls"]], high=30)
        peaks.append(found["peak"] / 1e6)
        yield Line(title, {"": f"`eachturn {command}`", "calls": found["calls"], "cost": f"{peaks[-1]:.0f} MB"})
    yield Target("the reading commands", "the highest peak of memory, MB", [max(peaks)], high=200)
    times = {}
    for path, found in arena.run("operator", "pages", arena.home(), paths=PAGES).items():
        times[path] = [seconds * 1000 for seconds in found["times"]]
        yield Line(
            title,
            {"": f"the page `{path}`", "calls": f"{found['calls']:.0f}", "cost": f"{figure(median(times[path]))} ms"},
        )
    slowest = max(times, key=lambda path: median(times[path]))
    yield Target("the console's pages", f"the slowest, `{slowest}`, in ms", times[slowest], high=300)
    arena.report()
