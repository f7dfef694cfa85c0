"""What `sam build` bundles beside an app's own code: a copy of eachturn, and the requirements that it needs.

eachturn is on no index, and pip reads a wheel's path from wherever `sam build` happens to run. A copy beside the app's
own code is found from any folder or container, however eachturn was installed.
"""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from eachturn._deploy.app_loading import Imported

_INSTALLED = Path(__file__).resolve().parent.parent
_NOT_IN_THE_FUNCTION = ("cli/", "console/", "testing/", "_dev/", "_deploy/")
# Every release has ended a copy's __init__.py with these words, so they tell a copy from a folder of the user's.
_MARK = b"which replaces this whole folder."
_FOOTER = b"""
# Copied by `eachturn sync`, %s
# Where this copy hides the installed eachturn, the next line still finds its `cli` and `testing`.
__path__ = __import__("pkgutil").extend_path(__path__, __name__)
"""


def update_bundle(code: Path, imported: Imported) -> Iterator[str]:
    """Renews the copy of eachturn in `code`, and adds missing requirements. Yields a sentence for each change."""
    copy, requirements = code / "eachturn", code / "requirements.txt"
    needed = _needed_by(imported)
    if "eachturn" not in _listed(requirements):
        needed = dependencies() + needed
        if not copy.exists() or _is_outdated(copy):
            _replace_copy(copy)
            yield f"Copied eachturn to {copy}. Commit it with your code."
    if missing := _missing(requirements, needed):
        with requirements.open("a+b") as file:
            file.seek(0)
            file.write(pins(missing, after=file.read().decode(errors="replace")).encode())
        yield f"Added to {requirements}: {', '.join(each.name for each in missing)}."


def bundle_problems(code: Path, imported: Imported) -> Iterator[str]:
    """Yields each reason why the built function could not import eachturn, or would not run the version tested."""
    copy, requirements = code / "eachturn", code / "requirements.txt"
    listed, needed = _listed(requirements), _needed_by(imported)
    if "eachturn" in listed:
        if not listed["eachturn"].url:
            yield (
                f"{requirements} asks an index for eachturn, which is on none: that could install a stranger's "
                "package. Remove the line, and run: eachturn sync"
            )
    elif not (copy / "handler.py").is_file():
        yield f"{code} holds no copy of eachturn, so the function could not start. Run: eachturn sync"
    else:
        needed = dependencies() + needed
        if _is_outdated(copy):
            yield f"{copy}, which is deployed, differs from the installed eachturn, which is tested. Run: eachturn sync"
    if missing := _missing(requirements, needed):
        names = ", ".join(each.name for each in missing)
        yield f"{requirements} lacks {names}, which the function needs. Run: eachturn sync"
    for each in needed:
        theirs = listed.get(canonicalize_name(each.name), each)
        # A lock file lists an extra as a distribution of its own, such as psycopg-binary.
        for extra in sorted(one for one in each.extras - theirs.extras if f"{each.name}-{one}" not in listed):
            yield f"{requirements} has {each.name}, and Lambda needs {each.name}[{extra}]. Change that line."
        for pin in theirs.specifier:
            if pin.operator == "==" and "*" not in pin.version and pin.version not in each.specifier:
                yield f"{requirements} has {each.name}{pin}, and eachturn needs {each}. Change that line."


def installed_by_the_build(code: Path, imported: Imported) -> tuple[set[str], bool]:
    """The distributions that `sam build` would install after a sync, and whether that set is known to be complete.

    What each requirement needs in turn is read from its installed copy, so one that is not installed leaves a gap.
    """
    requirements = code / "requirements.txt"
    text = requirements.read_text(encoding="utf-8-sig") if requirements.is_file() else ""
    # A bare path or URL does not say which distribution it holds.
    is_complete = re.search(r"(?m)^\s*(-e|--editable|[./]|[\w+]+://)", text) is None
    waiting = [*_listed(requirements).values(), *dependencies(), *_needed_by(imported)]
    seen: set[tuple[str, str]] = set()
    while waiting:
        each = waiting.pop()
        for name, extra in {(canonicalize_name(each.name), extra) for extra in ("", *each.extras)} - seen:
            seen.add((name, extra))
            try:
                needs = [Requirement(line) for line in requires(name) or ()]
            except (PackageNotFoundError, InvalidRequirement):
                is_complete = False
            else:
                waiting += [one for one in needs if one.marker is None or one.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}, is_complete


