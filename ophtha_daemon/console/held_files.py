"""The page of held and skipped files from watched directories. Its actions match `ophtha watch`."""

import datetime
from collections.abc import Collection
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Response
from pydantic import BaseModel, model_validator

from ophtha_daemon.console.request_context import RequestContext, RowId, UserContext
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Modality
from ophtha_daemon.monitoring.watch_status import describe_directories, describe_unsent_images
from ophtha_daemon.reports.messages import format_count, format_person_name
from ophtha_daemon.store import watched_files
from ophtha_daemon.watch import assignment

PAGE_PATH = "/files"
_MAX_ROWS = 50

router = APIRouter(prefix=PAGE_PATH)


class FileSelection(BaseModel):
    """Either the checked files or, for a large group, the number of files that the page showed."""

    file: list[int] = []
    file_count: int | None = None


class AssignmentForm(FileSelection):
    patient_id: str
    patient_name: str = ""
    birth_date: datetime.date | None = None
    issuer: str = ""
    date: datetime.date | None = None
    eye: Literal["R", "L"] | None = None
    modality: Literal["fundus", "ivcm"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_fields(cls, values: dict) -> dict:
        return {name: value for name, value in values.items() if value != ""}


@router.get("")
def show_files_page(context: UserContext) -> Response:
    return _render_page(context)


@router.post("/{group_id}/assign")
def assign_files(context: UserContext, group_id: RowId, form: Annotated[AssignmentForm, Form()]) -> Response:
    values = form.model_dump(exclude={"file", "file_count", "modality"})
    stated = assignment.Assignment(**values, modality=Modality(form.modality) if form.modality else None)
    try:
        file_ids = _get_file_ids(context, group_id, form)
        patient, count, outdated = assignment.assign_files(context.home, group_id, file_ids, stated)
    except OphthaError as error:
        response = _render_page(context, str(error), {group_id: form.model_dump(exclude_none=True)})
        response.status_code = 400
        return response
    name = format_person_name(patient.patient_name)
    notice = f"Assigned {format_count(count, 'file')} to {name or 'patient'} ({patient.patient_id})."
    notice += " Earlier reports or images must be removed from the PACS: see Operations." * bool(outdated)
    return context.build_redirect(PAGE_PATH, notice)


@router.post("/{group_id}/dismiss")
def dismiss_files(context: UserContext, group_id: RowId, form: Annotated[FileSelection, Form()]) -> Response:
    count = assignment.dismiss_files(context.home, group_id, _get_file_ids(context, group_id, form))
    return context.build_redirect(PAGE_PATH, f"Dismissed {format_count(count, 'file')}.")


def _get_file_ids(context: RequestContext, group_id: int, form: FileSelection) -> Collection[int]:
    """Return no IDs for the entire group. A file that arrived after the page was shown is never included."""
    with context.home.database.begin_read() as session:
        held_ids = [file.id for file, _ in watched_files.list_held_files(session, [group_id])]
    if not (file_ids := form.file or held_ids[: max(0, form.file_count or 0)]) and held_ids:
        raise OphthaError("No file is selected.")
    return () if sorted(file_ids) == held_ids else file_ids


def _render_page(context: RequestContext, error: str = "", entered: dict | None = None) -> Response:
    with context.home.database.begin_read() as session:
        groups = assignment.describe_held_groups(session, _MAX_ROWS)
        skipped = assignment.describe_skipped_files(session, _MAX_ROWS)
        directories = describe_directories(session, context.home.settings)
        unsent_images = describe_unsent_images(session)
    context.record_event("view files", groups=[group["group"] for group in groups])
    return context.render_page(
        "held_files.html",
        groups=groups,
        skipped=skipped,
        directories=directories,
        unsent_images=unsent_images,
        error=error,
        entered=entered or {},
    )
