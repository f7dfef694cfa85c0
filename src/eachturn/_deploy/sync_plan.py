"""Works out what `eachturn sync` would leave on disk: the template with the lines it lacks, and the included files."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from eachturn._deploy.app_loading import Imported, import_app
from eachturn._deploy.report import AppReport
from eachturn._deploy.sync_sections import ADDRESS, SCHEDULE_NAMES, Sections
from eachturn._deploy.template import Template
from eachturn._deploy.template_file import (
    FUNCTION,
    VARIABLES,
    Node,
    Place,
    as_text,
    at,
    dump,
    image_context,
    of_function,
    parse,
    put,
    references,
    with_line,
    without_key,
)
from eachturn._model.app import App
from eachturn._model.jobs import Declaration
from eachturn.errors import SetupError
from eachturn.settings import read_settings

_HEADER = "# Written by `eachturn sync`."

_ADVICE = " Commit it, and do not edit it.\n# To change an entry, declare one of the same name in the template.\n"
_INCLUDE = "Fn::Transform"
_PLACES: dict[str, Place] = {
    "conditions": ("Conditions",),
    "resources": ("Resources",),
    "environment": VARIABLES,
    "outputs": ("Outputs",),
}
_PARAMETERS = {
    "OwnerEmail": f"{{Type: String, {ADDRESS}, Description: Who is told when a run stops}}",
    "NoticeSender": f"{{Type: String, {ADDRESS}, Description: A sender verified in SES}}",
    "Stage": "{Type: String, Default: dev, Description: A schedule is on if its `enabled` lists this}",
    "FunctionTimeout": "{Type: Number, Default: 900, MinValue: 10, MaxValue: 900}",
    "MaximumConcurrency": "{Type: Number, Default: 5, MinValue: 2, MaxValue: 1000}",
    "SesSendRate": "{Type: Number, Default: 14, MinValue: 1}",
    "TurnsPerDay": "{Type: Number, Default: 0, MinValue: 0}",
}
_KEEP_PLAIN_NAMES = (
    "{Type: String, Default: plain, AllowedValues: [plain, unique], "
    "Description: Only one stack in an account and region can have plain schedule names}"
)
# The SAM CLI reads a function's properties before anything is included, so these must stand in the template.
_PROPERTIES = {
    "Handler": "eachturn.handler.handle",
    "Runtime": "python3.13",
    "MemorySize": "1024",
    "Timeout": "!Ref FunctionTimeout",
    "Role": "!GetAtt JobsRole.Arn",
    "RecursiveLoop": "Allow",
}


@dataclass
class SyncPlan:
    """The template's new text, and the entries of each file that it includes."""

    path: Path
    text: str
    included: dict[str, Node] = field(default_factory=dict)
    # A sentence for each change to the template.
    edits: list[str] = field(default_factory=list)

    def whole(self) -> Node:
        """The template with its included files in place, as CloudFormation will see it."""
        document = _own(self.path, self.text)
        for name, entries in self.included.items():
            document = put(document, _PLACES[name], entries)
        return document

    def texts(self) -> dict[str, str]:
        """The text of each included file, by its path from the template's folder."""
        return {_location(self.path, name): _HEADER + _ADVICE + dump(node) for name, node in self.included.items()}

    def stale_files(self) -> Iterator[tuple[Path, str | None]]:
        """Yields each included file that differs, with its new text, or with None if it is no longer needed."""
        texts = self.texts()
        for name in _PLACES:
            location = _location(self.path, name)
            file = self.path.parent / location
            found = file.read_text(encoding="utf-8-sig") if file.exists() else None
            if found is not None and not found.startswith(_HEADER):
                raise SetupError(f"{file} was not written by eachturn sync, so it was left alone. Move it away first.")
            if found != texts.get(location):
                yield file, texts.get(location)

    def add(self, place: Place, key: str, value: str) -> None:
        self.text = with_line(self.text, place, f"{key}: {value}")
        self.edits.append(f"Added {'an include' if key == _INCLUDE else key} to {'.'.join(place)}")


def import_and_plan(path: Path, parameters: Mapping[str, str], report: AppReport) -> tuple[SyncPlan, Imported]:
    """Imports the app and plans its stack. If a job cannot be imported or has a problem, the plan has no jobs."""
    text = path.read_text(encoding="utf-8-sig")
    package, imported = _package_of(path, text), Imported()
    # A job may read the App's variables as it is imported, so a first pass imports only the App, to learn them.
    for with_jobs in (False, True):
        plan = plan_for(path, text, package, imported.app, {})
        document = plan.whole()
        known = {name: value for name, value in parameters.items() if name in document.get("Parameters", {})}
        template = Template(path, known, document)
        variables, findings = template.variables(), report if with_jobs else AppReport()
        imported = import_app(read_settings(variables), template.code(), variables, findings, with_jobs=with_jobs)
    if imported.is_whole and not report.problems:
        plan = plan_for(path, text, package, imported.app, imported.jobs)
    return plan, imported


