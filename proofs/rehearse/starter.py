"""The app that `eachturn init` makes, outside the checkout."""

import io
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path

from proofs import ministack
from proofs.rehearse import install
from proofs.rehearse.checks import expect, say
from proofs.rehearse.first_email import first_email
from proofs.rehearse.operate import Operator
from proofs.rehearse.project import Project

PARAMETERS = {
    "OwnerEmail": "owner@example.com",
    "NoticeSender": "jobs@example.com",
    "AppSender": "hello@example.com",
    # Slow enough for a pause or a cancel to arrive in mid-run.
    "SesSendRate": 4,
}
LAMBDA_BYTES = 250 * 2**20
ONLY_IN_EXTRAS = (
    *("eachturn/cli", "eachturn/console", "eachturn/testing", "eachturn/_dev"),
    *("typer", "rich", "yaml", "moto", "pytest", "starlette", "uvicorn", "sqlalchemy", "psycopg"),
)


def from_wheel(scratch: Path, without: str | None) -> None:
    with ministack.running(enforce_roles=True, log=scratch / "ministack.log") as aws:
        project, venv = _start(aws, scratch, install.wheel)
        _build(project)
        project.compile_bundle()
        aws.client("sesv2").create_email_identity(EmailIdentity="example.com")
        stack = project.deploy("shop", PARAMETERS)
        _find_bytecode(aws)
        if without:
            stack.take_from_role(without)
        Operator(project, stack, venv / "eachturn").work()


def from_git(scratch: Path, without: str | None) -> None:
    """Installs from git, and stops after the build: only the bundle depends on how eachturn was installed."""
    with ministack.running(log=scratch / "ministack.log") as aws:
        project, venv = _start(aws, scratch, install.git_url)
        shutil.rmtree(venv.parent)
        _build(project)


def _start(aws: ministack.Ministack, scratch: Path, origin: Callable[[Path], str]) -> tuple[Project, Path]:
    venv = install.install(scratch, origin)
    Project(aws, scratch).run(venv / "eachturn", "init", "shop")
    project = Project(aws, scratch / "shop")
    expect("The check", project.run(venv / "eachturn", "check").out.splitlines()[-1], "No problems.")
    tested = project.run(venv / "python", "-m", "pytest", "-q").out.splitlines()[-1]
    say(f"eachturn init shop, eachturn check, python -m pytest: {tested}")
    first_email(venv, project.directory)
    return project, venv


def _build(project: Project) -> None:
    project.build()
    # The starter has email templates, so it needs Jinja2 and Babel. It has no database.
    project.import_from_bundle("eachturn.handler", "shop.jobs.welcome", "stripe", "jinja2", "babel")
    size = sum(path.stat().st_size for path in project.bundle.rglob("*") if path.is_file())
    expect("Extras in the bundle", [name for name in ONLY_IN_EXTRAS if (project.bundle / name).exists()], [])
    expect("The bundle is under half of Lambda's limit", size < LAMBDA_BYTES / 2, True)
    say(f"the bundle is {size / 2**20:.0f} MB, holds no unused extras and imports on its own")


def _find_bytecode(aws: ministack.Ministack) -> None:
    s3 = aws.client("s3")
    (bucket,) = (bucket["Name"] for bucket in s3.list_buckets()["Buckets"])
    largest = max(s3.list_objects_v2(Bucket=bucket)["Contents"], key=lambda found: found["Size"])
    with zipfile.ZipFile(io.BytesIO(s3.get_object(Bucket=bucket, Key=largest["Key"])["Body"].read())) as uploaded:
        expect("Bytecode was uploaded", "eachturn/__pycache__/handler.cpython-313.pyc" in uploaded.namelist(), True)
        size = sum(file.file_size for file in uploaded.infolist())
    expect("The compiled bundle is under half of Lambda's limit", size < LAMBDA_BYTES / 2, True)
    say(f"compiled after the build, the bundle was uploaded with its bytecode: {size / 2**20:.0f} MB")
