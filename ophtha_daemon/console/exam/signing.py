"""The view model of an exam's sign-offs and of its signing form."""

from collections.abc import Sequence
from dataclasses import dataclass

from ophtha_daemon.core.sign_offs import SignOff
from ophtha_daemon.store import eye_results, sign_off_queries
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Analysis, Instance


@dataclass(frozen=True)
class SignOffEntry:
    sign_off: SignOff
    is_amended: bool
    is_withdrawn: bool
    """One of its images has left the exam, and may be another patient's."""
    late_image_ids: set[int]
    has_later_result: bool

    @property
    def is_current(self) -> bool:
        return not (self.is_amended or self.is_withdrawn)

    @property
    def is_up_to_date(self) -> bool:
        return self.is_current and not (self.late_image_ids or self.has_later_result)


def list_entries(session: Session, exam_id: int, instances: Sequence[Instance]) -> list[SignOffEntry]:
    """Return the exam's sign-off history, newest first."""
    history, image_ids = sign_off_queries.list_sign_offs(session, exam_id), {row.id for row in instances}
    latest = {sign_off.account: sign_off for sign_off in history}
    return [
        SignOffEntry(
            sign_off,
            is_amended=latest[sign_off.account] is not sign_off,
            is_withdrawn=not sign_off.image_ids <= image_ids,
            late_image_ids=image_ids - sign_off.image_ids,
            has_later_result=eye_results.has_later_result(session, exam_id, sign_off),
        )
        for sign_off in reversed(history)
    ]


def get_unavailable_reason(
    home: Home, instances: Sequence[Instance], report: Analysis | None, *, is_held: bool
) -> str:
    """Return why the exam cannot be signed now, or an empty string."""
    if is_held:
        return "This exam is on hold. Sign it when the hold is settled."
    if report is None:
        return "This exam has no report yet. Sign it when it has one."
    if not all(home.spool.has_file(instance.file) for instance in instances):
        return "Some images are no longer kept here. Have the study sent again, then sign it."
    if not {instance.id for instance in instances}.issubset(report.revision.image_ids):
        return "Some images are not analysed yet. Reload the page in a moment, then sign."
    return ""