def plan_for(path: Path, text: str, package: str, app: App, jobs: Mapping[str, Declaration]) -> SyncPlan:
    plan = SyncPlan(path, text)
    _complete_the_function(plan)
    if _has_plain_names(path, parse(text)):
        plan.add(("Parameters",), SCHEDULE_NAMES, _KEEP_PLAIN_NAMES)
    own = _own(path, plan.text)
    is_first = not (_includes(path, parse(text), "resources") or at(own, *VARIABLES, "EACHTURN_RUNS_TABLE"))
    sections = Sections(own, package, app, jobs, before_eachturn=parse(text) if is_first else {})
    wanted = sections.conditions, sections.resources, sections.variables, sections.outputs
    plan.included = {name: entries for name, entries in zip(_PLACES, wanted, strict=True) if entries}
    used = set(references([plan.included, at(own, *FUNCTION)]))
    for name, declaration in (_PARAMETERS | sections.parameters).items():
        if name in used and not at(own, "Parameters", name):
            if at(own, "Resources", name):
                raise SetupError(f"eachturn needs a parameter named {name}, and a resource has that name. Rename it.")
            plan.add(("Parameters",), name, declaration)
    if sections.function_waits_for and at(own, *FUNCTION[:-1], "DependsOn") is None:
        plan.add(FUNCTION[:-1], "DependsOn", sections.function_waits_for)
    for name in _PLACES:
        _include(plan, name)
    return plan


def _has_plain_names(path: Path, document: Node) -> bool:
    """Whether the last sync named the schedules without their stack, and the template does not yet say to keep that.

    A new name would replace a deployed schedule, which undoes a pause or a resume, and fires a rate() at once.
    """
    file = path.parent / _location(path, "resources")
    if at(document, "Parameters", SCHEDULE_NAMES) or not (_includes(path, document, "resources") and file.is_file()):
        return False
    # The text is searched, since the file may hold a merge conflict that this sync is meant to overwrite.
    return re.search(r"::Schedule\n +Properties:\n +Name: \S", file.read_text(encoding="utf-8-sig")) is not None


def _package_of(path: Path, text: str) -> str:
    document = parse(text)
    if isinstance(given := of_function(document, "Environment", "Variables", "EACHTURN_APP"), str):
        return given
    if context := image_context(document):
        return _find_package(path.parent / context, None).name
    return _find_package(path.parent, of_function(document, "CodeUri") if at(document, *FUNCTION) else None).name


def _find_package(folder: Path, code: object) -> Path:
    """Finds the app's package in the CodeUri `code`. With no CodeUri, it looks up to three levels below `folder`."""
    patterns = [f"{'*/' * depth}jobs" for depth in ((1, 2, 3) if code is None else (1,))]
    found = [
        jobs.parent
        for pattern in patterns
        for jobs in sorted((folder / as_text(code or "")).glob(pattern))
        if not any(part.startswith(".") for part in jobs.parts[-pattern.count("/") - 1 :])
        if (init := jobs.with_name("__init__.py")).is_file() and b"eachturn" in init.read_bytes()
    ]
    if len(found) != 1:
        seen = ", ".join(map(os.path.relpath, found)) or "none"
        raise SetupError(
            f"sync needs one package that holds `app` and jobs/, and found {seen}. Make one as eachturn init does, or "
            "give JobsFunction its CodeUri, and EACHTURN_APP under its Environment."
        )
    return found[0]


def _complete_the_function(plan: SyncPlan) -> None:
    """Adds JobsFunction to the template, or adds the properties that it lacks."""
    document = parse(plan.text)
    if "AWS::Serverless" not in json.dumps(at(document, "Transform")):
        raise SetupError(f"{plan.path} is no SAM template. Add `Transform: AWS::Serverless-2016-10-31` to it.")
    is_new = at(document, *FUNCTION[:-1]) is None
    if is_new:
        code = _find_package(plan.path.parent, None).parent.relative_to(plan.path.parent)
        plan.add(FUNCTION[:-1], "Type", "AWS::Serverless::Function")
        plan.add(FUNCTION, "CodeUri", json.dumps(f"{code.as_posix()}/"))
    for name, value in _PROPERTIES.items():
        if name in ("Handler", "Runtime") and image_context(document):
            continue
        # SAM would ignore the function's Policies if it were given a Role.
        names = ("Role", "Policies") if name == "Role" else (name,)
        if is_new or all(of_function(document, each) is None for each in names):
            plan.add(FUNCTION, name, value)
    if of_function(document, "LoggingConfig", "LogGroup") is None:
        plan.add((*FUNCTION, "LoggingConfig"), "LogGroup", "!Ref JobsLogGroup")
    if is_new:
        plan.edits[:] = ["Added JobsFunction to Resources"]


def _include(plan: SyncPlan, name: str) -> None:
    """Adds the include of one file to the template, or removes it if the file would be empty."""
    place, document = _PLACES[name], parse(plan.text)
    is_included = _includes(plan.path, document, name)
    if name in plan.included and not is_included:
        if at(document, *place, _INCLUDE):
            raise SetupError(
                f"{'.'.join(place)} already has an {_INCLUDE}, and can hold only one. Write out what it includes."
            )
        location = json.dumps(_location(plan.path, name))
        plan.add(place, _INCLUDE, f"{{Name: AWS::Include, Parameters: {{Location: {location}}}}}")
    elif is_included and name not in plan.included:
        plan.text = without_key(plan.text, (*place, _INCLUDE))
        plan.edits.append(f"Removed an include from {'.'.join(place)}")


def _own(path: Path, text: str) -> Node:
    """The template without eachturn's includes, which leaves what the user wrote."""
    document: Node = parse(text)
    for name, place in _PLACES.items():
        if _includes(path, document, name):
            rest = {key: value for key, value in at(document, *place).items() if key != _INCLUDE}
            document = put(document, place[:-1], {place[-1]: rest})
    return document


def _includes(path: Path, document: Node, name: str) -> bool:
    return bool(at(document, *_PLACES[name], _INCLUDE, "Parameters", "Location") == _location(path, name))


def _location(path: Path, name: str) -> str:
    return f"{path.stem}.eachturn/{name}.yaml"
