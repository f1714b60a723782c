"""All access to a watched directory, which is read-only. Any call can block while a share hangs."""

import contextlib
import hashlib
import os
import posixpath
import re
import stat
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ophtha_daemon.dicom.partial_header import PREFIX_BYTES, parse_partial_header
from ophtha_daemon.models.errors import OphthaError

type Signature = tuple[int, int, int]
"""Size, modification time and change time. It is compared only for equality, so a server's clock is
irrelevant, and it omits the inode number, which a remount can change."""

_UNREADABLE_DIRECTORY: Signature = (0, 0, 0)
_IGNORED_NAME = re.compile(
    # rsync writes `a.bmp` as `.a.bmp.XXXXXX`, which must keep the exam open.
    r"\.(?![^_].*\.\w{3,4}\.\w{6}$).*|~\$.*|(?:eh)?thumbs\.db(?::.*)?|desktop\.ini|dicomdir|icon\r|__macosx"
    r"|@eadir|lost\+found|\$recycle\.bin|system volume information|[#@]recycle|[#~]snapshot",
    re.IGNORECASE | re.DOTALL,
)
_FULL_SCAN_INTERVAL_FACTOR = 20
"""Full scans take at most one part in this many of the time."""
_CHUNK_BYTES = 2**16
_ZERO_CHUNK, _ZERO_TAIL = bytes(_CHUNK_BYTES), bytes(32)


class _Listing(NamedTuple):
    signature: Signature
    files: dict[str, Signature]
    subdirectories: list[str]


@dataclass(frozen=True)
class FileCopy:
    path: Path
    digest: str = ""
    may_be_preallocated: bool = False
    is_over_limit: bool = False
    """Only the first `PREFIX_BYTES` were copied."""
    error_message: str = ""


