"""Each author's review counts, for its purpose, and takes part in the worklist priority."""

from collections import defaultdict
from itertools import batched
from types import SimpleNamespace
from typing import Any

import sqlalchemy as sa
from alembic import op

from ophtha_daemon.models.findings import Outcome, Task
from ophtha_daemon.store.eye_results import get_eye_key, get_priority
from ophtha_daemon.store.review_rules import group_valid_reviews

revision = "0007"
down_revision = "0006"

_BATCH_SIZE = 500
_TABLES = ("exams", "reviews", "images", "events", "revisions", "analyses", "eye_results", "jobs")


def upgrade() -> None:
    op.drop_index(op.f("ix_reviews_side_exam_id"), "reviews")
    op.add_column("reviews", sa.Column("purpose", sa.String(24), server_default="clinical", nullable=False))
    op.add_column("reviews", sa.Column("displayed_outcome", sa.String(24)))
    op.add_column("exams", sa.Column("is_labelled", sa.Boolean(), server_default=sa.false(), nullable=False))
    op.create_index(op.f("ix_exams_is_labelled_standing_id"), "exams", ["is_labelled", "standing", "id"])
    connection, schema = op.get_bind(), sa.MetaData()
    tables = {name: sa.Table(name, schema, autoload_with=connection) for name in _TABLES}
    exam_ids = connection.scalars(sa.select(tables["reviews"].c.exam_id).distinct()).all()
    for batch in batched(exam_ids, _BATCH_SIZE, strict=False):
        _migrate_exams(connection, tables, batch)


def _migrate_exams(connection: sa.Connection, tables: dict[str, sa.Table], exam_ids: tuple[int, ...]) -> None:
    def group_rows(query: sa.Select[Any], exam_id: sa.Column[int]) -> dict[int, list[Any]]:
        groups = defaultdict(list)
        for row in connection.execute(query.add_columns(exam_id.label("owner")).where(exam_id.in_(exam_ids))):
            groups[row.owner].append(row)
        return groups

    exams, reviews, images, events, revisions, analyses, eyes, jobs = tables.values()
    review_rows = group_rows(sa.select(reviews).order_by(reviews.c.id), reviews.c.exam_id)
    image_query = sa.select(*images.c["id", "eye", "series_uid", "contradicted_eye"])
    image_rows = group_rows(image_query, images.c.exam_id)
    view_query = sa.select(events).where(events.c.action == "view exam").order_by(events.c.id)
    view_rows = group_rows(view_query, events.c.exam_id)
    report_query = sa.select(*analyses.c["id", "created_at", "failure"]).join(revisions)
    report_query = report_query.where(analyses.c.mode == "active").order_by(revisions.c.number)
    report_rows = group_rows(report_query, revisions.c.exam_id)
    eye_rows = group_rows(sa.select(eyes), eyes.c.exam_id)
    failed_jobs = group_rows(sa.select(jobs.c.id).where(jobs.c.state == "failed"), jobs.c.exam_id)

    review_updates, exam_updates = [], []
    for exam in connection.execute(sa.select(exams).where(exams.c.id.in_(exam_ids))).all():
        task, reports = Task(exam.task), report_rows[exam.id]
        converted = [
            _convert_review(row, view_rows[exam.id], reports, eye_rows[exam.id])
            for row in review_rows[exam.id]
        ]
        for review in {(row.side, row.author, row.purpose): row for row in converted}.values():
            review.is_current = True
        names = ("is_current", "purpose", "displayed_outcome")
        review_updates += [{"row": row.id} | {name: vars(row)[name] for name in names} for row in converted]

        ids_by_eye = defaultdict(list)
        for image in image_rows[exam.id]:
            ids_by_eye[get_eye_key(image.eye, image.series_uid, image.contradicted_eye)].append(image.id)
        groups = group_valid_reviews(converted, ids_by_eye)
        latest_eyes = [eye for eye in eye_rows[exam.id] if eye.is_latest]
        is_acknowledged = (
            groups[key].list_acknowledging(
                Outcome.INDETERMINATE if failed_jobs[exam.id] else _get_outcome(reports, latest_eyes, key)
            )
            for key in ids_by_eye
        )
        priorities = [get_priority(task, row.outcome) for group in groups.values() for row in group.reviews]
        exam_updates.append(
            {
                "row": exam.id,
                "standing": int(min([exam.standing, *priorities])),
                "is_reviewed": bool(ids_by_eye) and all(is_acknowledged),
                "is_labelled": bool(ids_by_eye) and all(groups[key].is_labelled for key in ids_by_eye),
            }
        )
    for table, updates in ((reviews, review_updates), (exams, exam_updates)):
        connection.execute(table.update().where(table.c.id == sa.bindparam("row")), updates)


def _convert_review(row: Any, views: list[Any], reports: list[Any], eyes: list[Any]) -> Any:
    """Derive the purpose from the author's last page view in the audit trail, or else from `is_blind`."""
    is_blind_page = row.is_blind
    for view in views:
        if view.author == row.author and view.created_at <= row.created_at:
            is_blind_page = view.details.get("blind", is_blind_page)
    is_label = row.is_sampled or is_blind_page
    displayed = _get_outcome(
        [report for report in reports if report.created_at <= row.created_at], eyes, row.side
    )
    # Viewing a failure report leaves a review blind. Otherwise a blind review's page had no result.
    is_displayed = not is_label and (not row.is_blind or displayed is Outcome.INDETERMINATE)
    return SimpleNamespace(
        **row._asdict()
        | {
            "eye_key": row.side,
            "outcome": Outcome(row.outcome),
            "is_current": False,
            "purpose": "labelling" if is_label else "clinical",
            "displayed_outcome": displayed.value if displayed and is_displayed else None,
        }
    )


def _get_outcome(reports: list[Any], eyes: list[Any], eye_key: str) -> Outcome | None:
    """Return the outcome for `eye_key` in the last of `reports`."""
    if not reports:
        return None
    if reports[-1].failure:
        return Outcome.INDETERMINATE
    matching = (eye for eye in eyes if (eye.analysis_id, eye.side) == (reports[-1].id, eye_key))
    return next((Outcome(eye.outcome) for eye in matching), None)
