"""The directory that holds all state: settings, database, spool and bundles."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import tomli_w
from sqlalchemy import URL

from ophtha_daemon.core.settings import Settings, parse_settings, read_settings
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.store.database import Database, get_installation_id
from ophtha_daemon.store.spool import Spool, sync_path

SETTINGS_FILE = "ophtha.toml"
SQLITE_FILE = "ophtha.db"

_MAINTENANCE_TIMEOUT_SECONDS = 6 * 3600


class Home:
    def __init__(self, directory: Path, settings: Settings | None = None) -> None:
        self.directory = directory.absolute()
        if settings is None and not (directory / SETTINGS_FILE).is_file():
            raise OphthaError(f"{directory} is not an Ophtha home. Run `ophtha init`, or specify --home.")
        self.settings = settings or read_settings(directory / SETTINGS_FILE)
        self.spool = Spool(self.directory / "spool")
        self.bundles = self.directory / "bundles"

    @staticmethod
    def is_configured(directory: Path) -> bool:
        """False if the settings file is absent, or empty as `quickstart` leaves it."""
        return (directory / SETTINGS_FILE).exists() and (directory / SETTINGS_FILE).stat().st_size > 0

    @classmethod
    def create(cls, directory: Path, values: dict[str, Any]) -> Self:
        if cls.is_configured(directory):
            raise OphthaError(f"{directory} is already a home. Edit its {SETTINGS_FILE} to change it.")
        parse_settings(values, source_name="the options")
        directory.mkdir(parents=True, exist_ok=True)
        directory.chmod(0o700)
        (directory / SETTINGS_FILE).touch(mode=0o600)
        (directory / SETTINGS_FILE).write_text(_as_toml(values), encoding="utf-8")
        home = cls(directory)
        try:
            Database(home.database_url, home.settings.database.timeout_seconds).ensure_schema()
            home.database  # noqa: B018
        except BaseException:  # Allow `init` to be repeated once the database is available.
            (directory / SETTINGS_FILE).unlink()
            raise
        sync_path(directory)
        return home

    @cached_property
    def database(self) -> Database:
        self.spool.create_directories()
        self.bundles.mkdir(mode=0o700, exist_ok=True)
        database = Database(self.database_url, self.settings.database.timeout_seconds)
        self.check_database_exists(database)
        database.ensure_schema()
        with database.begin_read() as session:
            self.spool.mark_used_by(get_installation_id(session))
        return database

    def check_database_exists(self, database: Database) -> None:
        """Raise `OphthaError` for a lost SQLite file, since an empty replacement would hide the data loss."""
        if not self.settings.database.url and self.spool.list_installations() and not database.get_revision():
            raise OphthaError(
                f"The database of this home is missing. Put {self.directory / SQLITE_FILE} back, "
                "set database.url if it is in Postgres, or `ophtha restore` a backup."
            )

    @property
    def database_url(self) -> str | URL:
        return self.settings.database.url or build_sqlite_url(self.directory)

    @contextmanager
    def open_maintenance_database(self) -> Iterator[Database]:
        """Connect without a schema check and with a long timeout: a copy or migration can take an hour."""
        database = Database(self.database_url, _MAINTENANCE_TIMEOUT_SECONDS)
        try:
            yield database
        finally:
            database.engine.dispose()


def build_sqlite_url(directory: Path) -> URL:
    return URL.create("sqlite", database=str(directory / SQLITE_FILE))


def _as_toml(values: dict[str, Any]) -> str:
    """Write lists as [[tables]], since TOML does not allow appending to an inline array."""
    return "\n".join(
        "\n".join(tomli_w.dumps({name: item}).replace(f"[{name}]", f"[[{name}]]", 1) for item in value)
        if isinstance(value, list)
        else tomli_w.dumps({name: value})
        for name, value in values.items()
        if value
    )
