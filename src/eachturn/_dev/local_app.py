"""The user's app on the emulated stack: its stack, code, seed and worker, put together."""

from __future__ import annotations

import os
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from eachturn._deploy.template import Template
from eachturn._deploy.template_file import load
from eachturn._dev import seeding
from eachturn._dev.code import Code, problem_of
from eachturn._dev.seed import SEED_NAME, Seed, read_seed
from eachturn._dev.stack import DevStack
from eachturn._dev.worker import Worker
from eachturn.errors import SetupError, suggestion

# The engine's log would bury what the jobs print.
_QUIET = {"POWERTOOLS_LOG_LEVEL": "ERROR", "POWERTOOLS_METRICS_DISABLED": "true"}


class LocalApp:
    """A context manager for the main thread. Without `seed`, it uses the seed.yaml beside the template, if any."""

    def __init__(self, template: Path, seed: Path | None = None, *, now: datetime | None = None) -> None:
        self.seed_path = seed or template.with_name(SEED_NAME)
        self._seed = read_seed(self.seed_path) if seed or self.seed_path.exists() else Seed()
        self._template = template
        self._template_text = self._read_template()
        parameters = self._parameters()
        self._folder = Template(template, parameters).code()
        env = {name: os.environ.get(name, value) for name, value in _QUIET.items()} | self._seed.env
        self.stack = DevStack(template, parameters=parameters, env=env, now=now or datetime.now(UTC))
        self._seed_settings = _settings(self._seed)
        self._has_new_template = False

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            try:
                undo.enter_context(self.stack)
            except (Exception, SystemExit) as error:
                if (problem := problem_of("The app", error, self._folder)).place or isinstance(error, ImportError):
                    raise SetupError(f"{str(problem).rstrip('.')}. Mend that, and start again.") from error
                raise
            self.code = Code(self.stack, self._folder)
            seeding.load(self.stack, self._seed)
            # A job that cannot be loaded is shown on the pages, where it can be started once it is mended.
            broken = {problem.job for problem in self.code.problems}
            seeding.start_runs(self.stack, [run for run in self._seed.runs if run.job not in broken])
            self.worker = Worker(self.stack, self._look_at_files)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def load_seed_again(self) -> None:
        seed = read_seed(self.seed_path)
        self.stack.on_main_thread(lambda: seeding.load(self.stack, seed))
        self._seed_settings = _settings(seed)

    @property
    def needs_restart(self) -> str | None:
        """What has changed that only a restart takes up."""
        if self._has_new_template:
            return f"The resources or settings in {self._template.name} have changed."
        if self._seed_settings != _settings(self._seed):
            return f"The parameters or the environment in {self.seed_path.name} have changed."
        return None

    def _look_at_files(self) -> None:
        self.code.reload_if_changed()
        self._has_new_template = self._read_template() != self._template_text

    def _read_template(self) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._template.read_bytes()
        return None

    def _parameters(self) -> dict[str, str]:
        known = list(load(self._template).get("Parameters") or ())
        for name, (at, _) in self._seed.parameters.items():
            if name not in known:
                reason = f"{self._template.name} has no parameter {name!r:.60}.{suggestion(name, known)}"
                at.refuse(f"{reason} Use one of its own, or remove this.")
        return _settings(self._seed)[0]


def _settings(seed: Seed) -> tuple[dict[str, str], dict[str, str]]:
    return {name: value for name, (_, value) in seed.parameters.items()}, seed.env
