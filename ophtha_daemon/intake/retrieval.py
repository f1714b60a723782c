"""Retrieval from the peers: a range of dates, one study, or files that were purged from the spool."""

import datetime
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from ophtha_daemon.dicom.client import PeerUnavailableError
from ophtha_daemon.dicom.query import Archive, Series, open_archive
from ophtha_daemon.intake.store_handler import install_store_handler
from ophtha_daemon.store import queue
from ophtha_daemon.store.database import record_event
from ophtha_daemon.store.erased_studies import is_erased
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.instances import list_by_uids
from ophtha_daemon.store.tables import Instance, InstanceState, UnreadCause

# Non-ophthalmic devices use these modalities too, so only `fetch_study` requests them.
_GENERAL_MODALITIES = ("OT", "SC", "XC", "GM")
_HINTS = {
    "get": "see its log, and any message above",
    "move": "check that Ophtha's listener is running, and see its log",
}


@dataclass
class RetrievalResult:
    requested_uids: set[str] = field(default_factory=set)
    received_uids: set[str] = field(default_factory=set)
    error_messages: list[str] = field(default_factory=list)


def fetch_since(home: Home, first_day: datetime.date, *, dry_run: bool) -> RetrievalResult:
    """Retrieve the eye images that were never received, latest date first. Purged ones are excluded."""
    modalities = home.settings.retrieval.modalities

    def find_series(archive: Archive) -> Iterator[Series]:
        today = datetime.date.today()
        for age in range((today - first_day).days + 1):  # One query per day avoids the result limit.
            for study_uid in archive.find_studies(today - datetime.timedelta(days=age), modalities):
                with home.database.begin_read() as session:
                    if is_erased(session, study_uid):
                        continue
                yield from archive.find_series(study_uid, modalities)

    return _fetch_instances(
        home, find_series, lambda row: row.unread_cause != UnreadCause.NOT_STORED, dry_run
    )


def fetch_study(home: Home, study_uid: str, *, dry_run: bool) -> RetrievalResult:
    """Retrieve the study's eye images that were never received, or were skipped and then purged."""
    if not re.fullmatch(r"[\d.]{1,64}", study_uid):  # Excludes the wildcards of a DICOM query.
        return RetrievalResult(error_messages=["A study UID must be 1 to 64 digits and dots."])
    modalities = (*home.settings.retrieval.modalities, *_GENERAL_MODALITIES)
    return _fetch_instances(
        home,
        lambda archive: archive.find_series(study_uid, modalities),
        lambda instance: instance.state is not InstanceState.SKIPPED or home.spool.has_file(instance.file),
        dry_run,
    )


def restore_files(home: Home, instances: Iterable[Instance]) -> RetrievalResult:
    """Retrieve the purged files of `instances`. A file is accepted only if its fingerprint matches."""
    groups = defaultdict(list)
    for instance in instances:
        groups[instance.study_uid, instance.series_uid].append(instance.sop_instance_uid)
    series = [Series(*key, uids) for key, uids in groups.items()]
    unused_states = InstanceState.SKIPPED, InstanceState.SUPERSEDED
    result = _fetch_instances(
        home, lambda _: series, lambda row: row.state not in unused_states and home.spool.has_file(row.file)
    )
    _run_comparisons(home, result.received_uids)
    return result


def _fetch_instances(
    home: Home,
    search: Callable[[Archive], Iterable[Series]],
    is_present: Callable[[Instance], bool],
    dry_run: bool = False,
) -> RetrievalResult:
    """Request from each peer the instances that `search` finds, except those with a row that `is_present`."""

    def list_missing(uids: Collection[str]) -> list[str]:
        with home.database.begin_read() as session:
            present = {row.sop_instance_uid for row in list_by_uids(session, uids) if is_present(row)}
        return [uid for uid in dict.fromkeys(uids) if uid not in present]

    result = RetrievalResult()
    peers = [peer for peer in home.settings.peers if peer.retrieve != "never"]
    if not peers:
        result.error_messages.append("No peer may be asked for images; add one, or change its `retrieve`.")
    for peer in peers:
        requested: set[str] = set()
        try:
            with open_archive(home.settings, home.directory, peer) as archive:
                install_store_handler(archive.association, home, peer.ae_title)
                for series in search(archive):
                    uids = list_missing(series.instance_uids)
                    requested.update(uids)
                    if not dry_run:
                        archive.retrieve_instances(series, uids)
            if not dry_run and (count := len(list_missing(requested))):
                hint = _HINTS[archive.method]
                result.error_messages.append(f"{peer}: images that did not arrive: {count}; {hint}.")
        except PeerUnavailableError as error:
            result.error_messages.append(f"{peer}: {error}.")
        result.requested_uids |= requested
    result.received_uids = result.requested_uids - set(list_missing(result.requested_uids))
    if result.received_uids and not dry_run:
        with home.database.begin_write() as session:
            record_event(session, "fetch", {"count": len(result.received_uids)})
    return result


def _run_comparisons(home: Home, uids: Collection[str]) -> None:
    """Run the comparison jobs that restore the files of `uids`, since no worker may be available."""
    timeout = home.settings.retrieval.timeout_seconds
    deadline = time.monotonic() + timeout
    while uids and time.monotonic() < deadline:
        with home.database.begin_write() as session:
            job = queue.claim_job(session, [], timeout)
        if job:
            from ophtha_daemon.intake.duplicates import compare_duplicate  # Imports OpenCV.

            attempt_count = job.attempts - job.uncounted_attempts
            compare_duplicate(home, job, may_decode=attempt_count <= home.settings.analysis.max_attempts)
            deadline = time.monotonic() + timeout
            continue
        with home.database.begin_read() as session:
            rows = list_by_uids(session, uids)
        if uids := [row.sop_instance_uid for row in rows if row.state is InstanceState.COMPARING]:
            time.sleep(0.2)
