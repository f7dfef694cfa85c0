"""The settings that libpq connects with: the address, the password or IAM token, and TLS."""

from __future__ import annotations

import ipaddress
import os
from importlib import import_module
from pathlib import Path
from typing import Any

import certifi
import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict

from eachturn._model.app import Postgres, resolve
from eachturn._store.runtime import Runtime, read_secret
from eachturn.errors import SetupError

Login = dict[str, Any]

_CODE = "DATABASE_SETUP"
# The fields of a secret that RDS writes, and libpq's name for each.
_SECRET_FIELDS = {"username": "user", "password": "password", "host": "host", "port": "port", "dbname": "dbname"}
_SCHEMES = ("postgres", "postgresql")


def login_for(runtime: Runtime, name: str, declaration: Postgres) -> Login:
    """Returns the settings for one new connection. They hold the password, so they must not be logged."""
    subject = f"the database {name!r}"
    if (stand_in := runtime.transport.database_url(name)) is not None:
        return _from_url(stand_in, f"The test server's URL for {subject}")
    login: Login = {}
    if declaration.url is not None:
        login = _from_url(resolve(declaration.url), f"The url of {subject}")
    elif declaration.secret_id is not None:
        login = _from_secret(runtime, resolve(declaration.secret_id), subject)
    given = {"host": declaration.host, "port": declaration.port, "dbname": declaration.database}
    for setting, value in (given | {"user": declaration.user}).items():
        if value is not None:
            login[setting] = str(value) if isinstance(value, int) else resolve(value)
    # libpq would fill these in from the environment, and might reach a database that nobody meant.
    for setting, argument in (("host", "host"), ("dbname", "database"), ("user", "user")):
        if not login.get(setting):
            raise SetupError(f"Nothing names the {argument} of {subject}. Give Postgres({argument}=...).", code=_CODE)
    # In a URL, a password with an unescaped "/" or "@" is read as part of the port or the host.
    ports = str(login.setdefault("port", "5432")).split(",")
    if not all(port.isdecimal() for port in ports if port) or "@" in login["host"] + login["dbname"]:
        raise SetupError(
            f"The host, port or name of {subject} is not valid. In a URL, percent-encode the password.", code=_CODE
        )
    if declaration.iam:
        make_token = runtime.client("rds").generate_db_auth_token
        login["password"] = make_token(DBHostname=login["host"], Port=login["port"], DBUsername=login["user"])
    return _with_tls(runtime, login, declaration, subject)


def _from_url(url: str, subject: str) -> Login:
    scheme, _, rest = url.strip().partition("://")
    # SQLAlchemy's URLs name a driver, as in postgresql+psycopg2://.
    if rest and scheme.partition("+")[0] in _SCHEMES:
        try:
            return conninfo_to_dict(f"postgresql://{rest}")
        except (psycopg.Error, UnicodeError):
            pass  # The error quotes the URL, so it must not become the context of the next one.
    raise SetupError(
        f"{subject} is not a URL that libpq reads. Write postgresql://user:password@host:5432/database, and "
        "percent-encode the password.",
        code=_CODE,
    )


def _from_secret(runtime: Runtime, secret_id: str, subject: str) -> Login:
    if "://" in secret_id:
        raise SetupError(f"The secret_id of {subject} is a URL. Put it in Secrets Manager, and name that.", code=_CODE)
    text = read_secret(runtime, secret_id, code=_CODE).strip()
    if text.startswith(_SCHEMES):
        return _from_url(text, f"The secret {secret_id!r}")
    try:
        fields = msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError:
        fields = {}
    if not fields.get("password"):
        raise SetupError(
            f"The secret {secret_id!r} holds no login for {subject}. Store JSON with username and password in it, or "
            "a postgresql:// URL.",
            code=_CODE,
        )
    return {setting: str(fields[field]) for field, setting in _SECRET_FIELDS.items() if fields.get(field)}


def _with_tls(runtime: Runtime, login: Login, declaration: Postgres, subject: str) -> Login:
    """Always sets sslmode, since libpq's default verifies nothing and falls back to plain text."""
    roots = resolve(declaration.ca_file) if declaration.ca_file else login.get("sslrootcert")
    login.pop("sslrootcert", None)
    if declaration.sslmode is not None:
        login["sslmode"] = declaration.sslmode
    elif roots or not _is_on_this_machine(login):
        login["sslmode"] = "verify-full"
    if login.setdefault("sslmode", "prefer").startswith("verify"):
        # psycopg's wheel does not find the system's roots, so certifi's stand in for them.
        login["sslrootcert"] = certifi.where() if roots in (None, "", "system") else _ca_path(runtime, roots, subject)
    # libpq prefers GSSAPI's encryption to TLS, and would then check no certificate.
    return login | {"gssencmode": "disable"}


def _is_on_this_machine(login: Login) -> bool:
    places = filter(None, [login["host"], login.get("hostaddr") or os.environ.get("PGHOSTADDR")])
    return all(map(_is_loopback, ",".join(places).split(",")))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.startswith("/")


def _ca_path(runtime: Runtime, given: str, subject: str) -> str:
    folders = getattr(import_module(runtime.settings.app), "__path__", ())
    path = Path(next(iter(folders), ""), given)
    if not path.is_file():
        raise SetupError(
            f"The ca_file of {subject} is not at {path}. Put it in the app's package, so that it is deployed.",
            code=_CODE,
        )
    return str(path)
