"""What an app declares, its tables and its connections, and the values that a job passes to the sdk."""

from __future__ import annotations

import ipaddress
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field
from inspect import iscoroutinefunction
from typing import Any, TypeVar

from eachturn._model.declared_limits import Limits, check_limits
from eachturn._model.limits import DAY, KEEP_DAYS, MIN_KEEP_RUNS_DAYS
from eachturn.errors import SetupError

# A row of a table: its values by column name.
Row = dict[str, Any]
T = TypeVar("T")

_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")
_MAX_ANSWER_BYTES = 100_000_000
#: Tables: `find_by` may name {count} columns.
_MAX_FIND_BY = 5
_SSL_MODES = ("verify-full", "verify-ca", "require", "disable")


@dataclass(frozen=True)
class Env:
    """An environment variable, read when it is first needed."""

    name: str
    _: KW_ONLY
    default: str | None = None


def resolve(setting: str | Env) -> str:
    if isinstance(setting, str):
        return setting
    value = os.environ.get(setting.name, "").strip() or setting.default
    if value is None:
        raise SetupError(
            f"The environment variable {setting.name} is not set. "
            "Run `eachturn sync`, or add it under JobsFunction's Environment in template.yaml, and deploy."
        )
    return value


@dataclass(frozen=True)
class Table:
    """An existing table, whose keys are read from the table itself.

    It is in DynamoDB, unless `database` names one of `App(databases=...)`. There, `name` is `table` or `schema.table`
    in its exact case, and the table needs a primary key.

    - `created` is the column that holds a row's creation time, in any format that sorts. On PostgreSQL, loops and lists
      come in its order, with NULL last, so give a large table an index on it. Without it they come in the order of the
      primary key.
    - `indexes` are those that a read may choose, when its filters give an index's first column. It then has that order.
      No other is chosen, since a DynamoDB index leaves out the rows that lack its columns.
    - `fixed` has values that every row has, such as its type in a single-table design. They are added to every filter,
      condition and `create`.
    - `org_column` says which organisation a row belongs to. A run for one organisation reads and writes only its rows:
      another's looks as if it were missing, and a table with no `org_column` is refused. The `key` of `send_email` and
      `with_idempotency` is shared by the whole stack, and one that another organisation has used raises `OutOfReach`.
    - `find_by` names up to 5 columns, such as `["email"]`, by which `find` and `forget` lead to a row's emails, calls
      and failures. Only a digest of the value is stored, for one more write unit a column with each of those.

    On PostgreSQL, a value in a filter is converted to its column's type, and refused if it has no such form. A date, a
    time or a UUID may be given as text, and a `timestamp` with no time zone is taken to hold UTC. NULL counts as
    missing. Text is compared by code point, whatever the collation: `citext` with its case, and `char(n)` without its
    padding. An enum takes no `lt`, `gt` or `between`. A float that is not finite is read as a `Decimal`. A range, a
    type that the driver does not know, and a date that Python cannot hold, such as `infinity`, are read as text.
    """

    name: str | Env
    _: KW_ONLY
    database: str | None = None
    created: str | None = None
    indexes: Sequence[str] = ()
    fixed: Mapping[str, Any] = field(default_factory=dict)
    org_column: str | None = None
    find_by: Sequence[str] = ()

    def __post_init__(self) -> None:
        _refuse_one_string("indexes", self.indexes)
        check_find_by(self.find_by)


