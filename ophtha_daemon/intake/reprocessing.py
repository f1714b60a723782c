"""New revisions of selected exams, under the current routes."""

from dataclasses import dataclass, field, replace

from ophtha_daemon.intake import retrieval
from ophtha_daemon.intake.rerouting import route_stored_instances
from ophtha_daemon.store import queue
from ophtha_daemon.store.database import Session, acquire_lock, record_event
from ophtha_daemon.store.exams import Selection, find_and_lock_exam, list_selected_exams
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.instances import list_exam_instances
from ophtha_daemon.store.removal_tables import Removal
from ophtha_daemon.store.tables import Exam, Instance, InstanceState


@dataclass
class ReprocessResult:
    queued: list[Exam] = field(default_factory=list)
    incomplete: list[Exam] = field(default_factory=list)
    """Unchanged, because some of their files are neither in the spool nor retrievable."""
    skipped_count: int = 0
    """Instances that the current routes removed from their exams. An empty exam is not queued."""
    outdated_reports: list[Removal] = field(default_factory=list)
    """Reports on those instances, which must be removed from the PACS manually."""
    fetched_count: int = 0
    unfetched_count: int = 0
    """Instances of the selected study that a peer lists but did not send."""
    error_messages: list[str] = field(default_factory=list)

    def add_retrieval(self, retrieved: retrieval.RetrievalResult, *, dry_run: bool = False) -> None:
        self.fetched_count += len(retrieved.requested_uids if dry_run else retrieved.received_uids)
        self.error_messages += [text for text in retrieved.error_messages if text not in self.error_messages]


def reprocess_exams(home: Home, selection: Selection, *, dry_run: bool) -> ReprocessResult:
    """Queue a new revision of each selected exam, after retrieving its purged files.

    With `dry_run`, every exam counts as queued and every instance that would be requested as fetched.
    """
    result = ReprocessResult()
    if not dry_run and not selection.failed and selection.model is None:
        route_stored_instances(home, selection, InstanceState.SKIPPED)
    if selection.study and selection == Selection(study=selection.study):
        retrieved = retrieval.fetch_study(home, selection.study, dry_run=dry_run)
        result.add_retrieval(retrieved, dry_run=dry_run)
        result.unfetched_count = len(retrieved.requested_uids) - result.fetched_count
    with home.database.begin_read() as session:
        exams = list(list_selected_exams(session, selection))
        purged = [instance for exam in exams for instance in _list_purged_instances(session, home, exam)]
    if dry_run:
        return replace(result, queued=exams, fetched_count=result.fetched_count + len(purged))
    if purged:
        result.add_retrieval(retrieval.restore_files(home, purged))
    for exam in exams:
        _enqueue_exam(home, exam, selection, result)
    return result


def _enqueue_exam(home: Home, exam: Exam, selection: Selection, result: ReprocessResult) -> None:
    """Queue `exam` unless a file is missing, since "ungradable" would then replace a valid report."""
    with home.database.begin_read() as session:
        if _list_purged_instances(session, home, exam):
            result.incomplete.append(exam)
            return
    skipped_count, outdated = route_stored_instances(home, Selection(exam=exam.id), InstanceState.IN_EXAM)
    result.skipped_count += skipped_count
    result.outdated_reports += outdated
    with home.database.begin_write() as session:
        acquire_lock(session, "intake")  # For an exact count of old exams.
        if not (locked := find_and_lock_exam(session, exam.id)):  # Purged concurrently.
            return
        if _list_purged_instances(session, home, exam):  # Retention ran concurrently.
            result.incomplete.append(exam)
            return
        is_requested = selection.is_explicit or any(row.reported_analysis for row in locked.revisions)
        queue.add_revision(session, locked, home.settings.backlog, is_requested=is_requested)
        record_event(session, "reprocess", exam=exam.id)
        if list_exam_instances(session, exam.id):
            result.queued.append(exam)


def _list_purged_instances(session: Session, home: Home, exam: Exam) -> list[Instance]:
    return [row for row in list_exam_instances(session, exam.id) if not home.spool.has_file(row.file)]
