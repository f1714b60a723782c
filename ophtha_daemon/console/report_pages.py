"""Validation reports and PDF reports, embedded in console pages so that they lock like any other."""

import re
from pathlib import Path

from fastapi import APIRouter, HTTPException, Response
from markupsafe import Markup

from ophtha_daemon.console.rendering import build_security_policy
from ophtha_daemon.console.request_context import RowId, UserContext
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import RegisteredBundle

router = APIRouter()


@router.get("/models/{model_id}/reports/{stamp}")
def show_validation_report(context: UserContext, model_id: RowId, stamp: str) -> Response:
    with context.home.database.begin_read() as session:
        model = session.get(RegisteredBundle, model_id)
    if not (model and (path := find_validation_reports(context.home, model).get(stamp))):
        raise HTTPException(404, "There is no such validation report.")
    context.record_event("view validation report", model=str(model), report=stamp)
    report = Markup(path.read_text(encoding="utf-8", errors="replace"))  # `render_report` escaped its values.
    response = context.render_page("validation_report.html", model=model, report=report)
    policy = build_security_policy(style="'self' 'unsafe-inline'", img="'self' data:")
    response.headers["Content-Security-Policy"] = policy
    return response


@router.get("/exams/{exam_id}/revisions/{number}/report")
def show_pdf_page(context: UserContext, exam_id: RowId, number: RowId) -> Response:
    """The request for the embedded PDF checks that the report exists, and is audited."""
    response = context.render_page("pdf_report.html", exam_id=exam_id)
    response.headers["Content-Security-Policy"] = build_security_policy(frame="'self'")
    return response


def find_validation_reports(home: Home, model: RegisteredBundle) -> dict[str, Path]:
    """Return the reports of `train` and `validate` by file name suffix, newest first."""
    pattern = re.compile(rf"{re.escape(model.name)}-{model.version}-(held-out|\d{{8}}-\d{{6}})\.html")
    paths = (home.directory / "validation").glob("*.html")
    reports = {match[1]: path for path in paths if (match := pattern.fullmatch(path.name))}
    return dict(sorted(reports.items(), key=lambda report: -report[1].stat().st_mtime))