@dataclass(frozen=True, kw_only=True)
class Postgres:
    """A PostgreSQL database. It needs the extra `eachturn[postgres]`. There are three ways to log in.

    - `secret_id` names a secret in Secrets Manager. It holds a URL, or JSON with `username` and `password`, and perhaps
      `host`, `port` and `dbname`. It is read again after a refused login, so it may rotate. One that RDS manages also
      needs `host` and `database`.
    - `iam=True` logs in as `user` with a token for RDS or RDS Proxy, made from the function's role.
    - `url` is a whole `postgresql://` URL.

    `host`, `port` (5432), `database` and `user` take the place of what the secret or the URL says.

    The server's certificate and name are verified, unless the host is this machine. `ca_file` is a PEM file, relative
    to the app's package, with the roots to trust in place of the public ones. RDS and Aurora need AWS's bundle there,
    and RDS Proxy needs none. Only `sslmode`, such as "require" or "disable", weakens the check: a URL's own cannot.

    Each write is recorded in the table `eachturn_markers`, in the schema `markers_schema`. It is created on first use
    if the role may, and `eachturn markers-sql` prints its SQL for a migration.

    `eachturn sync` grants reading the secret. Add `kms:Decrypt` yourself if it is under a KMS key of your own. For
    `iam`, it grants `rds-db:connect` as `user`: on the template's own server if `host` is its endpoint, or else on any
    in the account and region.

    Each thread of each lane may hold a connection. Nothing outlives a transaction, so PgBouncer's transaction mode
    works.
    """

    secret_id: str | Env | None = None
    url: str | Env | None = field(default=None, repr=False)
    iam: bool = False
    host: str | Env | None = None
    port: int | str | Env | None = None
    database: str | Env | None = None
    user: str | Env | None = None
    ca_file: str | Env | None = None
    sslmode: str | None = None
    markers_schema: str = "public"

    def __post_init__(self) -> None:
        if (self.secret_id is not None) + (self.url is not None) + bool(self.iam) != 1:
            raise SetupError("Postgres needs one way to log in. Give exactly one of secret_id, url and iam=True.")
        if self.iam and None in (self.host, self.user, self.database):
            raise SetupError("Postgres(iam=True) also needs host, user and database.")
        if self.sslmode is not None and self.sslmode not in _SSL_MODES:
            raise SetupError(f"sslmode is {self.sslmode!r}. Give one of {', '.join(_SSL_MODES)}.")
        if self.port is not None and not isinstance(self.port, str | Env):
            check_range("port", self.port, 1, 65_535)


@dataclass(frozen=True)
class Email:
    """A sender verified in SES. With `redirect_to`, all its mail goes to that address instead.

    With `configuration_set`, its mail is sent through that SES configuration set in place of the stack's.

    `locale` is the language of the default templates, and is used for a row whose own locale has none.

    With `contact_list`, the name of the account's list in SES, SES adds the one-click unsubscribe headers, hosts the
    page, and drops mail to those who have left. With `topic` they leave that topic, and without it the whole list.
    Each email then has one address in `to`, and no cc or bcc. Its text and HTML may hold `{{amazonSESUnsubscribeUrl}}`
    twice in all. Create the list yourself: if a stack owned it, deleting the stack would erase every opt-out.
    Redirected mail is sent without the list and with a dead link, so that a tester's click unsubscribes nobody.
    """

    sender: str | Env
    redirect_to: str | Env | None = None
    configuration_set: str | Env | None = None
    _: KW_ONLY
    locale: str = "en_US"
    contact_list: str | Env | None = None
    topic: str | Env | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.locale, str):
            raise SetupError(f"locale is {self.locale!r}. Give a locale, such as 'en_GB' or 'pt'.")
        for name in ("contact_list", "topic"):
            value = getattr(self, name)
            if not (isinstance(value, Env | None) or (isinstance(value, str) and _HEADER_NAME.fullmatch(value))):
                raise SetupError(f"{name} is {value!r}. Give its name in SES, of letters, digits, - and _.")
        if self.topic is not None and self.contact_list is None:
            raise SetupError("Email has a topic and no contact_list. Name the list in SES that holds the topic.")


@dataclass(frozen=True)
class Stripe:
    """A Stripe API key kept in Secrets Manager. With `livemode`, an API key of the other mode is refused.

    `repeatable` says that repeats of its calls are harmless, so that a later run may take a row that did not finish.
    """

    secret_id: str | Env
    livemode: bool | None = None
    _: KW_ONLY
    repeatable: bool = False


