"""The sequence of `ophtha doctor` checks, and the checks of the home directory."""

import datetime
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from ophtha_daemon.core.processes import format_exception_location
from ophtha_daemon.intake.listener import get_rejection_reason, resolve_addresses
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Task
from ophtha_daemon.monitoring.check_results import FAILED, OK, WARNING, CheckMessages, CheckResult
from ophtha_daemon.monitoring.ldap_checks import check_ldap
from ophtha_daemon.monitoring.model_checks import check_gpu, check_model
from ophtha_daemon.monitoring.peer_checks import check_destination
from ophtha_daemon.monitoring.port_checks import check_certificates, check_console, check_port
from ophtha_daemon.monitoring.status import format_rename_command
from ophtha_daemon.monitoring.watch_status import check_watched_directory
from ophtha_daemon.store import audit, capacity, error_messages, statistics
from ophtha_daemon.store.database import DriverError, get_current_time, get_installation_id
from ophtha_daemon.store.home import SETTINGS_FILE, Home
from ophtha_daemon.store.tables import Mode

_MAX_CLOCK_SKEW_SECONDS = 60


def run_checks(directory: Path) -> Iterator[CheckResult]:
    try:
        home = Home(directory)
    except (OphthaError, OSError) as error:
        yield CheckResult(FAILED, "settings", _explain_error(error))
        return
    yield from _run_check("settings", _check_settings(home))
    if (owner := home.directory.stat().st_uid) != os.geteuid():
        # The remaining checks could create files that the daemon cannot write.
        yield CheckResult(FAILED, "permissions", f"The home is another user's. Use `sudo -u '#{owner}'`.")
        return
    yield from _run_check("permissions", _check_permissions(home))
    yield from (database_results := _run_check("database", _check_database(home)))
    has_database = database_results[0].grade is OK
    yield from _run_check("disk", _check_disk(home))
    yield from _run_check("GPU", check_gpu(home))
    for task in Task if has_database else ():
        yield from _run_check(f"{task} model", check_model(home, task, Mode.ACTIVE))
        yield from _run_check(f"{task} shadow", check_model(home, task, Mode.SHADOW), is_required=False)
    yield from _run_check("listener", check_port(home, "listener", home.settings.listener, has_database))
    if has_database:
        yield from _run_check("senders", _check_rejected_senders(home))
    yield from _run_check("console", check_console(home, has_database), is_required=False)
    yield from _run_check("LDAP", check_ldap(home, has_database), is_required=False)
    yield from _run_check("certificates", check_certificates(home))
    for destination in home.settings.destinations:
        yield from _run_check(str(destination), check_destination(home, destination))
    for watch in home.settings.watch if has_database else ():
        yield from _run_check(watch.directory, check_watched_directory(home, watch))


def _run_check(name: str, check: CheckMessages, *, is_required: bool = True) -> list[CheckResult]:
    """Run the generator `check`. Its failures are warnings unless reports depend on it (`is_required`)."""
    results, failure_grade = [], FAILED if is_required else WARNING
    try:
        for grade, message in check:
            results.append(CheckResult(failure_grade if grade is FAILED else grade, name, message))
    except Exception as error:
        results.append(CheckResult(failure_grade, name, _explain_error(error)))
    return results


def _explain_error(error: Exception) -> str:
    if isinstance(error, OphthaError):
        return str(error)
    if isinstance(error, DriverError):
        return error_messages.explain_database_error(error.orig)
    if isinstance(error, OSError) and error.filename:
        return error_messages.explain_file_error(error)
    return f"Internal error: {format_exception_location(error)}. Reinstall Ophtha; report it if it persists."


def _check_settings(home: Home) -> CheckMessages:
    settings = home.settings
    yield OK, f"{home.directory / SETTINGS_FILE} is valid."
    if not settings.destinations:
        yield FAILED, "No report destination is configured. Add a [[peers]] or [[dicomweb]] entry."
    if not settings.peers and not settings.sources and not settings.watch:
        yield FAILED, "No image source is configured. Add a [[peers]] or [[sources]] entry."
    for source in settings.sources:
        if not resolve_addresses(source.host):
            yield FAILED, f"The host of {source.ae_title} cannot be resolved. Check sources.host and DNS."
    if settings.site.demonstration:
        yield WARNING, "site.demonstration allows demonstration models. Disable it for clinical use."


def _check_permissions(home: Home) -> CheckMessages:
    directory, spool, tls = home.directory, home.spool, home.settings.tls
    key_files = [directory / key] if (key := tls.key or tls.certificate) else []
    errors = []
    for path in (directory, directory / SETTINGS_FILE, spool.directory, *key_files):
        if path.exists() and path.stat().st_mode & stat.S_IRWXO:
            errors.append((FAILED, f"{path} is accessible to all users. Run `chmod o-rwx` on it."))
    for path in (directory, spool.directory, spool.incoming, home.bundles, *directory.glob("*.db*")):
        if path.exists() and not os.access(path, os.R_OK | os.W_OK):
            errors.append((FAILED, f"{path} cannot be written. Assign it to the daemon's user: `chown -R`."))
    yield from errors or [(OK, "Files are private and writable.")]


def _check_database(home: Home) -> CheckMessages:
    with home.database.begin_write() as session:
        skew = abs((get_current_time(session) - datetime.datetime.now(datetime.UTC)).total_seconds())
        unconfigured = statistics.summarise_outbox(session, ()).keys() - home.settings.destination_names
        installation = get_installation_id(session)
    if home.database.is_sqlite and home.database.execute_autocommit("PRAGMA quick_check(1)") != ("ok",):
        raise OphthaError(f"SQLite's quick_check failed. {error_messages.DAMAGED_DATABASE_HINT}")
    yield OK, f"{home.database.engine.name} is reachable, and its schema is current."
    if skew > _MAX_CLOCK_SKEW_SECONDS:
        yield WARNING, f"Its clock differs from this machine's by {skew:.0f} s. Run NTP on both."
    for name in sorted(unconfigured):
        hint = f"Add it again or, if it was renamed, run {format_rename_command(name)}."
        yield WARNING, f"Reports wait for {name}, which is not in the settings. {hint}"
    if home.spool.list_installations() - {installation}:
        hint = f"If database.url is correct, delete every spool/used-by-* except used-by-{installation}."
        yield WARNING, f"Another database has used this spool. {hint}"


def _check_rejected_senders(home: Home) -> CheckMessages:
    """C-ECHO cannot detect these: many PACS accept any AE title, and some send from another address."""
    with home.database.begin_read() as session:
        since = get_current_time(session) - datetime.timedelta(days=1)
        senders = audit.list_rejected_senders(session, since)
    for title, address, called in senders:
        if reason := get_rejection_reason(home.settings, title, address, called):
            hint = "If it is legitimate, correct the settings or the sender, then send again."
            yield WARNING, f"{title!r} at {address} was refused in the last day: {reason}. {hint}"


def _check_disk(home: Home) -> CheckMessages:
    free, _ = home.spool.get_disk_space()
    reserve = capacity.get_reserve_bytes(home)
    summary = f"{free / 2**30:.1f} GB are free for the spool"
    hint = "Free some space, or lower storage.retention_days."
    if free <= reserve:
        yield FAILED, f"{summary}, under storage.min_free_megabytes, so images are refused. {hint}"
    elif free < 2 * reserve:
        yield WARNING, f"{summary}, close to storage.min_free_megabytes. {hint}"
    else:
        yield OK, f"{summary}."
