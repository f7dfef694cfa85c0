"""What the harness does where PostgreSQL is not wanted, or not there."""

import subprocess
import sys
from pathlib import Path

import pytest

from eachturn import App, Postgres, SetupError
from eachturn.testing import Stack, postgres_server

TEMPLATE = Path(__file__).parents[2] / "template.yaml"


def test_the_stack_of_an_app_with_no_database_imports_no_driver():
    script = f"""if True:
        import sys, eachturn._dev.pages
        from eachturn.testing import Stack
        with Stack({str(TEMPLATE)!r}) as stack:
            stack.fill("vendors", [{{}}])
            stack.define(lambda data, ctx: ctx.sdk.create("vendors", {{}}), name="add")
            stack.run_to_end("add")
            assert len(stack.rows("vendors")) == 2
        assert not {{"sqlalchemy", "psycopg"}} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_app_with_a_database_and_no_server_fails_and_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv(postgres_server.GIVEN_URL, raising=False)
    monkeypatch.setattr(postgres_server, "_DEBIAN", tmp_path)
    # An earlier test of this process may have started a server.
    monkeypatch.setattr("eachturn.testing.deployment.own_server", postgres_server.own_server.__wrapped__)
    with Stack(TEMPLATE) as stack, pytest.raises(SetupError, match=r"apt-get install postgresql.*TEST_POSTGRES_URL"):
        stack.deploy_app(App(databases={"main": Postgres(secret_id="shop/db")}))
