"""Checks what can be known of the app's databases before a deploy: passwords, certificates and the network.

Only settings that are written out in the app or the template are judged. A parameter or a secret may hold anything.
"""

import ipaddress
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import parse_qs, urlsplit

from eachturn._deploy.report import AppReport
from eachturn._deploy.sync_sections import server_of
from eachturn._deploy.template import Template
from eachturn._deploy.template_file import Node, as_text, at, long_form, of_function
from eachturn._model.app import App, Env, Postgres

# Where Lambda puts the function's code.
_TASK_ROOT = PurePosixPath("/var/task")
_RDS_ROOTS = "https://truststore.pki.rds.amazonaws.com/global/global-bundle.pem"
_RDS_SERVERS = ("AWS::RDS::DBInstance", "AWS::RDS::DBCluster")
_RDS_PROXIES = ("AWS::RDS::DBProxy", "AWS::RDS::DBProxyEndpoint")


def check_databases(template: Template, document: Node, app: App, report: AppReport) -> None:
    for name, database in app.databases.items():
        problems = _DeclaredDatabase(template, long_form(document), database).problems()
        report.problems += [f"The database {name!r} {problem}" for problem in problems]


class _DeclaredDatabase:
    def __init__(self, template: Template, document: Node, database: Postgres) -> None:
        self._template, self._document, self._database = template, document, database

    def problems(self) -> Iterator[str]:
        """Yields each problem, as the end of a sentence about the database. None quotes the URL."""
        text = self._text(self._database.url)
        try:
            url = urlsplit(text)
        except ValueError:
            url = None
        if url is None or (text and not url.scheme.startswith("postgres")):
            yield "has a url that cannot be read. Write it as postgresql://user@host/database."
            return
        host = (url.hostname or "") if self._database.host is None else self._text(self._database.host)
        if (url.password or "password" in parse_qs(url.query)) and not _is_this_machine(host):
            yield "has a password in its url, for all who read the code. Put the URL in a secret, and give secret_id."
        yield from self._ca_file_problems()
        _, server = server_of(self._document, self._written(self._database.host))
        is_proxy = at(server, "Type") in _RDS_PROXIES or bool(re.search(r"\.proxy-.*\.rds\.amazonaws\.com$", host))
        is_rds = at(server, "Type") in _RDS_SERVERS or (host.endswith(".rds.amazonaws.com") and not is_proxy)
        if is_rds and self._database.ca_file is None and self._database.sslmode not in ("require", "disable"):
            yield f"is on RDS, whose roots are not public. Save {_RDS_ROOTS} in the package, and name it in ca_file."
        is_closed = at(server, "Type") == "AWS::RDS::DBInstance" and (
            as_text(at(server, "Properties", "PubliclyAccessible")).lower() == "false"
        )
        if (is_proxy or is_closed or _is_private(host)) and not of_function(self._document, "VpcConfig"):
            yield "can be reached only from inside its VPC. Give JobsFunction a VpcConfig, and run: eachturn sync"

    def _ca_file_problems(self) -> Iterator[str]:
        """A file outside the function's code may come from a layer or an image, and so is not looked for."""
        given, package = self._text(self._database.ca_file), self._template.variables()["EACHTURN_APP"]
        path = _TASK_ROOT.joinpath(*package.split("."), given)
        if given and path.is_relative_to(_TASK_ROOT):
            file = self._template.code() / path.relative_to(_TASK_ROOT)
            if not (file.is_file() and b"-----BEGIN CERTIFICATE-----" in file.read_bytes()):
                yield f"has ca_file={given!r}, with no PEM certificate at {os.path.relpath(file)}. Put it there."

    def _written(self, setting: str | Env | None) -> Any:
        """The setting as the app or the template gives it: text, an intrinsic function or None."""
        if not isinstance(setting, Env):
            return setting
        return of_function(self._document, "Environment", "Variables", setting.name) or setting.default

    def _text(self, setting: str | Env | None) -> str:
        """The setting's value, or "" if only a deploy will tell it."""
        written = self._written(setting)
        return written if isinstance(written, str) and "{{resolve:" not in written else ""


def _is_this_machine(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _is_private(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_private and not _is_this_machine(host)
    return False
