from collections import Counter

import pytest

from .reports import CHOSEN_SEEDS


@pytest.fixture(scope="module")
def tallies(request):
    """How often each fault, doubt and stop came in a module's runs. It is printed if the seeds were chosen."""
    tallies = Counter()
    yield tallies
    if CHOSEN_SEEDS:
        with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
            print("", request.node.name, *(f"{times:7} {name}" for name, times in sorted(tallies.items())), sep="\n")
