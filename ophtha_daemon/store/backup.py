"""Database snapshots, and copying a database between SQLite and Postgres."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sqlalchemy import (
    URL,
    Connection,
    Integer,
    MetaData,
    Table,
    delete,
    func,
    insert,
    inspect,
    select,
    text,
    update,
)
from sqlalchemy.exc import DatabaseError

from ophtha_daemon.store.database import Database, Session, get_schema_revision, migrate_schema
from ophtha_daemon.store.record_orders import mark_orders_restored
from ophtha_daemon.store.tables import Base, Installation

_NOT_COPIED = ("alembic_version", "installation", "locks", "running_roles")
_FORMER_TABLES = ("labels",)


def is_snapshot_intact(path: Path) -> bool:
    with _open_snapshot(path) as database, suppress(DatabaseError):
        is_valid = database.execute_autocommit("PRAGMA quick_check(1)") == ("ok",)
        return is_valid and bool(database.get_revision())
    return False


def has_user_data(session: Session) -> bool:
    names = filter(inspect(session.connection()).has_table, ("images", "bundles", "accounts"))
    return any(session.scalar(text(f"SELECT 1 FROM {name} LIMIT 1")) for name in names)


@contextmanager
def begin_restore(snapshot: Path, target: Database, installation: str) -> Iterator[None]:
    """Copy `snapshot` into `target`, which keeps its `installation` ID if it has one. Commit on exit."""
    with _open_snapshot(snapshot) as source, source.engine.connect() as rows, target.writer.begin() as writer:
        if installation:
            drop_schema(writer)
        _copy_database(rows, writer)
        migrate_schema(writer)
        if installation:
            writer.execute(update(Installation).values(id=installation))
        with Session(writer) as session:
            mark_orders_restored(session)
            session.flush()
        yield


def drop_schema(connection: Connection) -> None:
    """Drop Ophtha's tables, of this or a previous release, and no others."""
    table_names, schema = {*Base.metadata.tables, *_FORMER_TABLES, "alembic_version"}, MetaData()
    schema.reflect(connection, only=lambda name, _: name in table_names)
    schema.drop_all(connection)


def write_snapshot(database: Database, path: Path) -> None:
    path.unlink(missing_ok=True)
    if database.is_sqlite:
        database.execute_autocommit("VACUUM INTO ?", str(path.absolute()))
        return
    with (
        database.engine.connect().execution_options(isolation_level="REPEATABLE READ") as rows,
        _open_snapshot(path, is_finished=False) as copy,
        copy.writer.begin() as connection,
    ):
        _copy_database(rows, connection)


def _copy_database(source: Connection, target: Connection) -> None:
    """Copy all rows at the schema revision of `source`, which may be a previous release's."""
    migrate_schema(target, get_schema_revision(source))
    schema = MetaData()
    schema.reflect(target)
    for table in schema.sorted_tables:
        if table.name in _NOT_COPIED or not inspect(source).has_table(table.name):
            continue
        target.execute(delete(table))  # A migration may have inserted rows, such as a secret.
        all_rows = select(Table(table.name, MetaData(), autoload_with=source, resolve_fks=False))
        for rows in source.execute(all_rows.execution_options(yield_per=500)).mappings().partitions():
            target.execute(insert(table), [dict(row) for row in rows])
        if "id" in table.c and isinstance(table.c.id.type, Integer):
            highest = target.scalar(select(func.max(table.c.id))) or 0
            _set_last_id(target, table.name, max(highest, _get_last_id(source, table.name)))


def _get_last_id(connection: Connection, table: str) -> int:
    """Return the sequence value. IDs must not be reused: the audit trail references purged exams."""
    if connection.dialect.name == "sqlite":
        last = "SELECT seq FROM sqlite_sequence WHERE name = :table"
    else:
        last = "SELECT pg_sequence_last_value(pg_get_serial_sequence(:table, 'id'))"
    return connection.scalar(text(last), {"table": table}) or 0


def _set_last_id(connection: Connection, table: str, last: int) -> None:
    values = {"table": table, "last": last}
    if connection.dialect.name == "sqlite":
        connection.execute(text("DELETE FROM sqlite_sequence WHERE name = :table"), values)
        connection.execute(text("INSERT INTO sqlite_sequence VALUES (:table, :last)"), values)
    elif last:
        connection.execute(text("SELECT setval(pg_get_serial_sequence(:table, 'id'), :last)"), values)


def list_referenced_files(snapshot: Path) -> set[str]:
    with _open_snapshot(snapshot) as database, database.engine.connect() as connection:
        names = connection.scalars(text("SELECT file FROM images UNION SELECT file FROM report_objects"))
        return set(filter(None, names))


@contextmanager
def _open_snapshot(path: Path, *, is_finished: bool = True) -> Iterator[Database]:
    """Open a finished snapshot as immutable: SQLite otherwise writes to a possibly read-only disk."""
    options = {"uri": "true", "immutable": str(int(is_finished))}
    database = Database(URL.create("sqlite", database=path.absolute().as_uri(), query=options))
    try:
        yield database
    finally:
        database.engine.dispose()
