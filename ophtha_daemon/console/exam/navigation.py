"""Moving from one exam to the next in the worklist that the user came from."""

from typing import Annotated
from urllib.parse import parse_qsl, urlencode, urlsplit

from fastapi import APIRouter, Query, Response
from fastapi.responses import RedirectResponse

from ophtha_daemon.console.request_context import RowId, UserContext
from ophtha_daemon.console.worklist import WorklistQuery
from ophtha_daemon.store import exam_history, eye_results, review_rules, reviews, worklist
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.tables import Exam

router = APIRouter()

WorklistUrl = Annotated[str, Query(alias="worklist", max_length=500)]


def build_next_url(context: UserContext, exam: Exam, worklist_url: str) -> str | None:
    """Return None unless `worklist_url`, or else the referrer, is a list of exams to review."""
    query = _parse_worklist_url(worklist_url or context.request.headers.get("Referer", ""))
    # A review can change the priority, so the URL has the position from before it.
    position = query and {"worklist": query.build_url(), "priority": exam.worklist_priority}
    return f"/exams/{exam.id}/next?{urlencode(position)}" if position else None


@router.get("/exams/{exam_id}/next")
def open_next_exam(
    context: UserContext, exam_id: RowId, worklist_url: WorklistUrl, priority: int, saved: bool = False
) -> Response:
    """With `saved`, return to `exam_id` if it still needs attention. After the last exam, open the list."""
    query = _parse_worklist_url(worklist_url) or WorklistQuery()
    groups = [query.priorities]
    if query.order == "pressing":
        groups = [[key for key in query.priorities if key == priority]]
        groups += [[key] for key in query.priorities if key > priority]
    exam_filter = worklist.WorklistFilter(False, query.task or None, query.days, "")
    with context.home.database.begin_read() as session:
        if saved and describe_open_issue(session, exam_id):
            next_id: int | None = exam_id
        else:
            next_id = worklist.find_next_exam_id(session, exam_filter, groups, exam_id)
    list_url = query.build_url()
    return RedirectResponse(
        f"/exams/{next_id}?{urlencode({'worklist': list_url})}" if next_id else list_url, 303
    )


def describe_open_issue(session: Session, exam_id: int) -> str:
    """Return what the author of a clinical review must know before leaving the exam, or an empty string."""
    ids_by_eye = eye_results.group_image_ids_by_eye(session, exam_id)
    eyes = review_rules.group_valid_reviews(reviews.list_reviews(session, exam_id), ids_by_eye)
    if any(eye.is_disputed for eye in eyes.values()):
        return "Its reviewers disagree; each review is shown below."
    exam = exam_history.find_exam(session, exam_id)
    if exam and not exam.is_reviewed:
        return "It stays on the worklist until all its images and results are reviewed, or signed again."
    return ""


def _parse_worklist_url(url: str) -> WorklistQuery | None:
    try:
        parts = urlsplit(url)
        query = WorklistQuery.model_validate(dict(parse_qsl(parts.query)))
    except ValueError:
        return None
    return query if parts.path == "/" and query.review == "open" and not query.search else None
