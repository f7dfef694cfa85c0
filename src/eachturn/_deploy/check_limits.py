"""Checks the template against AWS's limits on size, which otherwise show only when a deploy fails.

Names that CloudFormation will choose are not known yet, so a size near its limit is an estimate.
"""

import json
from collections.abc import Iterator
from typing import Any

from eachturn._deploy.template import Template
from eachturn._deploy.template_file import Node

_ENTRIES = {"Resources": 500, "Parameters": 200, "Outputs": 200}
_FEWER_GRANTS = (
    "Grant the app's tables and secrets by a wildcard, in an AWS::IAM::ManagedPolicy named JobsAppPolicy on the "
    "function's role. sync then leaves out its own grants for the App."
)


def limit_problems(template: Template, document: Node) -> Iterator[str]:
    for what, size, limit, remedy in _sizes(template, document):
        if size > limit:
            yield f"{what}: {size:,}, and AWS allows {limit:,}. {remedy}"


def _sizes(template: Template, document: Node) -> Iterator[tuple[str, int, int, str]]:
    """Yields what is measured, its size, its limit, and what to do if it is over."""
    for section, limit in _ENTRIES.items():
        yield f"{section} in the template", len(document.get(section) or ()), limit, "Move some to another stack."
    yield "Bytes in the template", _length(document), 1_000_000, "Move some resources to another stack."
    remedy = "Move long values to a secret or to a file in the bundle."
    yield "Bytes in JobsFunction's environment", _length(template.variables()), 4_096, remedy
    if "JobsRole" in template.ids("AWS::IAM::Role"):
        inline = [policy["PolicyDocument"] for policy in template.get("JobsRole", "Policies", default=[])]
        for policy in template.ids("AWS::IAM::Policy"):
            if template.name("JobsRole") in template.get(policy, "Roles", default=[]):
                inline.append(template.get(policy, "PolicyDocument"))
        yield "Characters in JobsRole's inline policies", sum(map(_length, inline)), 10_240, _FEWER_GRANTS
    if "JobsAppPolicy" in template.ids("AWS::IAM::ManagedPolicy"):
        size = _length(template.get("JobsAppPolicy", "PolicyDocument"))
        yield "Characters in JobsAppPolicy", size, 6_144, _FEWER_GRANTS
    for _, schedule in template.schedules():
        name = str(schedule.get("Name", ""))
        remedy = "The last ten tell stacks apart. Shorten the job's name, or the schedule's."
        yield f"Characters in the schedule name {name}", len(name), 64, remedy


def _length(node: Any) -> int:
    return len(json.dumps(node, separators=(",", ":"), ensure_ascii=False).encode())
