"""User-facing messages for file system, database, model loading and job errors."""

import errno
import re
import sqlite3

from ophtha_daemon.models.errors import OphthaError

DAMAGED_DATABASE_HINT = (
    "It is damaged: stop the daemon, move ophtha.db* out of the home, and `ophtha restore` a backup."
)

_FREE_SPACE = "Free some space on its disk."
_CHECK_USER = "Check which user runs Ophtha, and that this user may read and write there."
_NOT_A_DIRECTORY = "The path is a file where a folder is needed."
_FILE_HINTS = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EACCES: _CHECK_USER,
    errno.EROFS: "Specify a writable path.",
    errno.EEXIST: _NOT_A_DIRECTORY,
    errno.ENOTDIR: _NOT_A_DIRECTORY,
    errno.EISDIR: "Specify a file instead.",
}
_SQLITE_HINTS = {
    sqlite3.SQLITE_CORRUPT: DAMAGED_DATABASE_HINT,
    sqlite3.SQLITE_NOTADB: DAMAGED_DATABASE_HINT,
    sqlite3.SQLITE_FULL: _FREE_SPACE,
    sqlite3.SQLITE_READONLY: _CHECK_USER,
    sqlite3.SQLITE_BUSY: "Retry after the other program has released its lock.",
}

_RETRY = "then analyse the exam again."
_JOB_MESSAGES = {  # A pattern for the start of `Job.error`: its cause and remedy.
    r"earlier images": "Some of its images have left the spool. Send the study again, or reprocess it.",
    r"\w*MemoryError|OSError \(Cannot allocate|[\w ]+ ran out of memory": (
        f"The worker ran out of memory. Give it more memory or run fewer workers, {_RETRY}"
    ),
    r"its worker crashed": (
        "The worker crashed or exceeded `analysis.deadline_seconds`. "
        f"Raise that setting if the exam is large, {_RETRY}"
    ),
    r"its worker was|$": f"The worker was stopped during the analysis. Find out what stops it, {_RETRY}",
    r"the database|(Interface|Internal|Timeout)Error in": (
        f"The database was unavailable. Run `ophtha doctor`, {_RETRY}"
    ),
    r"\w+ \((No space|Disk quota)": f"The spool's disk was full. Free some space, {_RETRY}",
    r"(OS|Permission|FileNotFound|\w+ADirectory)Error": (
        f"A file could not be read or written. Check disk and permissions with `ophtha doctor`, {_RETRY}"
    ),
    r"(Accelerator|Cuda)Error": f"The GPU failed. Run `ophtha doctor`, {_RETRY}",
    r"(UnreadableImage|InvalidDicom|EOF)Error": "One of its files is damaged. Send the study again.",
}
_INTERNAL_ERROR = (
    "Ophtha had an internal error. Analyse the exam again, and report it with the log if it recurs."
)


def explain_job_error(diagnostic: str) -> str:
    """Return the cause and remedy for `Job.error`: an exception's type and location, or a worker's exit.

    It is empty after a power failure. The result quotes nothing from `diagnostic`, which is also in the log.
    """
    messages = (message for pattern, message in _JOB_MESSAGES.items() if re.match(pattern, diagnostic))
    return next(messages, _INTERNAL_ERROR)


def explain_load_error(error: Exception) -> str:
    """Return the cause and remedy for an `error` raised while loading a model."""
    if isinstance(error, OphthaError):
        return str(error)
    if isinstance(error, OSError):
        return explain_file_error(error)
    if type(error).__name__.endswith("MemoryError"):  # torch's does not derive from `MemoryError`.
        return "There is not enough memory to load it. Add memory, or run fewer workers."
    return "Its files are intact, but loading them failed. Reinstall Ophtha, or train the model again."


def explain_file_error(error: OSError) -> str:
    location = f"{error.filename}: " if error.filename else ""
    hint = _FILE_HINTS.get(error.errno or 0, "Check the path, and its disk." if location else "")
    return f"{location}{error.strerror or error}. {hint}".rstrip()


def explain_database_error(error: BaseException | None) -> str:
    """Describe the driver's `error`. Only its first line is included, since later lines may quote a row."""
    hint = "Check database.url, and that the server is running."
    if isinstance(error, sqlite3.Error):
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # Drop the extended result code.
        hint = _SQLITE_HINTS.get(code, "Check database.url, the home's permissions and its disk.")
    cause = str(error).partition("\n")[0]
    return f"The database cannot be used: {cause}. {hint}"
