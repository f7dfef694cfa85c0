"""`eachturn init`, `eachturn --version`, and the copy of eachturn that an app deploys."""

import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import Distribution
from pathlib import Path

import pytest

from adopting import eachturn, edit
from eachturn import BadEvent
from eachturn.testing import Stack

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_a_new_apps_template_is_short_and_needs_no_sync():
    assert eachturn("init", "shop").exit_code == 0
    text = Path("shop/template.yaml").read_text()
    assert len(text.splitlines()) < 60
    assert not re.search('invoic|sample|__app__|"action"', text)
    assert eachturn("sync", "--template", "shop/template.yaml").stdout == "Everything is up to date.\n"


def test_an_app_for_postgresql_has_nothing_of_the_dynamodb_sample_and_needs_no_sync():
    assert "src/shop/jobs/bill.py" in eachturn("init", "shop", "--postgres").stdout
    own = [text.decode() for path, text in files().items() if "eachturn" not in path.parts]
    assert not re.search("(?i)welcome|CustomersTable|__app__|__job__", "".join(own))
    assert eachturn("sync", "--template", "shop/template.yaml").stdout == "Everything is up to date.\n"


def test_an_app_for_postgresql_is_refused_without_its_extra(monkeypatch):
    installed = Distribution.from_name
    monkeypatch.setattr(Distribution, "from_name", lambda name: installed(name.replace("psycopg", "psycopg-absent")))
    result = eachturn("init", "shop", "--postgres")
    assert (result.exit_code, files()) == (2, {})
    assert "Install eachturn again, as eachturn[cli,postgres]." in result.stderr


def test_a_name_becomes_a_package_and_a_stack_and_every_event_is_one_that_the_function_takes():
    eachturn("init", "teams/Corner_shop-2")
    folder = Path("teams/Corner_shop-2")
    assert 'stack_name = "Corner-shop-2"' in (folder / "samconfig.toml").read_text()
    assert (folder / "src/corner_shop_2/jobs/welcome.py").is_file()
    events = {path.stem: json.loads(path.read_text()) for path in (folder / "events").iterdir()}
    with Stack(folder / "template.yaml") as stack:
        stack.fill("customers", [{"name": "Ana", "email": "no address", "status": "new"}])
        stack.invoke(events.pop("try"))
        assert stack.invoke(events.pop("run_now")).status == stack.invoke(events.pop("status")).status == "partial"
        stack.invoke(events.pop("retry_failed"))
        statuses = [stack.invoke(events.pop(name)).status for name in ("pause", "resume", "cancel")]
        for name in ("approve", "reject"):
            with pytest.raises(BadEvent, match=f"no run that {name} applies to"):
                stack.invoke(events.pop(name))
    assert (statuses, events) == (["paused", "queued", "cancelled"], {})


@pytest.mark.parametrize("mine", ["shop", "shop/template.yaml", "shop/tests", "shop/src/eachturn/mine.py"])
def test_init_writes_nothing_if_anything_is_in_its_way(mine):
    Path(mine).parent.mkdir(parents=True, exist_ok=True)
    Path(mine).write_text("mine")
    result = eachturn("init", "shop")
    assert (result.exit_code, files()) == (2, {Path(mine): b"mine"})
    assert "already exists, so nothing was written" in result.stderr


def test_init_may_fill_the_present_folder(monkeypatch):
    Path("shop").mkdir()
    monkeypatch.chdir("shop")
    Path("notes.txt").write_text("mine")
    assert (eachturn("init", ".").exit_code, eachturn("check").exit_code) == (0, 0)


@pytest.mark.parametrize(
    "name", ["2shop", "my shop", "café", "a" * 51, "email", "class", "boto3", "eachturn", "\x1b[2J"]
)
def test_a_name_that_would_not_work_is_refused_in_one_line(name):
    result = eachturn("init", name)
    assert (result.exit_code, files()) == (2, {})
    assert re.fullmatch(r"Error: [^\n\x1b]+\n", result.stderr)


def test_the_code_folder_holds_eachturn_without_its_extras_and_asks_no_index_for_it():
    eachturn("init", "shop")
    assert not {"cli", "testing", "_deploy"} & {path.name for path in Path("shop/src/eachturn").iterdir()}
    pins = re.findall(r"(?m)^([\w-]+)==", Path("shop/src/requirements.txt").read_text())
    assert {"boto3", "stripe"} <= set(pins)
    assert not {"eachturn", "typer", "moto", "pytest"} & set(pins)
    # With src first on the path, as pytest's `pythonpath` puts it, the copy runs and the extras are still found.
    script = "import eachturn.handler, eachturn.testing.plugin; print(eachturn.handler.__file__)"
    path = os.pathsep.join(["shop/src", str(ROOT / "src")])
    found = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": path}, text=True)
    assert Path(found.strip()).samefile("shop/src/eachturn/handler.py")


def test_sync_renews_an_old_copy_and_keeps_the_apps_own_requirements(monkeypatch):
    eachturn("init", "shop")
    monkeypatch.chdir("shop")
    edit("src/eachturn/handler.py", "_RESERVE = ", "_RESERVE = 1 + ")
    edit("src/eachturn/__init__.py", "Copied by `eachturn sync`", "Copied by `eachturn vendor`")
    Path("src/eachturn/dropped.py").write_text("")
    Path("src/requirements.txt").write_text("--no-binary six\nBoto3>=1.41  # mine")
    assert eachturn("check").stdout.count("Run: eachturn sync") == 2

    assert eachturn("sync").exit_code == 0

    assert not Path("src/eachturn/dropped.py").exists()
    assert eachturn("check").exit_code == 0
    requirements = Path("src/requirements.txt").read_text()
    assert requirements.startswith("--no-binary six\nBoto3>=1.41  # mine\n")
    assert "boto3==" not in requirements


def test_sync_leaves_alone_a_folder_that_it_did_not_make(monkeypatch):
    eachturn("init", "shop")
    monkeypatch.chdir("shop")
    Path("src/eachturn/__init__.py").write_text("mine")
    assert (eachturn("sync").exit_code, Path("src/eachturn/__init__.py").read_text()) == (0, "mine")


def test_the_version_is_the_projects_and_heads_the_changelog():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    result = eachturn("--version")
    assert (result.exit_code, result.stdout) == (0, f"eachturn {version}\n")
    assert re.findall(r"(?m)^## (\S+)", (ROOT / "CHANGELOG.md").read_text())[0] == version
