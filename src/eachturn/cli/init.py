"""`eachturn init`: a new app."""

import keyword
import re
import runpy
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from eachturn._deploy import bundle
from eachturn._deploy.sync_plan import plan_for
from eachturn._model.jobs import declaration_of
from eachturn.cli import fail
from eachturn.errors import inert

_STARTER = Path(__file__).with_name("starter")


def init(name: Path) -> None:
    label = name.resolve().name
    package = _package(label, name)
    files = {name / path: content for path, content in _files(package, label.replace("_", "-")).items()}
    folders = {folder for path in files for folder in path.parents}
    try:
        taken = [path for path in [*files, name / "src/eachturn"] if path.exists() or path.is_symlink()]
        if taken := taken + [folder for folder in folders if folder.exists() and not folder.is_dir()]:
            fail(f"{min(taken)} already exists, so nothing was written. Choose another name, or move it away.")
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.write(content)
    except OSError as error:
        fail(f"{error.filename} cannot be written: {error.strerror}. Choose a folder that you can write to.")
    print(f"Made {inert(name)}, with the job src/{package}/jobs/welcome.py. Next, in that folder:\n")
    print("  eachturn dev\n  eachturn check\n  python -m pytest\n\nIts README.md says how to deploy.")


def _package(label: str, folder: Path) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,49}", label):
        fail(f"{label!r:.80} cannot name a package and a stack. Use up to 50 letters, digits, - and _, a letter first.")
    package = label.lower().replace("-", "_")
    elsewhere = [entry for entry in sys.path if not Path(entry).resolve().is_relative_to(folder.resolve())]
    installed = PathFinder.find_spec(package, elsewhere)
    reserved = {"eachturn", "tests", "events", "src", *sys.stdlib_module_names, *keyword.kwlist}
    if package in reserved or (installed and installed.origin):
        fail(f"The name {package!r} already means something to Python here. Choose another, such as {package}-jobs.")
    return package


def _files(package: str, stack: str) -> dict[str, bytes]:
    def named(text: str) -> str:
        return text.replace("__app__", package).replace("__stack__", stack)

    texts = {
        path.relative_to(_STARTER / "app").as_posix().removesuffix(".txt"): path.read_text(encoding="utf-8")
        for path in (_STARTER / "app").rglob("*.txt")
    }
    texts["src/requirements.txt"] = bundle.pins(bundle.dependencies())
    texts |= _generated(texts)
    library = {f"src/eachturn/{path}": content for path, content in bundle.library().items()}
    return {named(path): named(text).encode() for path, text in texts.items()} | library


def _generated(texts: dict[str, str]) -> dict[str, str]:
    """The files that `eachturn sync` would write for the starter, worked out before anything is on disk."""
    source = _STARTER / "app/src/__app__"
    app = runpy.run_path(str(source / "__init__.py.txt"))["app"]
    jobs = {"welcome": declaration_of(runpy.run_path(str(source / "jobs/welcome.py.txt"))["handler"])}
    return plan_for(Path("template.yaml"), texts["template.yaml"], "__app__", app, jobs).texts()
