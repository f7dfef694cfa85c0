"""`eachturn vendor`: the copy of eachturn that an app deploys.

eachturn is on no index, and pip reads a wheel's path from wherever `sam build` happens to run. A copy beside the app's
own code is found from any folder or container, however eachturn was installed.
"""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from eachturn._model.jobs import Declaration
from eachturn.cli.exits import fail, inert

INSTALLED = Path(__file__).resolve().parent.parent

_MARK = b"# Copied by `eachturn vendor`, which replaces this whole folder."
_FOOTER = b"""
%s
# Where this copy hides the installed eachturn, the next line still finds its `cli` and `testing`.
__path__ = __import__("pkgutil").extend_path(__path__, __name__)
"""


def vendor(code: Path) -> None:
    copy, requirements = code / "eachturn", code / "requirements.txt"
    if not code.is_dir():
        fail(f"There is no folder {code}. Name the one that JobsFunction's CodeUri names: eachturn vendor FOLDER.")
    try:
        if copy.exists() and not _is_copy(copy):
            fail(f"{copy} was not made by eachturn vendor, so it was left alone. Move it away first.")
        files = library()
        if copy.exists():
            shutil.rmtree(copy)
        for path, content in files.items():
            (copy / path).parent.mkdir(parents=True, exist_ok=True)
            (copy / path).write_bytes(content)
        print(f"Copied eachturn to {inert(copy)}. Commit it with your code.")
        _require(requirements, dependencies())
    except (OSError, UnicodeError) as error:
        fail(f"{code} could not be brought up to date: {error}. Mend that, and run this again.")


def refresh(code: Path, needed: list[Requirement]) -> bool:
    """Renews the copy and adds the requirements that are missing. Returns whether it changed anything."""
    copy, requirements = code / "eachturn", code / "requirements.txt"
    try:
        uses_a_copy = "eachturn" not in _listed(requirements)
        is_stale = uses_a_copy and (not copy.exists() or _is_outdated(copy))
        if is_stale:
            vendor(code)
        return _require(requirements, dependencies() * uses_a_copy + needed) or is_stale
    except (OSError, UnicodeError) as error:
        fail(f"{code} could not be brought up to date: {error}. Mend that, and run this again.")


def needed_by(jobs: Iterable[Declaration]) -> list[Requirement]:
    """What the jobs' declarations need in the bundle, beside eachturn's own dependencies."""
    uses_pydantic = any(hasattr(job.params, "__pydantic_validator__") for job in jobs)
    return [Requirement("pydantic>=2.12")] * uses_pydantic


def requirement_problems(code: Path, needed: list[Requirement]) -> Iterator[str]:
    requirements = code / "requirements.txt"
    for each in _missing(requirements, needed):
        yield f"{requirements} lacks {each}, which a job's params need. Add it, or run: eachturn sync"
    yield from _pinned_out_of_range(requirements, needed)


def library() -> dict[str, bytes]:
    """The files that the function needs, by their paths in the package."""
    files = {
        path: content
        for path, content in _modules(INSTALLED).items()
        if not path.startswith(("cli/", "console/", "testing/", "_dev/", "_template/"))
    }
    return files | {"__init__.py": files["__init__.py"] + _FOOTER % _MARK, "py.typed": b""}


def dependencies() -> list[Requirement]:
    return [needed for needed in map(Requirement, requires("eachturn") or ()) if needed.marker is None]


def pins(needed: Iterable[Requirement]) -> str:
    """Requirements for the installed versions, which are the ones that the app's tests run on."""
    return "# What eachturn needs.\n" + "".join(f"{each.name}=={version(each.name)}\n" for each in needed)


def bundle_problems(code: Path) -> Iterator[str]:
    """Why `sam build` would make a function that cannot import eachturn, or not the one that was tested."""
    copy, requirements = code / "eachturn", code / "requirements.txt"
    listed, remedy = _listed(requirements), f"eachturn vendor {code}"
    if "eachturn" in listed:
        if not listed["eachturn"].url:
            yield (
                f"{requirements} asks an index for eachturn, which is on none: that could install a stranger's "
                f"package. Remove the line, and run: {remedy}"
            )
        return
    if not (copy / "handler.py").is_file():
        yield f"{code} holds no copy of eachturn, so the function could not start. Run: {remedy}"
        return
    if _is_outdated(copy):
        yield f"{copy}, which is deployed, differs from the installed eachturn, which is tested. Run: {remedy}"
    if missing := [needed.name for needed in _missing(requirements, dependencies())]:
        yield f"{requirements} lacks {', '.join(missing)}, which eachturn needs. Run: {remedy}"
    yield from _pinned_out_of_range(requirements, dependencies())


def _require(requirements: Path, wanted: list[Requirement]) -> bool:
    if missing := _missing(requirements, wanted):
        with requirements.open("a", encoding="utf-8") as file:
            file.write("\n" * bool(file.tell()) + pins(missing))
        print(f"Added to {inert(requirements)}: {', '.join(needed.name for needed in missing)}.")
    return bool(missing)


def _missing(requirements: Path, wanted: list[Requirement]) -> list[Requirement]:
    listed = _listed(requirements)
    return [needed for needed in wanted if canonicalize_name(needed.name) not in listed]


def _is_outdated(copy: Path) -> bool:
    return _is_copy(copy) and _modules(copy) | {"py.typed": b""} != library()


def _pinned_out_of_range(requirements: Path, wanted: list[Requirement]) -> Iterator[str]:
    listed = _listed(requirements)
    for needed in wanted:
        for pin in listed.get(canonicalize_name(needed.name), needed).specifier:
            if pin.operator == "==" and "*" not in pin.version and pin.version not in needed.specifier:
                yield f"{requirements} has {needed.name}{pin}, and eachturn needs {needed}. Change that line."


def _modules(package: Path) -> dict[str, bytes]:
    # git may change line endings as it checks a copy out.
    return {
        path.relative_to(package).as_posix(): path.read_bytes().replace(b"\r\n", b"\n")
        for path in sorted(package.rglob("*.py"))
    }


def _is_copy(folder: Path) -> bool:
    return (folder / "__init__.py").is_file() and _MARK in (folder / "__init__.py").read_bytes()


def _listed(requirements: Path, within: tuple[Path, ...] = ()) -> dict[str, Requirement]:
    """The packages that a requirements file names, itself or through `-r`. Other options and bare paths name none."""
    found: list[Requirement] = []
    is_readable = requirements.is_file() and requirements.resolve() not in within
    for line in requirements.read_text(encoding="utf-8-sig").splitlines() if is_readable else ():
        if included := re.match(r"\s*(?:-r|--requirement)[\s=]*(\S+)", line):
            found += _listed(requirements.parent / included[1], (*within, requirements.resolve())).values()
        with suppress(InvalidRequirement):
            found.append(Requirement(line.partition(" #")[0].partition(" --")[0].rstrip(" \\")))
    return {canonicalize_name(each.name): each for each in found}