@dataclass(frozen=True, kw_only=True)
class HookPlace:
    """The turn or row that a hook is called for. `row` is the row's uid, and is left out of the repr."""

    job: str
    run: str
    turn: int
    org: str | None = None
    step: str | None = None
    row: str | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class FailureReport:
    """Why a row or a turn failed.

    `error` has the type's name and the stack of what was `raised`, but no message or variable, which can quote a row.
    Its message is the `code`. A hook's context manager is exited with the same kind of copy.
    """

    place: HookPlace
    code: str
    error: Exception
    raised: BaseException = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class App:
    """The tables and connections that an app's jobs use, by name.

    With `publish_notices`, the owner's notices also go to the stack's SNS topic. With `keep_runs_days`, a run's record
    is deleted that long after the run ended or stopped. `eachturn sync` carries both into the template.

    `limits` is the default for every job. A job's own take its place, field by field.

    The four hooks are for [error reporting and tracing](../guides/deploying.md#report-errors-to-sentry).

    - `on_row_failed` gets a `FailureReport` when a row has failed. After a crash it may be called again for that row.
    - `on_turn_failed` gets one when a turn has failed or stopped its run, and that is stored. A hold is no failure.
    - `around_row` gets a `HookPlace`, and returns a context manager. That is entered around each call of a row's
      function, on the row's thread.
    - `around_turn` does the same around each turn and its other hooks. Flush there, since Lambda may freeze afterwards.

    A hook cannot change a run. What it raises is logged as `hook.failed`, and its context manager cannot swallow an
    error. Its time counts towards the turn's and nothing interrupts it, so give its calls time-outs. A try calls no
    hooks, and a turn that is killed reports nothing to them.
    """

    tables: Mapping[str, Table] = field(default_factory=dict)
    databases: Mapping[str, Postgres] = field(default_factory=dict)
    email: Mapping[str, Email] = field(default_factory=dict)
    stripe: Mapping[str, Stripe] = field(default_factory=dict)
    http: Mapping[str, Http | Webhooks] = field(default_factory=dict)
    buckets: Mapping[str, Bucket] = field(default_factory=dict)
    limits: Limits | None = None
    publish_notices: bool = False
    keep_runs_days: int | None = None
    on_row_failed: Callable[[FailureReport], object] | None = None
    on_turn_failed: Callable[[FailureReport], object] | None = None
    around_row: Callable[[HookPlace], AbstractContextManager[object]] | None = None
    around_turn: Callable[[HookPlace], AbstractContextManager[object]] | None = None

    def __post_init__(self) -> None:
        check_limits(self.limits)
        for name in ("on_row_failed", "on_turn_failed", "around_row", "around_turn"):
            if (hook := getattr(self, name)) is not None and (not callable(hook) or iscoroutinefunction(hook)):
                raise SetupError(f"{name} is {hook!r}. Give a plain function that takes one argument.")
        if self.keep_runs_days is not None:
            check_range("keep_runs_days", self.keep_runs_days, MIN_KEEP_RUNS_DAYS, 36_500)
        for table in self.tables.values() if isinstance(self.tables, Mapping) else ():
            if isinstance(table, Table) and table.database is not None:
                declared(self.databases, table.database, "database", "databases")


def groups_of(app: App) -> dict[str, Mapping[str, Any]]:
    """The app's tables, and its connections of each kind, by the name of their argument."""
    return {
        "tables": app.tables,
        "databases": app.databases,
        "email": app.email,
        "stripe": app.stripe,
        "http": app.http,
        "buckets": app.buckets,
    }


def declared(choices: Mapping[str, T], name: str, what: str, argument: str) -> T:
    """Looks up one of the app's tables or connections by name, or raises an error that lists the choices."""
    if not isinstance(name, str) or name not in choices:
        known = f"Use one of {', '.join(sorted(choices))}, or add" if choices else "Add"
        raise SetupError(f"The app has no {what} {name!r}. {known} it to App({argument}=...).")
    return choices[name]


def check_range(name: str, value: object, least: float, most: float, *, whole: bool = True) -> None:
    kinds = int if whole else (int, float)
    if isinstance(value, bool) or not isinstance(value, kinds) or not least <= value <= most:
        raise SetupError(f"{name} is {value!r}. Give a {'whole ' * whole}number from {least:,} to {most:,}.")


class _Remove:
    def __repr__(self) -> str:
        return "REMOVE"


REMOVE: Any = _Remove()
"""As a value in an update: takes the column off the row."""


@dataclass(frozen=True)
class Add:
    """As a value in an update: adds `n` to the column, which counts as 0 when it is missing."""

    n: Any


@dataclass(frozen=True)
class Attachment:
    """A file to send with an email. Without `content_type`, SES goes by the file's name."""

    filename: str
    content: bytes | str
    content_type: str | None = None


@dataclass(frozen=True)
class Bucket:
    """An S3 bucket for `sdk.write_results`. `prefix` starts every key, and `eachturn sync` grants only those keys."""

    name: str | Env
    _: KW_ONLY
    prefix: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.name, str) and not re.fullmatch(r"[\w.-]{3,255}", self.name):
            raise SetupError(f"Bucket was given {self.name!r:.100}. Give the bucket's name alone, and any prefix=.")
        if not (isinstance(self.prefix, str) and re.fullmatch(r"[\w./=-]*", self.prefix)):
            raise SetupError(f"prefix is {self.prefix!r:.100}. Give letters, digits and ./=_-, such as 'billing/'.")


