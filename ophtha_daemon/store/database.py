"""Connections and transactions. All differences between SQLite and Postgres are handled here."""

import datetime
import getpass
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy import URL, Connection, Engine, event, exc, func, select
from sqlalchemy.orm import QueryableAttribute
from sqlalchemy.orm import Session as Session

from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.store import erased_studies as erased_studies
from ophtha_daemon.store import record_tables as record_tables
from ophtha_daemon.store import removal_tables as removal_tables
from ophtha_daemon.store import sign_off_tables as sign_off_tables
from ophtha_daemon.store import visit_tables as visit_tables  # Adds its tables to the metadata.
from ophtha_daemon.store import watch_tables as watch_tables
from ophtha_daemon.store.tables import Base, Event, Installation, Lock

SCHEMA_REVISION = "0013"
"""The newest migration, named here because importing Alembic would slow every command."""

MIGRATIONS = Path(__file__).parents[1] / "migrations"

ACTING_ACCOUNT: ContextVar[str] = ContextVar("acting_account", default="")
"""The signed-in account, while the console handles a request."""

# Only this package imports SQLAlchemy. Other packages catch its exceptions by these names.
StoreError = exc.SQLAlchemyError
DriverError = exc.DBAPIError
DatabaseUnavailableError = exc.OperationalError
OUTAGE_ERRORS = exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError

_INSERT_EVENT = sa.insert(Event.metadata.tables["events"])  # Faster than an ORM flush for each frame.


class Database:
    def __init__(self, url: str | URL, timeout: float = 30) -> None:
        """`timeout` limits a lock wait, in seconds. A wait for a server response may be twice as long."""
        try:
            url = sa.make_url(url)
        except exc.ArgumentError, ValueError:
            raise OphthaError("Invalid database.url. Use postgresql://USER:PASSWORD@HOST/NAME.") from None
        self.is_sqlite = url.get_backend_name() == "sqlite"
        if not self.is_sqlite and url.get_backend_name() not in ("postgresql", "postgres"):
            raise OphthaError("database.url must begin with postgresql:// or sqlite://.")
        self.engine = (_create_sqlite_engine if self.is_sqlite else _create_postgres_engine)(url, timeout)
        self.writer = self.engine.execution_options(writes=True)
        weakref.finalize(self, self.engine.dispose)  # SQLite checkpoints its WAL on close.

    def begin_read(self) -> Session:
        """Return a session for use as a context manager."""
        return Session(self.engine)

    @contextmanager
    def begin_write(self) -> Iterator[Session]:
        """One transaction, durable when the block ends. Rows stay readable afterwards."""
        with Session(self.writer, expire_on_commit=False) as session, session.begin():
            yield session

    def get_revision(self) -> str:
        """Return the schema revision or an empty string. Raise `OphthaError` for a later release's."""
        with self.engine.connect() as connection:
            revision = get_schema_revision(connection)
        if revision > SCHEMA_REVISION:
            raise OphthaError("The database was written by a later release. Upgrade Ophtha.")
        return revision

    def ensure_schema(self) -> None:
        """Create the schema in an empty database. Raise `OphthaError` for an outdated schema."""
        if not (revision := self.get_revision()):
            with self.writer.begin() as connection:
                migrate_schema(connection)
        elif revision != SCHEMA_REVISION:
            raise OphthaError(
                "The database is from an earlier release. Stop the daemon and run `ophtha db upgrade`."
            )

    def create_temporary_schema(self, source: Session) -> None:
        """Create the current schema without the slower migrations. `source` supplies the fixed rows."""
        version = sa.Table("alembic_version", sa.MetaData(), sa.Column("version_num", sa.Text))
        with self.begin_write() as session:
            Base.metadata.create_all(session.connection(), checkfirst=False)
            version.create(session.connection())
            session.execute(version.insert().values(version_num=SCHEMA_REVISION))
            for row in (*source.scalars(select(Lock)), *source.scalars(select(Installation))):
                session.merge(row)

    def execute_autocommit(self, statement: str, *parameters: str) -> sa.Row | None:
        """Execute a `statement` that cannot run in a transaction, such as VACUUM."""
        with self.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            result = connection.exec_driver_sql(statement, parameters)
            return result.first() if result.returns_rows else None

    def purge_deleted_rows(self) -> bool:
        """Return True if no deleted row remains in the database files, which Postgres cannot guarantee."""
        if not self.is_sqlite:
            self.execute_autocommit("VACUUM (ANALYZE)")  # The planner's statistics contain values too.
            return False
        try:
            self.execute_autocommit("VACUUM")
        except exc.OperationalError:  # VACUUM needs disk space for a copy.
            return False
        checkpoint = self.execute_autocommit("PRAGMA wal_checkpoint(TRUNCATE)")
        return bool(checkpoint and not checkpoint.busy)


def migrate_schema(connection: Connection, revision: str = "head") -> None:
    """Migrate to `revision` in the transaction of `connection`, so that a failure changes nothing."""
    from alembic import command
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(0x0F7A)))
    config.attributes["connection"] = connection
    command.upgrade(config, revision)


