"""The operations page: queue, peers, holds and failures. Its actions match the CLI commands."""

from typing import Annotated

from fastapi import APIRouter, Form, Query, Response

from ophtha_daemon.analysis.hold_resolution import resolve_and_compare_visits
from ophtha_daemon.console.exam_table import build_entries
from ophtha_daemon.console.request_context import AdminContext, RowId, UserContext
from ophtha_daemon.intake import holds
from ophtha_daemon.intake.reprocessing import Selection, reprocess_exams
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.monitoring.exam_queries import ExamFilter, list_unassigned_instances
from ophtha_daemon.monitoring.model_errors import list_model_errors
from ophtha_daemon.monitoring.status import get_status
from ophtha_daemon.reports.messages import format_count
from ophtha_daemon.store import removals, worklist
from ophtha_daemon.store.capacity import is_disk_low
from ophtha_daemon.store.error_messages import explain_job_error
from ophtha_daemon.store.holds import list_reopenable_holds
from ophtha_daemon.store.queue import release_old_exams

PAGE_PATH = "/operations"
_DEFAULT_ROW_COUNT, _MAX_ROW_COUNT = 20, 100_000
_MAX_REMOVAL_COUNT = 500
"""Starlette accepts a form of 1,000 fields at most."""

router = APIRouter(prefix=PAGE_PATH)


@router.get("")
def show_operations_page(
    context: UserContext, limit: Annotated[int, Query(ge=1, le=_MAX_ROW_COUNT)] = _DEFAULT_ROW_COUNT
) -> Response:
    """`limit` applies to each list. One more row is read, to determine whether a list continues."""
    with context.home.database.begin_read() as session:
        status = get_status(session, context.home.settings)
        model_errors = list_model_errors(session, context.home)
        errors = worklist.get_job_errors(session, limit + 1)
        entries = build_entries(session, list(errors))
        open_removals = removals.list_open_removals(session, _MAX_REMOVAL_COUNT)
        removal_count = removals.count_open_removals(session)
        open_holds = holds.describe_open_holds(session, limit + 1)
        resolved_holds = list_reopenable_holds(session, limit + 1)
        skipped_images = list_unassigned_instances(session, ExamFilter(limit=limit + 1))["skipped"][::-1]
    context.record_event(
        "view operations",
        exams=sorted({exam.id for exam in list(errors)[:limit]} | {row.exam_id for row in open_removals}),
        holds=[hold["id"] for hold in open_holds[:limit]] + [hold.id for hold, *_ in resolved_holds[:limit]],
        images=[image["id"] for image in skipped_images[:limit]],
    )
    return context.render_page(
        "operations.html",
        limit=limit,
        next_limit=min(5 * limit, _MAX_ROW_COUNT),
        status=status,
        model_errors=model_errors,
        failures=[(entry, explain_job_error(errors[entry.exam])) for entry in entries],
        holds=open_holds,
        resolved_holds=resolved_holds,
        skipped_images=skipped_images,
        is_disk_low=is_disk_low(context.home),
        free_gigabytes=context.home.spool.get_disk_space()[0] / 2**30,
        removals=open_removals,
        removal_count=removal_count,
    )


@router.post("/holds/{hold_id}/resolve")
def resolve_hold(context: AdminContext, hold_id: RowId, keep: Annotated[holds.Keep, Form()]) -> Response:
    with context.home.database.begin_write() as session:
        outdated = resolve_and_compare_visits(session, hold_id, keep)
    notice = f"Hold {hold_id} is resolved. Each exam that changed is reported again."
    notice += "" if outdated else " It adds no report to remove from the PACS."
    return context.build_redirect(PAGE_PATH, notice)


@router.post("/outdated-reports/dismiss")
def confirm_report_removal(context: AdminContext, report: Annotated[list[int], Form()]) -> Response:
    """Confirm only the removal IDs in `report`: others may have been added since the page was loaded."""
    with context.home.database.begin_write() as session:
        removals.confirm_removals(session, report)
    return context.build_redirect(PAGE_PATH)


@router.post("/holds/{hold_id}/reopen")
def reopen_hold(context: AdminContext, hold_id: RowId) -> Response:
    with context.home.database.begin_write() as session:
        images = format_count(holds.reopen_hold(session, hold_id), "image")
    return context.build_redirect(PAGE_PATH, f"Brought back {images}, as the new side of a new hold.")


@router.post("/release")
def release_exams(context: AdminContext, number: Annotated[int, Form(ge=1, le=2**31 - 1)]) -> Response:
    with context.home.database.begin_write() as session:
        exam_count = release_old_exams(session, number)
    return context.build_redirect(PAGE_PATH, f"Released {format_count(exam_count, 'old exam')}.")


@router.post("/failed/reprocess")
def reprocess_failed(context: AdminContext) -> Response:
    return _reprocess_selection(context, Selection(failed=True))


@router.post("/exams/{exam_id}/reprocess")
def reprocess_exam(context: AdminContext, exam_id: RowId) -> Response:
    return _reprocess_selection(context, Selection(exam=exam_id))


def _reprocess_selection(context: AdminContext, selection: Selection) -> Response:
    result = reprocess_exams(context.home, selection, dry_run=False)
    queued = f"Queued {format_count(len(result.queued), 'exam')}."
    if result.incomplete:
        exams = format_count(len(result.incomplete), "exam")
        missing = f"Images are missing from {exams}: have them sent again."
        raise OphthaError(" ".join((queued, missing, *result.error_messages)))
    return context.build_redirect(PAGE_PATH, queued)
