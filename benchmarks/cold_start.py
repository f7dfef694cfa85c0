"""A new process's time to its first row, against loading the libraries that any such function needs."""

import shutil
import sysconfig
from pathlib import Path
from statistics import median

from benchmarks.findings import OTHER, Line, Target, by_turns, figure, noted, ratios

_SIDES = {"eachturn, to the first row": "first_row", "the libraries alone": "libraries"}


def cold(arena, size):
    def measure(mode, *flags):
        arena.reset()
        return arena.run("cold", mode, arena.home(), flags=flags)

    everything, standard = arena.home(), arena.home()
    measure("libraries", "-X", f"pycache_prefix={everything}")
    modules = measure("first_row", "-X", f"pycache_prefix={everything}")["modules"]
    # Lambda's own Python has bytecode for the standard library, whatever the bundle has.
    library = Path(sysconfig.get_path("stdlib")).relative_to("/")
    shutil.copytree(everything / library, standard / library, ignore=shutil.ignore_patterns("site-packages"))
    for bytecode, cache in (("as `sam build` ships it", standard), ("with bytecode", everything)):
        flags = ("-B", "-X", f"pycache_prefix={cache}")
        samples = by_turns(size.cold_starts, _SIDES, lambda mode, flags=flags: measure(mode, *flags)["seconds"])
        title = f"cold start, {bytecode}"
        yield from noted(Target(title, "time against the libraries' own imports", ratios(*samples.values()), high=1))
        for side, seconds in samples.items():
            yield Line(OTHER, {"work": title, "measure": f"{side}, ms", "measured": figure(median(seconds) * 1000)})
    for when, count in modules.items():
        yield Line(OTHER, {"work": "cold start", "measure": f"eachturn's modules loaded {when}", "measured": count})