def get_schema_revision(connection: Connection) -> str:
    if not sa.inspect(connection).has_table("alembic_version"):
        return ""
    return connection.scalar(sa.text("SELECT version_num FROM alembic_version")) or ""


def get_installation_id(session: Session) -> str:
    return session.scalars(select(Installation.id)).one()


def get_current_time(session: Session) -> datetime.datetime:
    """Return the database server's time, which is the same for all machines."""
    if session.get_bind().dialect.name == "sqlite":
        return datetime.datetime.now(datetime.UTC)
    return session.execute(select(func.clock_timestamp())).scalar_one()


def acquire_lock(session: Session, name: str) -> None:
    """Lock `intake`, `registry`, `alerts` or `accounts` until the transaction ends, before any exam."""
    if session.get_bind().dialect.name != "sqlite":  # A SQLite writer locks the whole database.
        session.execute(select(Lock.name).where(Lock.name == name).with_for_update()).one()


def list_column_values[Value](
    session: Session, query: sa.Select[Value], values: dict[str, Any]
) -> Sequence[Value]:
    """Like `session.scalars`, but without the ORM's overhead, for a query that runs for every frame."""
    session.flush()
    return session.connection().scalars(query, values).all()


def is_among(column: QueryableAttribute[Any], ids: Iterable[int]) -> sa.ColumnElement[bool]:
    """`IN`, for any number of IDs. Bound as parameters, SQLite takes only 32,766 and Postgres 65,535."""
    return column.in_(sa.bindparam(None, list(ids), sa.Integer, expanding=True, literal_execute=True))


def get_current_author() -> str:
    try:
        return ACTING_ACCOUNT.get() or os.environ.get("SUDO_USER") or getpass.getuser()
    except KeyError, OSError:  # A container's user may have no name.
        return f"uid {os.getuid()}"


def record_event(
    session: Session,
    action: str,
    details: dict[str, Any] | None = None,
    *,
    author: str = "",
    exam: int | None = None,
    **keyword_details: Any,
) -> None:
    """Add an event to the audit trail. Its details may name rows and models, never a patient or a UID."""
    author, details = author or get_current_author(), (details or {}) | keyword_details
    values = {"author": author, "action": action, "exam_id": exam, "details": details}
    session.execute(_INSERT_EVENT, values | {"created_at": get_current_time(session)})


def _create_sqlite_engine(url: URL, timeout: float) -> Engine:
    engine = sa.create_engine(url, hide_parameters=True, max_overflow=-1, connect_args={"timeout": timeout})

    @event.listens_for(engine, "connect")
    def configure_connection(connection: Any, _: Any) -> None:
        connection.isolation_level = None  # `start_transaction` starts transactions instead of the driver.
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON"):
            connection.execute(f"PRAGMA {pragma}")

    @event.listens_for(engine, "begin")
    def start_transaction(connection: Connection) -> None:
        options = connection.get_execution_options()
        if options.get("isolation_level") != "AUTOCOMMIT":
            # Upgrading a read lock fails immediately with "locked", regardless of the timeout.
            connection.exec_driver_sql("BEGIN IMMEDIATE" if options.get("writes") else "BEGIN")

    return engine


def _create_postgres_engine(url: URL, timeout: float) -> Engine:
    import psycopg

    milliseconds = round(timeout * 1000)

    class TimeoutConnection(psycopg.Connection):
        """A frozen server still acknowledges packets, so neither its own timeouts nor TCP's would fire."""

        def wait(self, *arguments: Any, **options: Any) -> Any:
            options["timeout"] = 2 * timeout
            try:
                return super().wait(*arguments, **options)
            except psycopg.errors._WaitTimeout:
                self.close()
                raise psycopg.OperationalError(f"no response within {2 * timeout:g} s") from None

    engine = sa.create_engine(
        url.set(drivername="postgresql+psycopg"),
        hide_parameters=True,
        pool_pre_ping=True,
        pool_timeout=timeout,
        connect_args={"connect_timeout": max(2, min(10, round(timeout)))},
    )

    @event.listens_for(engine, "do_connect")
    def open_connection(_: Any, __: Any, arguments: Any, options: Any) -> psycopg.Connection:
        return TimeoutConnection.connect(*arguments, **options)

    @event.listens_for(engine, "begin")
    def configure_transaction(connection: Connection) -> None:
        if connection.get_execution_options().get("writes"):
            # A machine that freezes or disconnects during a transaction must not keep its locks.
            connection.exec_driver_sql(
                f"SET LOCAL lock_timeout = {milliseconds}; "
                f"SET LOCAL idle_in_transaction_session_timeout = {2 * milliseconds}; "
                # A commit must survive a power failure, regardless of the server's default.
                "SELECT set_config('synchronous_commit', 'on', true) "
                "WHERE current_setting('synchronous_commit') = 'off'"
            )

    return engine
