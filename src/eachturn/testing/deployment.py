"""What a deploy would make: the function's environment and the template's resources, in this process."""

import importlib
import json
import os
import pkgutil
import re
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from email.utils import parseaddr
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload
from unittest.mock import patch

from eachturn._api import loader
from eachturn._deploy.template import REGION, STACK_NAME, Template, as_text
from eachturn._model.app import App, Env, Http, Table
from eachturn._model.jobs import declaration_of
from eachturn._store.runtime import Observer, Runtime
from eachturn.errors import SetupError
from eachturn.settings import read_settings
from eachturn.testing.account import Account
from eachturn.testing.event_sources import Scheduler, TurnQueue
from eachturn.testing.faults import UnstruckFaultWarning
from eachturn.testing.http_services import fake_secret
from eachturn.testing.invocation import MovableClock
from eachturn.testing.mailbox import Mailbox
from eachturn.testing.postgres_server import GIVEN_URL, own_server
from eachturn.testing.stripe_server import StripeServer
from eachturn.testing.wire import Wire

if TYPE_CHECKING:
    from eachturn.testing.database import ScratchDatabase

START = datetime(2027, 1, 4, 9, tzinfo=UTC)

_Handler = TypeVar("_Handler", bound=Callable[..., object])

_INLINE_APP = "inline_app"
_OFFLINE = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_REGION": REGION,
    "AWS_DEFAULT_REGION": REGION,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
_TABLE_PROPERTIES = ("KeySchema", "AttributeDefinitions", "LocalSecondaryIndexes", "GlobalSecondaryIndexes")