@dataclass(frozen=True)
class Http:
    """A service that the app has an account with.

    - `base_url` is the only origin that the connection calls. Without it, the secret is the URL, as Slack's is.
    - `secret_id` names a secret in Secrets Manager, stored as plain text.
    - `secret_as` says how it is sent: "bearer", "basic" (it holds `user:password`), or the name of a header.
    - `headers` are sent with every request.
    - `idempotency_header` is the header by which the service recognises a repeated request, such as "Idempotency-Key".
      eachturn fills it in, unless the job does. The service remembers it for `idempotency_window` seconds.
    - `reads` lists paths whose POST changes nothing, such as "/search". `*` is any text. A loop's source may call them.
    - `secret_fields` names the fields and headers of its answers that are never stored, besides OAuth's own.
    - `repeatable` says that repeats of its calls are harmless, so that a later run may take a row that did not finish.
    - `rate` is the most requests a second, shared by the run's threads and lanes.
    - `timeout` is seconds for the whole request, with resolving its name. It is cut to 0.8 of the job's `row_timeout`.
    - `max_bytes` is the largest answer. A larger one has its status, and reading its body raises `InvalidValue`.
    - `redirect_to` is for staging: writes go under this URL, without the secret. Reads stay real.
    """

    base_url: str | Env | None = None
    _: KW_ONLY
    secret_id: str | Env | None = None
    secret_as: str = "bearer"
    headers: Mapping[str, str] = field(default_factory=dict)
    idempotency_header: str | None = None
    idempotency_window: float = DAY
    reads: Sequence[str] = ()
    secret_fields: Sequence[str] = ()
    repeatable: bool = False
    rate: float | None = None
    timeout: float = 15
    max_bytes: int = 10_000_000
    redirect_to: str | Env | None = None

    def __post_init__(self) -> None:
        if self.base_url is None and self.secret_id is None:
            raise SetupError(
                "Http needs a base_url, or a secret_id whose secret is the URL. For addresses that come from rows, "
                "use Webhooks."
            )
        for name in ("secret_as", "idempotency_header"):
            if (value := getattr(self, name)) is not None and not _HEADER_NAME.fullmatch(str(value)):
                raise SetupError(f"{name} is {value!r}. Give the name of a header, such as 'X-Api-Key'.")
        _refuse_one_string("reads", self.reads)
        check_range("idempotency_window", self.idempotency_window, 60, KEEP_DAYS * DAY, whole=False)
        _check_limits(self)


@dataclass(frozen=True, kw_only=True)
class Webhooks:
    """Calls to addresses that customers gave, signed as the Standard Webhooks specification says.

    - `secret_id` names the signing secret: `whsec_` and then base64. While you change it, store both with a space
      between them, and both sign.
    - `allow` lists the networks, such as "10.1.0.0/16", that may be called although they are not public.
    - `resend_in_doubt` sends a call in doubt again, under the same `webhook-id`. Set it if your customers drop repeats
      by that header, as the specification asks. If your own code sends a request again, give both the same `key=`.

    The other options are as in `Http`.
    """

    secret_id: str | Env | None = None
    allow: Sequence[str] = ()
    secret_fields: Sequence[str] = ()
    resend_in_doubt: bool = False
    headers: Mapping[str, str] = field(default_factory=dict)
    rate: float | None = None
    timeout: float = 15
    max_bytes: int = 64_000
    redirect_to: str | Env | None = None

    def __post_init__(self) -> None:
        _refuse_one_string("allow", self.allow)
        for network in self.allow:
            try:
                ipaddress.ip_network(network)
            except ValueError:
                raise SetupError(f"allow holds {network!r}. Give networks, such as '10.1.0.0/16'.") from None
        _check_limits(self)


def check_find_by(names: Sequence[str]) -> None:
    _refuse_one_string("find_by", names)
    if not (isinstance(names, Sequence) and len(names) <= _MAX_FIND_BY and all(isinstance(one, str) for one in names)):
        raise SetupError(f"find_by is {names!r:.80}. Give a list of up to {_MAX_FIND_BY} names, such as ['email'].")


def _refuse_one_string(name: str, value: Sequence[str]) -> None:
    if isinstance(value, str):
        raise SetupError(f"{name} is {value!r}. Give a list: {name}=[{value!r}].")


def _check_limits(connection: Http | Webhooks) -> None:
    _refuse_one_string("secret_fields", connection.secret_fields)
    for name in connection.secret_fields:
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name) and name.strip("-_")):
            raise SetupError(f"secret_fields holds {name!r}. Give a field's own name, such as 'api_key', with no path.")
    check_range("timeout", connection.timeout, 0.01, 900, whole=False)
    check_range("max_bytes", connection.max_bytes, 1, _MAX_ANSWER_BYTES)
    if connection.rate is not None:
        check_range("rate", connection.rate, 0.001, 100_000, whole=False)