def library() -> dict[str, bytes]:
    """The content of each file of eachturn that the function needs, by its path in the package."""
    files = {path: text for path, text in _modules(_INSTALLED).items() if not path.startswith(_NOT_IN_THE_FUNCTION)}
    return files | {"__init__.py": files["__init__.py"] + _FOOTER % _MARK, "py.typed": b""}


def dependencies(extra: str | None = None) -> list[Requirement]:
    """What eachturn always needs, or else what one of its extras adds."""
    every = list(map(Requirement, requires("eachturn") or ()))
    if extra is None:
        return [needed for needed in every if needed.marker is None]
    chosen = [needed for needed in every if needed.marker and needed.marker.evaluate({"extra": extra})]
    for needed in chosen:
        needed.marker = None
    return chosen


def pins(needed: Iterable[Requirement], after: str = "") -> str:
    """Lines for requirements.txt that pin the installed versions, since the app's tests run on those.

    `after` is the text that they are added to.
    """
    heading = "# What eachturn needs."
    lines = [] if heading in after else [heading]
    if after and (lines or not after.endswith("\n")):
        lines.insert(0, "")
    for each in needed:
        extras = f"[{','.join(sorted(each.extras))}]" if each.extras else ""
        lines.append(f"{each.name}{extras}=={version(each.name)}")
    return "\n".join(lines) + "\n"


def _needed_by(imported: Imported) -> list[Requirement]:
    """What the app and its jobs' declarations need, beside eachturn's own dependencies."""
    uses_pydantic = any(hasattr(job.params, "__pydantic_validator__") for job in imported.jobs.values())
    needed = [Requirement("pydantic>=2.12")] if uses_pydantic else []
    needed += dependencies("postgres") if imported.app.databases else []
    return needed + (dependencies("templates") if imported.emails.names else [])


def _replace_copy(copy: Path) -> None:
    files = library()
    if copy.exists():
        shutil.rmtree(copy)
    for path, content in files.items():
        (copy / path).parent.mkdir(parents=True, exist_ok=True)
        (copy / path).write_bytes(content)


def _missing(requirements: Path, wanted: list[Requirement]) -> list[Requirement]:
    listed = _listed(requirements)
    return [needed for needed in wanted if canonicalize_name(needed.name) not in listed]


def _is_outdated(copy: Path) -> bool:
    """False for a folder that eachturn did not copy, which must never be replaced."""
    is_copy = (copy / "__init__.py").is_file() and _MARK in (copy / "__init__.py").read_bytes()
    return is_copy and _modules(copy) | {"py.typed": b""} != library()


def _modules(package: Path) -> dict[str, bytes]:
    # git may change line endings as it checks a copy out.
    return {
        path.relative_to(package).as_posix(): path.read_bytes().replace(b"\r\n", b"\n")
        for path in sorted(package.rglob("*.py"))
    }


def _listed(requirements: Path, within: tuple[Path, ...] = ()) -> dict[str, Requirement]:
    """The requirements in a file and in those that it includes with `-r`. Options and bare paths are skipped."""
    found: list[Requirement] = []
    is_readable = requirements.is_file() and requirements.resolve() not in within
    for line in requirements.read_text(encoding="utf-8-sig").splitlines() if is_readable else ():
        if included := re.match(r"\s*(?:-r|--requirement)[\s=]*(\S+)", line):
            found += _listed(requirements.parent / included[1], (*within, requirements.resolve())).values()
        with suppress(InvalidRequirement):
            found.append(Requirement(line.partition(" #")[0].partition(" --")[0].rstrip(" \\")))
    return {canonicalize_name(each.name): each for each in found}
