"""eachturn as a user gets it: in a venv outside the checkout, from a wheel or from a git URL."""

import os
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path

from proofs.rehearse.checks import Failed, expect, say
from proofs.tools import ROOT, UV


def install(scratch: Path, origin: Callable[[Path], str]) -> Path:
    """Returns the venv's `bin` directory. The source of the install is deleted, so nothing can depend on it."""
    source, venv = scratch / "source", scratch / "venv"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    url = origin(source)
    _run(UV, "venv", "--python", sys.executable, venv, cwd=scratch)
    wanted = f"eachturn[cli,console,testing] @ {url}"
    _run(UV, "pip", "install", "--compile-bytecode", "--python", venv, wanted, cwd=scratch)
    shutil.rmtree(source)
    say(f"installed from {url}")
    return venv / "bin"


def wheel(source: Path) -> str:
    _run(UV, "build", cwd=source)
    (built,) = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(built) as archive:
        names = archive.namelist()
    expect("The wheel's packages", {name.split("/")[0] for name in names if ".dist-info/" not in name}, {"eachturn"})
    expect("The wheel is typed", "eachturn/py.typed" in names, True)
    say(f"built a wheel of {built.stat().st_size / 1000:.0f} kB")
    return built.as_uri()


def git_url(source: Path) -> str:
    git = ("git", "-c", "user.name=proof", "-c", "user.email=proof@example.com", "-c", "commit.gpgsign=false")
    for arguments in (("init",), ("add", "."), ("commit", "-m", "Snapshot")):
        _run(*git, *arguments, cwd=source)
    return f"git+{source.as_uri()}"


def _run(*command: str | Path, cwd: Path) -> None:
    # A git hook's own variables would point these commands at the checkout.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    if done.returncode:
        raise Failed(f"`{' '.join(map(str, command))}` exited with {done.returncode}:\n{done.stdout}{done.stderr}")
