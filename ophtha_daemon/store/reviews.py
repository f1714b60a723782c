"""Clinicians' reviews. The table is append-only: only its author's later review supersedes one."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Outcome, Task
from ophtha_daemon.models.task_registry import TASK_SPECS
from ophtha_daemon.store import eye_results, review_queries, review_rules
from ophtha_daemon.store.database import get_current_time, is_among, record_event
from ophtha_daemon.store.tables import Exam, Instance, Review, ReviewPurpose

OUTCOMES = {task: (*spec.outcomes, Outcome.UNGRADABLE) for task, spec in TASK_SPECS.items()}
"""The outcomes that a reviewer may select."""

MAX_NOTE_LENGTH = 1000


class StaleReviewError(OphthaError):
    """An image left the eye, or the author's review of it changed, after they were displayed."""


@dataclass(frozen=True)
class Diagnosis:
    """A reviewer's outcome for one eye, and the images that it covers. See `Review` for the fields."""

    eye_key: str
    outcome: Outcome
    image_ids: Collection[int]
    replaces: int | None
    """The ID of the author's latest review for `purpose` when the eye was displayed."""
    is_blind: bool
    marked_frames: Collection[tuple[int, int]] = ()
    note: str = ""
    is_sampled: bool = False
    purpose: ReviewPurpose = ReviewPurpose.CLINICAL
    displayed_outcome: Outcome | None = None


def add_review(session: Session, exam_id: int, diagnosis: Diagnosis, author: str) -> Review:
    exam = session.get(Exam, exam_id, with_for_update=True)
    if exam is None:
        raise OphthaError(f"There is no exam {exam_id}.")
    _validate_diagnosis(exam.task, diagnosis)
    ids_by_eye = eye_results.group_image_ids_by_eye(session, exam.id)
    if not set(diagnosis.image_ids).issubset(ids_by_eye.get(diagnosis.eye_key, ())):
        raise StaleReviewError("This eye's images have changed since they were shown. Look again, then save.")
    own_reviews = review_rules.list_own_reviews(
        list_reviews(session, exam.id), ids_by_eye, diagnosis.eye_key, author, diagnosis.purpose
    )
    if max((previous.id for previous in own_reviews), default=None) != diagnosis.replaces:
        raise StaleReviewError("You have reviewed this eye on another page since. Look again, then save.")
    for previous in own_reviews:
        previous.is_current = False
    is_clinical = diagnosis.purpose is ReviewPurpose.CLINICAL
    review = Review(
        exam_id=exam.id,
        eye_key=diagnosis.eye_key,
        outcome=diagnosis.outcome,
        image_ids=sorted(set(diagnosis.image_ids)),
        purpose=diagnosis.purpose,
        displayed_outcome=diagnosis.displayed_outcome if is_clinical else None,
        marked_frames=[list(frame) for frame in sorted(set(diagnosis.marked_frames))],
        is_blind=diagnosis.is_blind,
        is_sampled=diagnosis.is_sampled,
        note=diagnosis.note,
        is_current=True,
        created_at=get_current_time(session),
        author=author,
    )
    session.add(review)
    session.flush()
    eye_results.update_worklist_fields(session, exam)
    record_event(session, "review", author=author, exam=exam.id, review=review.id)
    return review


def list_reviews(session: Session, exam_id: int) -> Sequence[Review]:
    """Return the exam's reviews, oldest first, including superseded and invalid ones."""
    return review_queries.group_reviews(session, [exam_id])[exam_id]


def move_reviews_with_images(session: Session, exam: Exam) -> None:
    """Move each review of `exam` whose images are now all in one other exam of its task. Lock both first."""
    for review in list_reviews(session, exam.id):
        owners = select(Instance.exam_id).where(is_among(Instance.id, review.image_ids)).distinct()
        exam_ids = session.scalars(owners).all()
        if len(exam_ids) == 1 and exam_ids[0] and session.get_one(Exam, exam_ids[0]).task is exam.task:
            review.exam_id = exam_ids[0]


def _validate_diagnosis(task: Task, diagnosis: Diagnosis) -> None:
    if diagnosis.outcome not in OUTCOMES[task]:
        raise OphthaError(f"Choose one of: {', '.join(OUTCOMES[task])}.")
    if not diagnosis.image_ids:
        raise OphthaError("A review covers at least one image.")
    if diagnosis.marked_frames and diagnosis.outcome is not Outcome.POSITIVE:
        raise OphthaError("Frames are marked as showing filaments. Choose positive, or clear the marks.")
    if not {image_id for image_id, _ in diagnosis.marked_frames} <= set(diagnosis.image_ids):
        raise OphthaError("A marked frame is not one of this eye's. Open the exam again.")
    if len(diagnosis.note) > MAX_NOTE_LENGTH or "\0" in diagnosis.note:
        raise OphthaError(f"A note is plain text of at most {MAX_NOTE_LENGTH} characters.")
