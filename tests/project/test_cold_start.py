"""The function imports what every turn needs, and the rest only when it is used."""

import subprocess
import sys

LOADED_LATE = {
    "boto3",
    "eachturn._api.probe",
    "eachturn._commands.dispatch",
    "eachturn._effects.dry",
    "eachturn._effects.email.message",
    "eachturn._effects.once",
    "eachturn._effects.registry",
    "eachturn._maintenance.sweep",
    "eachturn._queries.next_actions",
    "requests",
    "stripe",
}


def test_the_handler_imports_no_service_and_nothing_that_only_an_operator_or_the_sweep_needs():
    script = "import sys, eachturn.handler; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()

    assert "eachturn._commands.take_turn" in loaded
    assert LOADED_LATE.intersection(loaded) == set()
