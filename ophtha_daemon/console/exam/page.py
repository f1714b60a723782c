"""The exam page, with the model's result or blind."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, HTTPException, Response

from ophtha_daemon.analysis.patient_history import PatientHistory
from ophtha_daemon.console.exam import history, image_cache, navigation, signing, trend
from ophtha_daemon.console.exam.eye_views import build_eye_views
from ophtha_daemon.console.exam.model_result import SpooledEvidence, build_model_result
from ophtha_daemon.console.exam.review_views import ExamReviews
from ophtha_daemon.console.request_context import RowId, UserContext
from ophtha_daemon.models.task_registry import TASK_SPECS
from ophtha_daemon.store import exam_history, eye_results, registry, reviews
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.exam_summaries import get_exam_states
from ophtha_daemon.store.instances import list_exam_instances
from ophtha_daemon.store.tables import Exam, Instance, ReviewPurpose

router = APIRouter()
router.include_router(navigation.router)


@router.get("/exams/{exam_id}")
def show_exam(
    context: UserContext, exam_id: RowId, blind: bool = False, worklist_url: navigation.WorklistUrl = ""
) -> Response:
    return render_exam_page(context, exam_id, is_blind=blind, worklist_url=worklist_url)


def render_exam_page(
    context: UserContext,
    exam_id: int,
    *,
    is_blind: bool,
    queue: dict[str, Any] | None = None,
    worklist_url: str = "",
) -> Response:
    """With `is_blind`, no result is loaded, so none can leak into the page."""
    with context.home.database.begin_read() as session:
        if not (exam := exam_history.find_exam(session, exam_id)):
            raise HTTPException(404, f"There is no exam {exam_id}. It may have been purged.")
        purpose = ReviewPurpose.LABELLING if is_blind or queue else ReviewPurpose.CLINICAL
        next_url = f"/label?after={exam_id}" if queue else None
        if purpose is ReviewPurpose.CLINICAL:
            next_url = navigation.build_next_url(context, exam, worklist_url)
        values: dict[str, Any] = {"exam": exam, "is_blind": is_blind, "queue": queue}
        values |= {"purpose": purpose, "next_url": next_url}
        viewed_ids = set()
        if instances := list_exam_instances(session, exam_id):
            values |= _build_page_values(context, session, exam, instances, purpose, is_blind)
            viewed_ids = {
                entry.exam.id for entry in values["revisions"] + values["visits"] if entry.headlines
            }
            if values["model_result"] and values["model_result"].summaries:
                viewed_ids.add(exam_id)
                viewed_ids |= values["trends"].exam_ids
        response = context.render_page("exam/page.html" if instances else "exam/withdrawn.html", **values)
    context.record_exam_view(exam_id, blind=is_blind)
    context.record_result_views(*viewed_ids)
    return response


def _build_page_values(
    context: UserContext,
    session: Session,
    exam: Exam,
    instances: Sequence[Instance],
    purpose: ReviewPurpose,
    is_blind: bool,
) -> dict[str, Any]:
    home, evidence, newest = context.home, SpooledEvidence(context.home, instances), instances[-1]
    ids_by_eye = eye_results.group_image_ids_by_eye(session, exam.id)
    # Read before the report, so that a review cannot acknowledge a result that is newer than the page.
    outcomes = {} if is_blind else eye_results.get_result_outcomes(session, exam, ids_by_eye)
    analysis = None if is_blind else exam_history.get_current_report(session, exam)
    result = build_model_result(home, analysis, evidence) if analysis else None
    all_reviews = reviews.list_reviews(session, exam.id)
    exam_reviews = ExamReviews(all_reviews, ids_by_eye, outcomes, context.user_name, purpose, is_blind)
    sign_offs = [] if is_blind else signing.list_entries(session, exam.id, instances)
    current_sign_offs = [entry.sign_off for entry in sign_offs if entry.is_current]
    state = get_exam_states(session, [exam.id])[exam.id]
    revisions = [] if is_blind else history.list_previous_revisions(session, exam, analysis)
    late_ids = {row.id for row in instances} - set(analysis.revision.image_ids) if analysis else set()
    patient_history = PatientHistory(session, [] if is_blind else [exam.id])
    return {
        "state": state,
        "sign_offs": sign_offs,
        "is_signed": any(entry.is_up_to_date for entry in sign_offs),
        "own_sign_off": next((row for row in current_sign_offs if row.account == context.user_name), None),
        "unsignable_reason": signing.get_unavailable_reason(
            home, instances, analysis, is_held=state == "held"
        ),
        "has_viewed_result": exam_history.has_viewed_result(session, context.user_name, exam.id),
        "has_frame_sequences": TASK_SPECS[exam.task].has_frame_sequences,
        "choices": reviews.OUTCOMES[exam.task],
        "patient": newest,
        "sex": image_cache.get_header(home, newest).get_text("PatientSex"),
        "devices": sorted({instance.device for instance in instances} - {""}),
        "model_result": result,
        "late_image_count": len(late_ids),
        "eyes": build_eye_views(
            home, exam.task, instances, evidence, result, exam_reviews, current_sign_offs
        ),
        "deliveries": exam_history.get_delivery_by_destination(session, analysis) if analysis else {},
        "revisions": revisions,
        "changes": history.list_changes(revisions[0], analysis, evidence) if analysis and revisions else [],
        "is_model_withdrawn": analysis and analysis.bundle_id in registry.list_withdrawn_bundle_ids(session),
        "trends": trend.build_trends(session, patient_history, analysis) if analysis else None,
        "list_chart_points": trend.list_chart_points,
        "former_identity_exam_ids": patient_history.former_identity_exam_ids,
        "visits": [] if is_blind else history.list_other_visits(session, exam, newest.patient_key),
    }
