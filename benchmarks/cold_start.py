"""A new process's time to its first row, against loading the libraries that any such function needs."""

import shutil
import sysconfig
from pathlib import Path

from benchmarks.findings import Line, Target, by_turns, ratios, spread

_SIDES = {"eachturn, to the first row, ms": "first_row", "the libraries alone, ms": "libraries"}


def cold(arena, size):
    def measure(mode, *flags):
        arena.reset()
        return arena.run("cold", mode, arena.home(), flags=flags) * 1000

    everything, standard = arena.home(), arena.home()
    for mode in _SIDES.values():
        measure(mode, "-X", f"pycache_prefix={everything}")
    # Lambda's own Python has bytecode for the standard library, whatever the bundle has.
    library = Path(sysconfig.get_path("stdlib")).relative_to("/")
    shutil.copytree(everything / library, standard / library, ignore=shutil.ignore_patterns("site-packages"))
    for bytecode, cache in (("with bytecode", everything), ("without bytecode", standard)):
        flags = ("-B", "-X", f"pycache_prefix={cache}")
        samples = by_turns(5 * size.rounds, _SIDES, lambda mode, flags=flags: measure(mode, *flags))
        yield Target(f"cold start, {bytecode}", "time against the libraries alone", ratios(*samples.values()), high=1.1)
        yield Line("Cold start", {"": bytecode} | {name: spread(times) for name, times in samples.items()})
