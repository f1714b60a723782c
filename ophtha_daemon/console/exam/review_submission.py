"""Saving and signing. The page stays open until the response arrives, so a rejection loses no input."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field

from ophtha_daemon.console.exam import labelling, navigation, signing
from ophtha_daemon.console.exam.eye_views import format_eye_key
from ophtha_daemon.console.exam.stacks import FrameReference, build_stacks
from ophtha_daemon.console.request_context import RowId, UserContext
from ophtha_daemon.core.sign_offs import SignedEye
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Outcome
from ophtha_daemon.store import accounts, exam_history, reviews, sign_offs
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.eye_results import get_eye_key
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.instances import list_exam_instances
from ophtha_daemon.store.tables import ReviewPurpose

router = APIRouter(prefix="/exams/{exam_id}")


class EyeReview(BaseModel):
    eye_key: Annotated[str, Field(alias="side")]
    outcome: Outcome
    image_ids: list[int]
    replaces: int | None
    displayed_outcome: Outcome | None = None
    marked_frames: list[FrameReference] = []
    note: str = ""


class Submission(BaseModel):
    eyes: Annotated[list[EyeReview], Field(min_length=1)]
    purpose: ReviewPurpose = ReviewPurpose.CLINICAL


class EyeSignOff(BaseModel):
    review: EyeReview
    displayed_image_ids: tuple[int, ...]
    """The sign-off covers all of them, even if the frame marks of `review` cover fewer."""
    is_measurement_rejected: bool = False


class SignOffSubmission(BaseModel):
    eyes: Annotated[list[EyeSignOff], Field(min_length=1)]
    displayed_revision: int
    displayed_sign_off_count: int


@router.post("/review", status_code=204)
def save_reviews(context: UserContext, exam_id: RowId, submission: Submission) -> None:
    """Save all eyes in one transaction."""
    _check_files(context.home, exam_id, submission.eyes)
    with context.home.database.begin_write() as session:
        _add_reviews(context, session, exam_id, submission.eyes, submission.purpose)
        is_clinical = submission.purpose is ReviewPurpose.CLINICAL
        open_issue = navigation.describe_open_issue(session, exam_id) if is_clinical else ""
    context.set_notice(f"Saved your review of exam {exam_id}. {open_issue}")


@router.post("/sign-off", status_code=204)
def sign_exam(context: UserContext, exam_id: RowId, submission: SignOffSubmission) -> None:
    """Store the sign-off and its author's clinical reviews in one transaction."""
    eye_reviews = [eye.review for eye in submission.eyes]
    _check_files(context.home, exam_id, eye_reviews)
    signed_eyes = [
        SignedEye(
            review.eye_key, review.outcome, eye.displayed_image_ids, review.note, eye.is_measurement_rejected
        )
        for eye, review in zip(submission.eyes, eye_reviews, strict=True)
    ]
    with context.home.database.begin_write() as session:
        _add_reviews(context, session, exam_id, eye_reviews, ReviewPurpose.CLINICAL)  # Locks the exam.
        _check_signable(context, session, exam_id)
        try:
            sign_offs.sign_exam(
                session,
                exam_id,
                signed_eyes,
                account=context.user_name,
                signer_name=accounts.get_person_name(session, context.user_name),
                displayed_revision=submission.displayed_revision,
                displayed_sign_off_count=submission.displayed_sign_off_count,
            )
        except sign_offs.StaleSignOffError as error:
            raise HTTPException(409, f"Nothing was saved. {error}") from None
        open_issue = navigation.describe_open_issue(session, exam_id)
    context.set_notice(f"Signed exam {exam_id}. {open_issue}")


def _add_reviews(
    context: UserContext, session: Session, exam_id: int, eyes: Sequence[EyeReview], purpose: ReviewPurpose
) -> None:
    """`is_blind` comes from the audit trail, not from the client."""
    is_blind = not exam_history.has_viewed_result(session, context.user_name, exam_id)
    is_sampled = purpose is ReviewPurpose.LABELLING and labelling.is_sampled(context, exam_id)
    for eye in eyes:
        diagnosis = reviews.Diagnosis(**dict(eye), is_blind=is_blind, is_sampled=is_sampled, purpose=purpose)
        try:
            reviews.add_review(session, exam_id, diagnosis, context.user_name)
        except OphthaError as error:
            raise _build_error(
                409 if isinstance(error, reviews.StaleReviewError) else 400, eye, error
            ) from None


def _check_signable(context: UserContext, session: Session, exam_id: int) -> None:
    exam = exam_history.find_exam(session, exam_id)
    report = exam_history.get_current_report(session, exam) if exam else None
    instances, is_held = list_exam_instances(session, exam_id), exam_history.is_held(session, exam_id)
    reason = signing.get_unavailable_reason(context.home, instances, report, is_held=is_held)
    if report and not (report.failure or exam_history.has_viewed_result(session, context.user_name, exam_id)):
        reason = "Open the exam from the worklist, with its result, to sign it."
    if reason:
        raise HTTPException(409, f"Nothing was saved. {reason}")


def _check_files(home: Home, exam_id: int, eyes: Sequence[EyeReview]) -> None:
    """Validate `eyes` against the spool files. `reviews.add_review` rejects images that left their eye."""
    with home.database.begin_read() as session:
        instances = list_exam_instances(session, exam_id)
    for eye in eyes:
        members = [
            row
            for row in instances
            if get_eye_key(row.eye, row.series_uid, row.contradicted_eye) == eye.eye_key
        ]
        if not members or not {row.id for row in members}.issuperset(eye.image_ids):
            continue
        if not any(home.spool.has_file(row.file) for row in members):
            raise _build_error(409, eye, "Its images are no longer kept here, so it cannot be reviewed.")
        if eye.marked_frames:
            frames = {frame for stack in build_stacks(home, members) for frame in stack.frames}
            if not frames.issuperset(eye.marked_frames):
                raise _build_error(400, eye, "A marked frame does not exist. Open the exam again.")


def _build_error(status: int, eye: EyeReview, reason: object) -> HTTPException:
    return HTTPException(status, f"Nothing was saved. {format_eye_key(eye.eye_key)}: {reason}")
