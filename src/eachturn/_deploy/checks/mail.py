"""Checks what a connection's own SES configuration set needs: a grant, and a rule that brings its events."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from eachturn._deploy.checks.grants import is_granted
from eachturn._deploy.checks.report import Report
from eachturn._deploy.template import Template
from eachturn._model.app import App, Env

_TAG = "ses:configuration-set"


def check_configuration_sets(template: Template, app: App, variables: Mapping[str, str], report: Report) -> None:
    for connection, email in app.email.items():
        given = email.configuration_set
        name = variables.get(given.name, given.default) if isinstance(given, Env) else given
        if not name:
            continue
        subject = f"The email connection {connection!r} sends through the configuration set {name}"
        granted = is_granted(template, "ses:SendEmail", f"configuration-set/{name}")
        lacking = f"{subject}, and has no grant of ses:SendEmail on configuration-set/{name}."
        if granted is None:
            report.notes.append(f"{lacking} A role or policy from outside this template may give it.")
        elif not granted:
            report.problems.append(f"{lacking} Add that to the function's role.")
        if not any(_brings_events(pattern, name) for pattern in _patterns(template)):
            report.notes.append(
                f"{subject}, whose events no rule here brings to the function, so they settle no doubt and list no "
                f'bounce. Add it under "{_TAG}" in EmailEvents, and give it an EventBridge destination.'
            )


def _patterns(template: Template) -> Iterator[Any]:
    for event in template.function("Events", default={}).values():
        yield event.get("Properties", {}).get("Pattern")
    for rule in template.ids("AWS::Events::Rule"):
        yield template.get(rule, "EventPattern")


def _brings_events(pattern: Any, name: str) -> bool:
    if not isinstance(pattern, dict) or "aws.ses" not in pattern.get("source", ()):
        return False
    wanted = pattern.get("detail", {}).get("mail", {}).get("tags", {}).get(_TAG, [name])
    # A matcher such as {"prefix": ...} is taken to match.
    return any(one == name or isinstance(one, dict) for one in wanted)
