"""An app in a folder of the test's own, with the templates that the test gives it."""

import sys

import pytest

from eachturn.enumerators import sequence


class Post:
    def __init__(self, stack, package):
        self.stack, self.package = stack, package

    def deploy(self, files=None, email=""):
        """`email` holds more arguments of the connection "news"."""
        app = f"from eachturn import *\napp = App(email={{'news': Email('news@example.com', {email})}})"
        named = {f"emails/{name}": text for name, text in (files or {}).items()}
        for name, text in {"__init__.py": app, "jobs/__init__.py": "", **named}.items():
            (self.package / name).parent.mkdir(parents=True, exist_ok=True)
            (self.package / name).write_text(text, encoding="utf-8")
        self.stack.deploy_app("post")

    def send(self, *emails, **options):
        """Runs a job with one row for each dict of `send_email`'s arguments."""

        @self.stack.define
        def mail(data, ctx):
            def send(n):
                ctx.sdk.send_email("news", **{"to": f"reader{n}@example.com", **emails[n]})

            ctx.job.each_in(lambda cursor: sequence(range(len(emails)), cursor=cursor), send, **options)

        return self.stack.run_to_end("mail")


@pytest.fixture
def post(stack, tmp_path, monkeypatch):
    (tmp_path / "post").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    yield Post(stack, tmp_path / "post")
    for name in ("post", "post.jobs"):
        sys.modules.pop(name, None)
