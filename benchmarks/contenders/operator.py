"""An operator's command, or the console, in a process of its own."""

import os
import re
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from urllib.parse import quote

from benchmarks.contenders.work import main, timed
from benchmarks.servers.control import LATENCY, Control

_VISITS = 3


def calls():
    return sum(sum(Control(service)("report")["requests"].values()) for service in LATENCY)


def address(client, path, plan):
    """Fills in a path's RUN with its job's run, CAUSE with why that failed, and PLAN and DOUBT with their keys."""
    if "RUN" in path:
        run = client.get(path.split("/")[2])
        path = path.replace("RUN", quote(run.run, safe=""))
        path = path.replace("CAUSE", client.explain(run).causes[0].id) if "CAUSE" in path else path
    if "DOUBT" in path:
        (doubt,) = client.unsettled(path.split("/")[2], limit=1)
        path = path.replace("DOUBT", f"{doubt.kind}/{doubt.key}")
    return path.replace("PLAN", quote(plan, safe=""))


def pages(paths, plan):
    """Each page's calls and times, once a first visit has warmed the process, with the servers' delays on."""
    from starlette.testclient import TestClient

    from eachturn import Client
    from eachturn.console import User, create_app

    for service, latency in LATENCY.items():
        Control(service)("delay", latency=latency)
    client, found = Client("benchmark"), {}
    with TestClient(create_app(client, authorize=lambda _: User("benchmark")), base_url="http://localhost") as browser:
        for path in paths:
            visit = partial(browser.get, address(client, path, plan), follow_redirects=False)
            visit().raise_for_status()
            before = calls()
            costs = [timed(lambda visit=visit: visit().raise_for_status())[1] for _ in range(_VISITS)]
            found[path] = {"calls": (calls() - before) / _VISITS, "times": [cost["wall"] for cost in costs]}
    return found


def command(words):
    from eachturn.cli.commands import app

    before = calls()
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        code = app([*words, "--stack", "benchmark"], standalone_mode=False)
    if code not in (0, 1, 4):
        raise SystemExit(f"eachturn {' '.join(words)} exited with {code}.")
    peak = int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024
    return {"calls": calls() - before, "peak": peak}


if __name__ == "__main__":
    main(command=command, pages=pages)