class Scanner:
    """Paths are relative to `directory`. `excluded_directory`, the home, is never entered."""

    def __init__(self, directory: str, excluded_directory: Path) -> None:
        self._directory, self._excluded_directory = directory, excluded_directory
        self._listings: dict[str, _Listing] = {}
        self._recently_changed: set[str] = set()
        self._next_full_scan_at = 0.0

    def scan_changes(self, active_directories: Collection[str]) -> dict[str, Signature | None]:
        """Return the files that changed since the previous scan, with None for those that are gone.

        Between full scans, a subdirectory is listed only if it is in `active_directories` or has changed.
        """
        started_at = time.monotonic()
        is_full = started_at >= self._next_full_scan_at
        excluded = os.path.relpath(self._excluded_directory.resolve(), Path(self._directory).resolve())
        listings, remaining = {}, [""]
        while remaining:
            name = remaining.pop()
            is_forced = is_full or name in active_directories or name in self._recently_changed
            listings[name] = listing = self._list_directory(
                name, None if is_forced else self._listings.get(name)
            )
            remaining += [child for child in listing.subdirectories if child != excluded]
        changes: dict[str, Signature | None] = {}
        if is_full:
            self._recently_changed.clear()
        for name in listings.keys() | self._listings.keys():
            old, new = (source[name].files if name in source else {} for source in (self._listings, listings))
            if old is not new and old != new:
                changes |= dict.fromkeys(old.keys() - new.keys()) | dict(new.items() - old.items())
            if self._listings and listings.get(name) != self._listings.get(name):
                self._recently_changed.add(name)  # A share may cache or round a directory's times.
        self._listings = listings
        if is_full:
            self._next_full_scan_at = started_at + _FULL_SCAN_INTERVAL_FACTOR * (
                time.monotonic() - started_at
            )
        return changes

    def has_file(self, path: str, signature: str) -> bool:
        """Return whether the latest scan listed `path` with the formatted `signature`."""
        listing = self._listings.get(posixpath.dirname(path))
        return bool(listing and path in listing.files and format_signature(listing.files[path]) == signature)

    def read_patient_id(self, path: str) -> str:
        """Return the patient ID of a DICOM file, which may be incomplete, or "" for any other file."""
        with contextlib.suppress(OSError), _open_file(source := Path(self._directory, path)) as file:
            if (prefix := file.read(PREFIX_BYTES) or b"")[128:132] == b"DICM":
                return parse_partial_header(source, prefix).get_text("PatientID")
        return ""

    def copy_file(self, path: str, signature: Signature, target: Path, max_bytes: int) -> FileCopy | None:
        """Copy `path` to `target`. Return None if it no longer has `signature`."""
        source, (size, *_) = Path(self._directory, path), signature
        digest, has_zeros, tail, copied_bytes = hashlib.sha256(), False, b"", 0
        expected_bytes = size if size <= max_bytes else PREFIX_BYTES
        with target.open("wb") as output:
            try:
                if signature == _UNREADABLE_DIRECTORY:
                    return FileCopy(target, error_message="a directory that cannot be listed")
                if not stat.S_ISREG(source.lstat().st_mode):
                    return FileCopy(target, error_message="a link or a special file, which is not followed")
                with _open_file(source) as file:
                    while chunk := file.read(min(_CHUNK_BYTES, expected_bytes - copied_bytes)):
                        copied_bytes += output.write(chunk)
                        digest.update(chunk)
                        has_zeros |= chunk == _ZERO_CHUNK
                        tail = tail[-len(_ZERO_TAIL) :] + chunk
                if _get_signature(source.lstat()) != signature or copied_bytes != expected_bytes:
                    return None
            except FileNotFoundError:
                return None
            except PermissionError:  # Other errors concern the share or the spool, and are retried.
                return FileCopy(target, error_message="permission to read it is denied")
        is_over_limit = size > max_bytes
        has_zeros = (has_zeros or tail.endswith(_ZERO_TAIL)) and not is_over_limit
        return FileCopy(target, digest.hexdigest(), has_zeros, is_over_limit)

    def _list_directory(self, name: str, cached: _Listing | None) -> _Listing:
        path, prefix = posixpath.join(self._directory, name), name and f"{name}/"
        files, subdirectories = {}, []
        try:
            signature = _get_signature(os.stat(path))  # noqa: PTH116 (faster than `Path.stat`)
            if cached and cached.signature == signature:
                return cached
            with os.scandir(path) as entries:
                for entry in entries:
                    if _IGNORED_NAME.fullmatch(entry.name):
                        continue
                    try:
                        if entry.is_dir(follow_symlinks=False):
                            subdirectories.append(prefix + entry.name)
                        else:
                            files[prefix + entry.name] = _get_signature(entry.stat(follow_symlinks=False))
                    except FileNotFoundError:
                        continue
        except OSError as error:
            if not name:
                raise
            files = {} if isinstance(error, FileNotFoundError) else {prefix: _UNREADABLE_DIRECTORY}
            return _Listing(_UNREADABLE_DIRECTORY, files, [])
        return _Listing(signature, files, subdirectories)


def check_directory(directory: str, known_inode: str) -> str:
    """Return the inode number of `directory`. Raise `OphthaError` if its share has gone away."""
    path = Path(directory)
    try:
        inode = str(path.stat().st_ino)
        with os.scandir(path) as entries:
            is_empty = all(_IGNORED_NAME.fullmatch(entry.name) for entry in entries)
    except OSError as error:
        raise OphthaError(f"it cannot be read ({error.strerror}); check that the share is mounted") from None
    if is_empty and known_inode not in ("", inode) and not path.is_mount():
        raise OphthaError("an empty directory has replaced it; check that the share is mounted")
    return inode


def format_signature(signature: Signature) -> str:
    return ":".join(map(str, signature))


def to_display_path(path: str) -> str:
    """Replace the bytes that are not UTF-8, which no database stores."""
    return os.fsencode(path).decode(errors="replace")


def _open_file(path: Path) -> BinaryIO:
    """A link is not followed, since it could name any file of this machine, and a FIFO does not block."""
    return os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")


def _get_signature(status: os.stat_result) -> Signature:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
