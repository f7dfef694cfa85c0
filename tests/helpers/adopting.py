"""Running the command line in this process, in a new app's folder."""

import re
import shutil
import sys
from pathlib import Path

from typer.testing import CliRunner

from eachturn.cli.commands import app


def eachturn(*arguments):
    try:
        return CliRunner().invoke(app, arguments, catch_exceptions=False)
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] in ("shop", "jobs")]:
            del sys.modules[name]
        sys.path_importer_cache.clear()


def as_first_released(folder):
    """Gives a new app the template and the job that the first release's `eachturn init` wrote."""
    shutil.copy(Path(__file__).parents[1] / "data/released_starter.yaml", Path(folder, "template.yaml"))
    shutil.rmtree(Path(folder, "template.eachturn"))
    job = Path(folder, "src/shop/jobs/welcome.py")
    job.write_text(re.sub(r"(?m)^@job.*\n", "", job.read_text()).replace("params.message", "Params.message"))


def edit(path, old, new):
    text = Path(path).read_text()
    assert text.count(old) == 1, f"{path} holds {old!r} {text.count(old)} times"
    Path(path).write_text(text.replace(old, new))
