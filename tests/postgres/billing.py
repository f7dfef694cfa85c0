"""A small billing database, as SQL and as ORM models, for the tests of a job's own SQL."""

import enum
from decimal import Decimal

from sqlalchemy import CheckConstraint, ForeignKey, Numeric, text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from eachturn import App, Postgres, Table
from eachturn.enumerators import sql_rows


class Base(DeclarativeBase):
    pass


class Plan(enum.Enum):
    basic = 1
    gold = 2


class Customer(Base):
    __tablename__ = "customers"
    __table_args__ = (CheckConstraint("balance >= 0", name="never_overdrawn"),)
    id: Mapped[int] = mapped_column(primary_key=True)
    email: Mapped[str] = mapped_column("emailAddress")
    status: Mapped[str] = mapped_column(default="due")
    plan: Mapped[Plan] = mapped_column(default=Plan.basic)
    balance: Mapped[Decimal] = mapped_column(Numeric(10, 2), default=10)
    entries: Mapped[list["Entry"]] = relationship(lazy="joined")


class Entry(Base):
    __tablename__ = "ledger"
    id: Mapped[int] = mapped_column(primary_key=True)
    customer_id: Mapped[int] = mapped_column(ForeignKey("customers.id", ondelete="CASCADE"))
    amount: Mapped[int]


DUE = "SELECT id, \"emailAddress\" AS email, balance FROM customers WHERE status = 'due'"
POST = "INSERT INTO ledger (customer_id, amount) VALUES (:id, 5)"
PAID = "UPDATE customers SET status = 'paid' WHERE id = :id"


def deploy(stack, customers=3):
    tables = {"customers": Table("customers", database="main")}
    stack.deploy_app(App(databases={"main": Postgres(secret_id="shop/db")}, tables=tables))
    stack.create_schema("main", Base)
    rows = "SELECT n, 'c' || n || '@example.com', 'due', 'basic', 10 FROM generate_series(1, :last) n"
    stack.sql("main", f"INSERT INTO customers {rows}", {"last": customers})


def define_billing(stack, fn, **options):
    """Defines the job `bill`, which calls `fn(sdk, customer)` for each customer who is due."""

    @stack.define
    def bill(data, ctx):
        def source(cursor):
            return sql_rows("main", DUE, key="id", cursor=cursor)

        ctx.job.each_in(source, lambda row: fn(ctx.sdk, row), name="due", **options)


def post_and_mark_paid(session, row):
    session.add(entry := Entry(customer_id=row["id"], amount=5))
    session.flush()
    session.execute(text(PAID), {"id": row["id"]})
    return entry.id


def posted(stack):
    """The customer of each entry in the ledger."""
    return [row["customer_id"] for row in stack.sql("main", "SELECT customer_id FROM ledger ORDER BY 1")]


def attempt(stack, fn, **fields):
    """Runs `fn(sdk)` as the handler of a live try."""

    @stack.define
    def once(data, ctx):
        return fn(ctx.sdk)

    return stack.try_job("once", live=True, **fields)
