"""`python -m proofs.install`: a new user's first minutes outside the checkout, from a wheel and from a git URL."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from proofs.rehearse.checks import Failed, expect, say
from proofs.tools import ROOT, UV, installed

LAMBDA_BYTES = 250 * 2**20
ONLY_IN_EXTRAS = ("eachturn/cli", "eachturn/testing", "typer", "rich", "aws_croniter", "yaml", "moto", "pytest")


def main() -> None:
    try:
        for origin in (_wheel, _git_url):
            with tempfile.TemporaryDirectory(prefix="install-") as name:
                scratch = Path(name)
                source = _snapshot(scratch / "source")
                venv = _install(scratch, origin(source))
                shutil.rmtree(source)
                _build(_start(scratch, venv))
    except Failed as failure:
        raise SystemExit(f"The install failed. {failure}") from None
    say("both installs passed")


def _run(*command: str | Path, cwd: Path, **settings: str) -> str:
    own = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "PYTHONPATH", "GIT_"))}
    environment = own | {"AWS_EC2_METADATA_DISABLED": "true"} | settings
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    if done.returncode:
        raise Failed(f"`{' '.join(map(str, command))}` exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def _snapshot(source: Path) -> Path:
    """What a build reads, as it is in the work tree."""
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "template.yaml", ".gitignore"):
        shutil.copy(ROOT / name, source)
    return source


def _wheel(source: Path) -> str:
    _run(UV, "build", cwd=source)
    (wheel,) = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    expect("The wheel's packages", {name.split("/")[0] for name in names if ".dist-info/" not in name}, {"eachturn"})
    expect("The wheel is typed", "eachturn/py.typed" in names, True)
    say(f"built a wheel of {wheel.stat().st_size / 1000:.0f} kB")
    return wheel.as_uri()


def _git_url(source: Path) -> str:
    git = ("git", "-c", "user.name=proof", "-c", "user.email=proof@example.com", "-c", "commit.gpgsign=false")
    for arguments in (("init",), ("add", "."), ("commit", "-m", "Snapshot")):
        _run(*git, *arguments, cwd=source)
    return f"git+{source.as_uri()}"


def _install(scratch: Path, url: str) -> Path:
    venv = scratch / "venv"
    _run(UV, "venv", "--python", sys.executable, venv, cwd=scratch)
    _run(UV, "pip", "install", "--python", venv, f"eachturn[cli,testing] @ {url}", cwd=scratch)
    say(f"installed from {url}")
    return venv / "bin"


def _start(scratch: Path, venv: Path) -> Path:
    app = scratch / "shop"
    _run(venv / "eachturn", "init", "shop", cwd=scratch)
    expect("The check", _run(venv / "eachturn", "check", cwd=app).splitlines()[-1], "No problems.")
    tested = _run(venv / "python", "-m", "pytest", "-q", cwd=app).splitlines()[-1]
    say(f"eachturn init shop, eachturn check, python -m pytest: {tested}")
    shutil.rmtree(venv.parent)
    return app


def _build(app: Path) -> None:
    tools, settings = installed("sam"), app.parent / "sam-settings"
    settings.mkdir()
    # A recent time here stops SAM from asking the network for a newer version.
    (settings / "metadata.json").write_text(json.dumps({"lastVersionCheck": time.time()}))
    environment = {
        "PATH": os.pathsep.join((str(tools), os.environ["PATH"])),
        "__SAM_CLI_APP_DIR": str(settings),
        "SAM_CLI_TELEMETRY": "0",
    }
    _run(tools / "sam", "build", cwd=app, **environment)
    bundle = app / ".aws-sam" / "build" / "JobsFunction"
    size = sum(path.stat().st_size for path in bundle.rglob("*") if path.is_file())
    _run(
        tools / "python", "-SPBc", "import eachturn.handler, shop.jobs.welcome, stripe", cwd=app, PYTHONPATH=str(bundle)
    )
    expect("Extras in the bundle", [name for name in ONLY_IN_EXTRAS if (bundle / name).exists()], [])
    expect("The bundle is under half of Lambda's limit", size < LAMBDA_BYTES / 2, True)
    say(f"with that source and its venv deleted, sam build made a bundle of {size / 2**20:.0f} MB that imports alone")


if __name__ == "__main__":
    main()
