"""cProfile over every thread of the process."""

import cProfile
import pstats
import sys
import threading
import time


class Profiler:
    """Make it before any thread starts. Before Python 3.12 it counts CPU time, and from then on waits count too."""

    def __init__(self):
        self._profiles = []
        # From 3.12 one profile sees all threads, and a second is refused.
        self._is_per_thread = sys.version_info < (3, 12)
        if self._is_per_thread:
            threading.setprofile(self._watch_this_thread)

    def _watch_this_thread(self, *_):
        profile = cProfile.Profile(time.thread_time_ns, 1e-9) if self._is_per_thread else cProfile.Profile()
        self._profiles.append(profile)
        profile.enable()

    def start(self):
        """Drops what other threads have recorded so far, and adds the calling thread."""
        for profile in self._profiles:
            profile.clear()
        self._watch_this_thread()

    def save(self, path):
        pstats.Stats(*(_Finished(profile) for profile in self._profiles if profile.getstats())).dump_stats(path)


class _Finished:
    """A profile's finished calls. pstats would end the open ones too, by the wrong thread's clock."""

    def __init__(self, profile):
        profile.snapshot_stats()
        self.stats = profile.stats

    def create_stats(self):
        """pstats calls this before it reads `stats`, which is already filled."""
