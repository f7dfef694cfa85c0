"""`ctx.sdk`: the app's tables, email, Stripe and any other service, as the row in flight may use them.

Each service's code is imported at its first use, so that a cold start loads only what its job needs. That happens under
the shield, since a time limit in mid-import would leave a module half loaded for as long as the function is warm.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from decimal import Decimal
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

from eachturn._effects.effect import stating_money
from eachturn._engine.deadlines import TurnControl
from eachturn._engine.loop import LoopResult, values_behind
from eachturn._engine.scope import RowScope, entered
from eachturn._model.app import Attachment, Row, check_range, declared, resolve
from eachturn._model.encoding.values import fingerprint
from eachturn._model.entries import new_uid
from eachturn._model.limits import KEEP_DAYS, MAX_PAGE_SIZE
from eachturn._tables import committing, recorded_reads, writes
from eachturn._tables.filters import Filters, Term
from eachturn._tables.interface import Plan
from eachturn._tables.plan import plan
from eachturn._tables.target import target
from eachturn.errors import InvalidEmail, SetupError

if TYPE_CHECKING:
    from stripe import StripeClient

    from eachturn._effects.email.headers import Addresses
    from eachturn._effects.email.send import SentEmail
    from eachturn._effects.files import WrittenFile
    from eachturn._effects.http.session import HttpSession
    from eachturn._effects.once import Errors

T = TypeVar("T")


class Sdk:
    """The app's tables, email, Stripe and other services, protected so that a crash repeats nothing.

    It works only on the thread that eachturn called you on, since it must know which row an act is for. A call from any
    other thread fails the turn, even if the job never sees the error.
    """

    def __init__(self, turn: TurnControl | None = None) -> None:
        self._turn = turn

    def read(self, table: str, key: Any, *, live: bool = False) -> Row | None:
        """Returns the row, read consistently, or None. `key` is the primary key's value, or a dict that holds its
        columns.

        With `live`, the read is left out of the history: it always shows the table as it is now, with the run's own
        writes. Use it for a stored token, or to wait for something that the handler started. A replay may get another
        answer, so do not let it decide which acts a row makes.
        """
        with entered(self._turn) as scope:
            found = target(table)
            return recorded_reads.read(scope, found, found.key_of(key), live=live)

    def read_list(
        self,
        table: str,
        filters: Filters | None = None,
        *,
        columns: Sequence[str] | None = None,
        index: str | None = None,
        descending: bool = False,
        limit: int | None = None,
        live: bool = False,
    ) -> Iterator[Row]:
        """Yields each matching row, or the first `limit`, reading as it goes. `live` is as in `read`."""
        with entered(self._turn) as scope:
            if limit is not None:
                check_range("limit", limit, 0, 10**12)
            chosen = plan(target(table), filters, columns=columns, index=index, descending=descending)
            return islice(
                self._rows(scope, chosen, min(limit or MAX_PAGE_SIZE, MAX_PAGE_SIZE), descending, live), limit
            )

    def _rows(
        self, scope: RowScope, chosen: Plan, batch: int, descending: bool = False, live: bool = False
    ) -> Iterator[Row]:
        if chosen.scan_remedy and scope.step:
            scope.turn.warn(
                f"Step {scope.step.name!r} scans {chosen.target.subject} for each row. {chosen.scan_remedy}"
            )
        return recorded_reads.read_list(scope, chosen, batch=batch, descending=descending, live=live)

    def create(self, table: str, values: Mapping[str, Any]) -> Row:
        """Adds a row and returns it. A primary key that is already in use raises `ConditionFailed`.

        It fills in the table's `created` column, and a time-ordered `uid` if that is part of the primary key.

        On PostgreSQL the row comes back as it was stored, with its defaults. Inside a transaction or a block nothing
        has been stored yet, so it has its key and no other default. That key is final, and other rows of the
        transaction can refer to it: it is drawn from the column's sequence or default before the insert. So the role
        needs USAGE on the sequence, even of an identity column. A dry try gives -1, -2 and so on in its place.

        A UUID key with no default is generated, and so are `created_at` and `updated_at` if they are NOT NULL with no
        default, as Django and Rails declare them.
        """
        with entered(self._turn) as scope:
            write = writes.create(target(table), values, partial(_generated, scope, table))
            return {**write.values, **committing.submit(write)}

    def update(
        self, table: str, key: Any, values: Mapping[str, Any], *, where: Filters | None = None, upsert: bool = False
    ) -> None:
        """Changes columns of a row. A missing row or an unmet `where` raises `ConditionFailed`.

        `key` is as in `read`, and `where` is a filter. A value may be `REMOVE` or `Add(n)`. With `upsert`, a missing
        row is created. Threads that `Add` to one row, or write it in transactions, wait for each other, and the wait
        does not count against `row_timeout`.

        On PostgreSQL, `REMOVE` stores NULL, `Add` counts NULL as 0, and `updated_at` changes only if it is given. A dry
        try checks no constraint and runs no trigger. A retry does not see what the triggers of its own write did to the
        loop's row, or to the first 100 rows that it had read, which that write may lock as it commits. It does see a
        trigger's other changes, such as a row that was added to a list. A foreign key's cascade counts as a trigger.
        """
        with entered(self._turn) as scope:
            found = target(table)
            write = writes.update(
                found, found.key_of(key), values, found.terms(where), upsert=upsert, now=scope.runtime.now()
            )
            committing.submit(write)

    def delete(self, table: str, key: Any, *, where: Filters | None = None) -> None:
        """Deletes a row. A missing row or an unmet `where` raises `ConditionFailed`."""
        with entered(self._turn):
            found = target(table)
            committing.submit(writes.delete(found, found.key_of(key), found.terms(where)))

    def update_where(self, table: str, filters: Filters, values: Mapping[str, Any], *, index: str | None = None) -> int:
        """Updates each row that still matches at the moment of its write, and returns how many did."""
        with entered(self._turn) as scope:
            found = target(table)
            terms = found.terms(filters)
            chosen = plan(found, filters, columns=[term.column for term in terms], index=index, ordered=False)
            # A write that moves a row within the index would bring it round again.
            moves = any(column in values for column in chosen.index.keys)
            updated, met = 0, set()
            for row in self._rows(scope, chosen, MAX_PAGE_SIZE):
                key = found.key_of(row)
                if moves:
                    if tuple(key.values()) in met:
                        continue
                    met.add(tuple(key.values()))
                where = [
                    term if term.fits_expression else Term(term.column, "eq", row.get(term.column)) for term in terms
                ]
                with writes.unless_unmet():
                    write = writes.update(found, key, values, where, upsert=False, now=scope.runtime.now())
                    committing.submit(write)
                    updated += 1
            return updated

    def read_sql(
        self,
        database: str,
        query: Any,
        params: Mapping[str, Any] | None = None,
        *,
        live: bool = False,
        unscoped: bool = False,
    ) -> list[Row]:
        """Returns all the rows of one query as plain dicts. It runs read-only, so it cannot write.

        `query` is text with `:name` parameters, or a SQLAlchemy `select()`. `select(Model)` gives the model's columns,
        by their attributes' names. Values keep their types, but a range comes as text, and a NaN as a Decimal.

        Code that runs again after a break gets the same rows again, and so does a retry of a row that went on to
        write to this database. With `live`, it is always read now, and shows the run's own writes.

        SQL is not limited to an organisation, nor by a Table's `fixed`. So a job that acts for one organisation is
        refused, unless it limits the query itself and says so with `unscoped=True`.
        """
        with entered(self._turn) as scope:
            with scope.shielded():
                from eachturn._tables.sql.reading import read_sql

            return read_sql(scope, database, query, params, live=live, unscoped=unscoped)

    def write_sql(
        self,
        database: str,
        fn: Callable[[Any], Any] | Any,
        params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        *,
        name: str | None = None,
        key: object = None,
        unscoped: bool = False,
    ) -> Any:
        """Commits `fn(session)` exactly once for this row and run, and returns its result. With `key`, for any run.

        `session` is a SQLAlchemy Session. All that `fn` does is one transaction, which commits when `fn` returns: its
        own `commit()` and `rollback()` act on a savepoint. `fn` may be called again after a deadlock, and may not use
        `ctx`. Its result is stored, so it must be plain data of at most 300 KB, and no ORM object.

        In place of `fn`, give one statement, as text or from SQLAlchemy, with a dict or a list of dicts as `params`.
        The result is its RETURNING rows as dicts, or else the number of rows that it changed.

        A write is known by its `name`, or else a statement's text, and by its order. So name any that a retry may skip,
        and each function if a row has several. A dry try rolls it back and lists it. It is refused inside
        `with_transaction` and `with_idempotency`. `unscoped` is as in `read_sql`.

        A setting needs `SET LOCAL`. A plain `SET` is refused. One inside a stored function or a `DO` block is undone
        after the transaction, except behind a pooler.
        """
        with entered(self._turn) as scope:
            with scope.shielded():
                from eachturn._tables.sql.writing import SqlWrite

            return SqlWrite(scope, database, fn, params, name=name, key=key, unscoped=unscoped).run()

    def now(self) -> datetime:
        """Returns the time in UTC. A row that runs again after it has acted gets the same time."""
        with entered(self._turn, acts=False) as scope:
            return scope.history.generated("now", scope.runtime.now)

    def uuid(self) -> str:
        """Returns a new time-ordered id. A row that runs again after it has acted gets the same id."""
        with entered(self._turn, acts=False) as scope:
            return scope.history.generated("uuid", new_uid)

    def with_transaction(self, fn: Callable[[], T]) -> T:
        """Commits the writes that `fn` makes all together, or none. Reads inside it do not see them.

        The writes are collected, and sent when `fn` returns, so no database transaction is open while it runs. They
        must all be in DynamoDB, or all in one database. DynamoDB takes 100 writes and 4 MB, and one write for each row.

        Emails and calls inside `fn` are made at once, and do not wait for the commit.
        """
        with entered(self._turn):
            return committing.with_transaction(fn)

    def with_idempotency(self, key: object, fn: Callable[[], Any], *, keep_days: int = KEEP_DAYS) -> Any:
        """Like `with_transaction`, but once for `key`: a later call returns the first result and skips `fn`.

        That holds in any run of any job, for `keep_days`. `key` and the result are stored in the same transaction as
        the writes, but not while one of the row's calls is in doubt. The emails and calls inside `fn` belong to `key`,
        and not to the run, so a later run continues a block that was cut off and repeats none of them. After
        `keep_days` they are made anew. A replay skips a block that has committed, so use its result, and not variables
        that it set.

        Blocks with one key may write to different stores. Only one of them commits.
        """
        with entered(self._turn):
            return committing.with_idempotency(key, fn, keep_days)

    def send_email(
        self,
        connection: str,
        *,
        to: Addresses,
        subject: str | None = None,
        body: str | Sequence[str] | None = None,
        data: Mapping[str, Any] | None = None,
        html: str | None = None,
        template: str | None = None,
        locale: str | None = None,
        cc: Addresses = None,
        bcc: Addresses = None,
        sender: str | None = None,
        reply_to: Addresses = None,
        headers: Mapping[str, str] | None = None,
        attachments: Sequence[Attachment | Mapping[str, Any]] = (),
        key: object = None,
    ) -> SentEmail:
        """Sends an email, at most once for this row and run. With `key`, at most once in any run of any job, for 400
        days.

        Two sends in one row are two emails, unless they are equal in every part. If another job used `key` for a
        different email, the run warns.

        - `to`, `cc`, `bcc` and `reply_to` take an address or a list. One string is one address, with or without a name.
        - `sender` replaces the connection's. The function's role must allow it.
        - `headers` are sent as given, and are not filled from `data`.

        Give `subject`, with `body` (text, or a list of paragraphs) or `html` or both. `{name}` and `{name:spec}` are
        filled from `data`, and `{{` is a literal brace. Without `data`, the text is sent as written. A value stays
        plain text: braces in it are not filled in, it is escaped in HTML, and it cannot add a header. In a template's
        subject, its line breaks become spaces. One that is missing or None fails the row.

        Or give `template`, to render `emails/NAME.subject.txt`, and `NAME.txt` or `NAME.html` or both, from the app's
        package with Jinja2. That needs the extra `eachturn[templates]`. Any other .txt or .html file there can be
        extended, included or imported. A template that is missing or cannot be compiled fails the turn. A template must
        be deterministic, so pass it the time from `sdk.now()`.

        - With `locale="pt-BR"`, each file, a layout too, comes from the first of `emails/pt_BR/`, `emails/pt-BR/`,
          `emails/pt/` and `emails/` that has it. A language with no folder, or text that is no locale, gets the
          connection's `locale`. `lang` holds the one in use.
        - `amount | money(currency)` takes the currency's smallest unit, as Stripe counts it, and refuses a float. `n |
          number` takes a Babel pattern, if any.
        - `when | date("long", tz="UTC")`, `datetime("medium")` and `time("short")` take a datetime, ISO 8601 text or a
          number of epoch seconds. `date` also takes a date, which `tz` never moves. The format is "short", "medium",
          "long", "full" or a Babel pattern. A time with no zone is in UTC.
        """
        with entered(self._turn) as scope:
            with scope.shielded():
                from eachturn._effects.email.headers import address
                from eachturn._effects.email.message import compose, configured, filled
                from eachturn._effects.email.send import EmailSend, contact_list_of, templates_of
            email = declared(scope.runtime.app.email, connection, "email connection", "email")
            redirect = resolve(email.redirect_to or "")
            contact_list = contact_list_of(email)
            if not isinstance(data, Mapping | None):
                raise InvalidEmail(f"The email's data is a {type(data).__name__}. Give a dict of values.")
            if template is None:
                if subject is None or locale is not None:
                    raise InvalidEmail("Give the email a `subject` and no `locale`, or give it a `template`.")
                content = filled(subject, body, html, data)
            elif (subject, body, html) == (None, None, None):
                content = templates_of(scope).render(template, data, locale, email.locale, has_list=bool(contact_list))
            else:
                raise InvalidEmail("The email's template gives its subject, body and html. Leave those three out.")
            meant = compose(
                sender=configured(resolve(email.sender), "sender") if sender is None else address(sender, "sender"),
                to=to,
                content=content,
                cc=cc,
                bcc=bcc,
                reply_to=reply_to,
                headers=headers,
                attachments=attachments,
                configuration_set=resolve(email.configuration_set or ""),
                has_list=bool(contact_list),
            )
            message = meant.redirected(configured(redirect, "redirect_to")) if redirect else meant
            return EmailSend(scope, connection, meant, message, key, None if redirect else contact_list).send_once()

    def write_results(self, bucket: str, key: str, result: LoopResult) -> WrittenFile:
        """Writes a loop's collected values to one of `App(buckets=...)`: once, and whole or not at all.

        `key` ends with .csv or .jsonl, and an object that has it is replaced. The file is put together on the
        function's disk, which holds 512 MB unless its EphemeralStorage is raised. S3 takes up to 5 GB.
        """
        with entered(self._turn) as scope:
            with scope.shielded():
                from eachturn._effects.files import FileWrite
            found = declared(scope.runtime.app.buckets, bucket, "bucket", "buckets")
            if not isinstance(key, str):
                raise SetupError(f"write_results was given key={key!r:.80}. Give text, such as '2027-01.csv'.")
            return FileWrite(scope, resolve(found.name), found.prefix + key, values_behind(result)[0]).write_once()

    def stripe(self, connection: str) -> StripeClient:
        """Returns a real `stripe.StripeClient`, with telemetry off. Each of its writes gets an idempotency key and is
        logged.

        A write adds the money that it asks for to the run's totals and limits, as a positive amount:

        - a payment intent, charge, transfer, payout, top-up, refund, reversal or credit: its amount.
        - an invoice item or line: its amount. Finalizing, sending or paying an invoice: what is left to pay, with tax.
        - a new subscription: one period, and the customer's pending items. Renewals do not count.

        One row counts the same money once, as when it adds items and then pays their invoice. Two rows or steps each
        count it. An amount that the write does not state is read from Stripe just before it, so under a money limit a
        restricted key must be allowed that read. For one that cannot be known, see `moving`. Tax that Stripe adds to an
        invoice counts when the job itself finalizes, sends or pays it. On an `auto_advance` invoice, a write that asks
        for tax has an unknown amount.
        """
        with entered(self._turn) as scope:
            with scope.shielded():
                from eachturn._effects.stripe.client import client

            return client(scope, connection)

    def http(self, connection: str) -> HttpSession:
        """Returns a real `requests.Session`. Each of its writes is made at most once for the row, and its reads are
        replayed.

        A path is taken to be under the connection's `base_url`, whose query is kept. `json=` takes a row's decimals and
        dates.

        `GET`, `HEAD` and `OPTIONS` are reads, and any other request is a write. A request also takes `key=`, `dry=` and
        `repeatable=`, as `once` does. With `key=` it is made once for that value, method and path, or for a webhook the
        whole URL. `key=` makes any request a write, so give it to a `GET` that sends a text. A webhook also takes
        `signing_secret=`, for a secret of the customer's own.
        """
        with entered(self._turn) as scope:
            with scope.shielded():
                from eachturn._effects.http.session import HttpSession

            return HttpSession(scope, connection)

    def moving(self, money: Mapping[str, int | Decimal]) -> AbstractContextManager[None]:
        """States the money that a call moves, for the run's totals and limits: `with sdk.moving({"usd": 49_00}):`.

        Amounts are in each currency's smallest unit. Each `once` and each HTTP write in the block counts the whole
        amount, and is checked against the limits first. A call in doubt counts, and a refused one does not.

        A Stripe write counts it only if eachturn cannot work its amount out, as for a change to a subscription's
        items. Under a money limit such a write is refused outside this block. `moving({})` says that it moves nothing.
        """
        return stating_money(money)

    def once(
        self,
        name: str,
        fn: Callable[..., T],
        *,
        key: object = None,
        idempotent: bool = False,
        dry: Any = None,
        not_made: Errors = (),
        check: Callable[[], Any] | None = None,
        repeatable: bool = False,
    ) -> T:
        """Calls `fn` at most once for this row and run, and returns its result, which is stored and may take 300 KB.

        If `fn` raises, runs out of time or is killed, the call is in doubt. That fails the row even if the job catches
        the error, and a second call by the job is not made. `fn` may read through `ctx.sdk`, but may not act through
        it. If its result cannot be stored, the run warns, and a row that runs again fails if it uses the result.

        - `key` makes the call once for this name and value in any run, for 400 days.
        - `not_made` lists exception classes which prove that nothing happened. `once` then raises `NotMade`, and a
          retry calls `fn` again. `fn` can raise `NotMade` itself, or `Hold(60) from NotMade()` to wait out a rate
          limit.
        - With `idempotent`, `fn` takes a UUID to give the service as an idempotency key. After a doubt, it is called
          again with the same UUID.
        - `check` asks the service whether a call in doubt happened, 10 seconds after the doubt. It returns the result
          if so, and None or False if not.
        - `dry` is what a dry try returns in place of calling.
        - `repeatable` says that a repeat is harmless, so that a later run may take a row that did not finish.
        """
        with entered(self._turn) as scope:
            with scope.shielded():
                from eachturn._effects.once import Once
            call = Once(
                scope, name, fn, key=key, idempotent=idempotent, repeatable=repeatable, not_made=not_made, check=check
            )
            result: T = call.run(dry)
            return result


def _generated(scope: RowScope, table: str, row: Row, make: Callable[[], T]) -> T:
    """Returns the id and the time for a new row: those that it got before, if the function has come to it before."""
    return scope.history.generated(f"create {table}", make, fingerprint(row))