class Deployment:
    """The part of `Stack` that sets up, deploys and tears down."""

    _open: "Deployment | None" = None
    _wire_class = Wire
    _clock_class = MovableClock
    _observer: Observer | None = None
    _page_size: int | None = None
    _warm: Runtime | None = None

    def __init__(
        self,
        template: str | os.PathLike[str] = "template.yaml",
        *,
        parameters: Mapping[str, object] | None = None,
        env: Mapping[str, str | None] | None = None,
        now: datetime | None = None,
    ) -> None:
        """`env` overrides the function's environment, and `None` there unsets a variable."""
        self.stripe = StripeServer()
        self._template = Template(Path(template), parameters or {})
        for refusal in self._template.refused_parameters:
            warnings.warn(refusal, stacklevel=2)
        self._env = env or {}
        self._given_server = os.environ.get(GIVEN_URL)
        self._schemas = Path(template).resolve().with_name("schema")
        self._clock = self._clock_class(now or START)
        self._mailbox = Mailbox()
        self._queue = TurnQueue(self._template)
        self._account = Account(self._mailbox, self._queue.accept)
        self._schedules = Scheduler(self._template, self._account, now or START)
        self._outputs = self._template.outputs()

    def __enter__(self) -> Self:
        if Deployment._open is not None:
            raise RuntimeError("Another stack is open in this process. Leave its `with` block first.")
        with ExitStack() as undo:
            undo.enter_context(patch.object(Deployment, "_open", self))
            undo.enter_context(self.stripe)
            undo.enter_context(patch.dict(os.environ))
            undo.enter_context(patch.object(sys, "path", [*sys.path, str(self._template.code())]))
            self._set_environment()
            self._wire = self._wire_class(self._account, self.stripe.url)
            undo.enter_context(self._wire.installed())
            undo.enter_context(self._account.opened())
            undo.enter_context(self._clock)
            undo.enter_context(patch("boto3.DEFAULT_SESSION", None))
            undo.enter_context(patch("botocore.endpoint.time", SimpleNamespace(sleep=self._clock.advance)))
            undo.callback(self.cold_start)
            self._create_resources()
            undo.callback(self._drop_databases)
            self.deploy_app(os.environ.get("EACHTURN_APP"))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, raised: type[BaseException] | None = None, *_: object) -> None:
        self._undo.close()
        if raised is None:
            forced = [f"The fault stripe.force({one!r}) never struck: no request came." for one in self.stripe._forced]
            for unstruck in (*self._wire.faults._unstruck(), *forced):
                warnings.warn(unstruck, UnstruckFaultWarning, stacklevel=2)

    @property
    def now(self) -> datetime:
        """The time on the stack's clock, in UTC."""
        return datetime.fromtimestamp(time.time(), UTC)

    def cold_start(self) -> None:
        """The next invocation reads its settings, secrets and jobs again, and keeps nothing from earlier ones."""
        ended, self._warm = self._warm, None
        if ended:
            for name in self._wire.databases:
                if database := ended._made.get(("database", name)):
                    database.close()
        if parameters := sys.modules.get("aws_lambda_powertools.utilities.parameters"):
            parameters.clear_caches()

    def deploy_app(self, package: str | App | None) -> None:
        """Run another app from now on, with its senders verified and its secrets in place.

        Give the name of its package, or an `App`. An `App` comes with no jobs: add them afterwards with `define`.
        """
        self.cold_start()
        if package is None:
            return
        self._account.require_open()
        if isinstance(package, App):
            self._add_module(_INLINE_APP, app=package, __path__=[])
            self._add_module(f"{_INLINE_APP}.jobs", __path__=[])
            package = _INLINE_APP
        if package == _INLINE_APP or package != os.environ.get("EACHTURN_APP"):
            self._schedules.forget_declared()
        os.environ["EACHTURN_APP"] = package
        os.environ["EACHTURN_DATABASES"] = ",".join(self._app.databases)
        for name in self._app.databases:
            self._stand_in_for(name)
        declared: dict[str, dict[str, Table]] = {}
        for name, table in self._app.tables.items():
            actual = self._setting(table.name, name if table.database else f"{STACK_NAME}-{name}")
            if not table.database:
                self._wire.table_names[actual] = name
                declared.setdefault(actual, {})[name] = table
        self._wire.declared |= declared
        for name, email in self._app.email.items():
            self.verify(self._setting(email.sender, f"{name}@example.com"))
            self._add_configuration_set(self._setting(email.configuration_set or "", f"{STACK_NAME}-{name}"))
            if contact_list := self._setting(email.contact_list or "", f"{STACK_NAME}-list"):
                self._add_topic(contact_list, self._setting(email.topic or "", name))
        for name, connection in self._app.stripe.items():
            self.set_stripe_key(name, "sk_live_testing" if connection.livemode else "sk_test_testing")
        for name, service in self._app.http.items():
            if isinstance(service, Http) and service.base_url is not None:
                self._setting(service.base_url, f"https://{name}.example.com")
            if service.secret_id is not None:
                self.set_http_secret(name, fake_secret(name, service))

    def _stand_in_for(self, name: str) -> None:
        """Makes a new database for one of the app's, with its schema. It lasts until the stack closes."""
        try:
            from eachturn.testing.database import ScratchDatabase, unset_libpq_variables
        except ModuleNotFoundError as error:
            raise SetupError(
                f"The app has a database, which needs {error.name!r}. Install `eachturn[postgres]`."
            ) from None

        unset_libpq_variables()
        databases, tables = self._wire.databases, self._app.tables
        self._wire.database_tables[name] = tuple(table for table in tables if tables[table].database == name)
        database = databases.get(name) or ScratchDatabase(name, self._given_server or own_server().url)
        # So that an engine which the app's own code makes from this variable comes here too, also as its models load.
        if isinstance(url := self._app.databases[name].url, Env):
            os.environ[url.name] = database.url
        if name not in databases:
            for path in self._schema_files(name):
                database.create_schema(path)
            databases[name] = database

    def _schema_files(self, name: str) -> list[Path]:
        return [path for kind in ("sql", "py") if (path := self._schemas / f"{name}.{kind}").exists()]

    def _database(self, name: str) -> "ScratchDatabase":
        self._account.require_open()
        if name not in self._wire.databases:
            known = ", ".join(self._wire.databases) or "none"
            raise LookupError(f"The App has no database {name!r}. Its databases are: {known}.")
        return self._wire.databases[name]

    def _drop_databases(self) -> None:
        for database in self._wire.databases.values():
            database.drop()

    def create_schema(self, database: str, schema: object) -> None:
        """Make tables in a database: from SQL text, the Path of a .sql file, or SQLAlchemy's MetaData or `Base`.

        An app's own schema needs no call. It is taken from `schema/NAME.sql` beside the template, or from the variable
        `schema` in `schema/NAME.py`, which holds any of the above. A dump's owners and grants are left out.
        """
        self._database(database).create_schema(schema)

    def database_url(self, database: str) -> str:
        """The URL of the throwaway database that stands in for one of the app's, as for a migration tool."""
        return self._database(database).url

    @overload
    def define(self, handler: _Handler, /, *, name: str | None = None) -> _Handler: ...
    @overload
    def define(self, /, *, name: str | None = None) -> Callable[[_Handler], _Handler]: ...
    def define(self, handler: Any = None, /, *, name: str | None = None) -> Any:
        """A decorator that makes a function or an `IterableJob` a job of the deployed app, until the stack closes.

        The job has the function's name, or the class's name in snake case, unless `name` is given. Defining a name
        again replaces its handler, as a deploy would.
        """
        if handler is None:
            return lambda handler: self.define(handler, name=name)
        self._account.require_open()
        name = name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", handler.__name__).lower()
        self._add_module(f"{os.environ['EACHTURN_APP']}.jobs.{name}", handler=handler)
        self._schedules.declare(name, declaration_of(handler).schedules)
        self.cold_start()
        return handler

    def verify(self, identity: str) -> None:
        """Let SES send from this address or domain."""
        identity = parseaddr(identity)[1]
        if identity and identity not in self._mailbox.verified:
            self._mailbox.verified.add(identity)
            self._account.client("sesv2").create_email_identity(EmailIdentity=identity)

    def set_stripe_key(self, connection: str, key: str) -> None:
        """Changes the API key in a Stripe connection's secret."""
        self._set_secret(self._setting(self._app.stripe[connection].secret_id, f"{STACK_NAME}-{connection}"), key)

    def set_http_secret(self, connection: str, secret: str) -> None:
        """Changes the secret of an `Http` connection."""
        declared = self._app.http[connection].secret_id or ""
        self._set_secret(self._setting(declared, f"{STACK_NAME}-http-{connection}"), secret)

    def _set_secret(self, secret_id: str, key: str) -> None:
        if not secret_id:
            return
        secrets, name = self._account.client("secretsmanager"), secret_id.rpartition(":secret:")[2]
        try:
            secrets.create_secret(Name=name, SecretString=key)
        except secrets.exceptions.ResourceExistsException:
            secrets.put_secret_value(SecretId=name, SecretString=key)

    def _runtime(self) -> Runtime:
        """The function's runtime, which is made at its first use after each cold start."""
        runtime = self._warm = self._warm or Runtime(
            read_settings(os.environ), self._wire, self._clock, self._observer, self._page_size
        )
        return runtime

    @property
    def _app(self) -> App:
        app: App = importlib.import_module(os.environ["EACHTURN_APP"]).app
        return app

    def _declare_schedules(self) -> None:
        """Takes the schedules from the jobs' code, so that a test of one need not wait for `eachturn sync`."""
        for module in pkgutil.iter_modules(importlib.import_module(f"{os.environ['EACHTURN_APP']}.jobs").__path__):
            declared = None
            # A job that cannot be loaded keeps the schedules that it has, and its runs then say what is wrong.
            with suppress(Exception):
                if not module.name.startswith("_"):
                    declared = loader.load(self._runtime(), module.name).declaration
            if declared:
                self._schedules.declare(module.name, declared.schedules)

    def _add_module(self, name: str, **attributes: object) -> None:
        """Make `name` importable until the stack closes, in place of any module of that name."""
        # Not patch.dict: it would also unload every module that is imported in the meantime.
        if name in sys.modules:
            self._undo.callback(sys.modules.update, {name: sys.modules[name]})
        else:
            self._undo.callback(sys.modules.pop, name, None)
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(attributes)

    def _setting(self, declared: str | Env, fake: str) -> str:
        """Returns a setting's value. An `Env` with no value or default is set to `fake`, unless `env` names it."""
        if isinstance(declared, str):
            return declared
        if not os.environ.get(declared.name) and declared.default is None and declared.name not in self._env:
            os.environ[declared.name] = fake
        return os.environ.get(declared.name) or declared.default or ""

    def _add_configuration_set(self, name: str) -> None:
        if name and name not in self._mailbox.configuration_sets:
            self._account.client("sesv2").create_configuration_set(ConfigurationSetName=name)
            self._mailbox.configuration_sets.add(name)

    def _add_topic(self, contact_list: str, topic: str) -> None:
        """Makes the list anew with one more topic, since moto cannot update a list."""
        ses, lists = self._account.client("sesv2"), self._mailbox.contact_lists
        if contact_list in lists:
            ses.delete_contact_list(ContactListName=contact_list)
        names = lists[contact_list] = lists.get(contact_list, set()) | {topic} - {""}
        topics = [
            {"TopicName": one, "DisplayName": one, "DefaultSubscriptionStatus": "OPT_IN"} for one in sorted(names)
        ]
        ses.create_contact_list(ContactListName=contact_list, Topics=topics)

    def _set_environment(self) -> None:
        for name in [name for name in os.environ if name.startswith(("AWS_", "EACHTURN_"))]:
            del os.environ[name]
        no_proxy = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]))
        variables = {
            **self._template.function("Environment", "Variables", default={}),
            **_OFFLINE,
            "no_proxy": no_proxy,
            "EACHTURN_STRIPE_URL": self.stripe.url,
            **self._env,
        }
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = as_text(value)

    def _create_resources(self) -> None:
        template = self._template
        for table in template.tables():
            shape = {name: value for name in _TABLE_PROPERTIES if (value := template.get(table, name))}
            for index in shape.get("GlobalSecondaryIndexes", ()):
                for extra in index.keys() - {"IndexName", "KeySchema", "Projection"}:
                    del index[extra]
            self._account.dynamodb(
                "CreateTable", TableName=template.name(table), BillingMode="PAY_PER_REQUEST", **shape
            )
            self._wire.table_names[template.name(table)] = table
        for table in template.ids("AWS::Serverless::SimpleTable"):
            key = template.get(table, "PrimaryKey", default={"Name": "id", "Type": "String"})
            self._account.create_table(template.name(table), {key["Name"]: key["Type"][0]}, {})
        # A dead-letter queue must exist before the queue that names it.
        for queue in sorted(template.ids("AWS::SQS::Queue"), key=lambda q: bool(template.get(q, "RedrivePolicy"))):
            attributes = {"VisibilityTimeout": str(template.get(queue, "VisibilityTimeout", default=30))}
            if redrive := template.get(queue, "RedrivePolicy"):
                attributes["RedrivePolicy"] = json.dumps(redrive)
            self._account.client("sqs").create_queue(QueueName=template.name(queue), Attributes=attributes)
        for bucket in map(template.name, template.ids("AWS::S3::Bucket")):
            self._account.client("s3").create_bucket(Bucket=bucket)
        for configuration_set in map(template.name, template.ids("AWS::SES::ConfigurationSet")):
            self._add_configuration_set(configuration_set)
        for identity in template.ids("AWS::SES::EmailIdentity"):
            self.verify(template.get(identity, "EmailIdentity"))
        self.verify(os.environ.get("EACHTURN_NOTICE_SENDER", ""))
        self._schedules.create()
