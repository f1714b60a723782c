"""Accounts, reviews, the worklist, per-eye results and shadow scoring. Drops only unused schema."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_WORKLIST_PRIORITIES = {
    "fk": {"positive": 10, "indeterminate": 20, "ungradable": 20, "negative": 70},
    "glaucoma": {
        "indeterminate": 30,
        "early": 40,
        "advanced": 40,
        "glaucoma": 40,
        "ungradable": 50,
        "none": 70,
    },
}
_UNREPORTED, _CLEAR, _WITHDRAWN = 60, 70, 80


def upgrade() -> None:
    _change_tables()
    _insert_eye_results()


def _change_tables() -> None:
    op.create_table(
        "accounts",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("role", sa.String(24), nullable=False),
        sa.Column("password_hash", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
    )
    op.create_table(
        "reviews",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("exam_id", sa.Integer(), sa.ForeignKey("exams.id", ondelete="CASCADE"), nullable=False),
        sa.Column("side", sa.Text(), nullable=False),
        sa.Column("outcome", sa.String(24), nullable=False),
        sa.Column("image_ids", sa.JSON(), nullable=False),
        sa.Column("marked_frames", sa.JSON(), nullable=False),
        sa.Column("is_blind", sa.Boolean(), nullable=False),
        sa.Column("is_sampled", sa.Boolean(), nullable=False),
        sa.Column("note", sa.Text(), nullable=False),
        sa.Column("is_current", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("author", sa.Text(), nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("ix_reviews_exam_id"), "reviews", ["exam_id"])
    op.create_index(
        op.f("ix_reviews_side_exam_id"),
        "reviews",
        ["side", "exam_id"],
        unique=True,
        sqlite_where=sa.text("is_current"),
        postgresql_where=sa.text("is_current"),
    )
    op.create_table(
        "shadow_jobs",
        sa.Column(
            "revision_id", sa.Integer(), sa.ForeignKey("revisions.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("task", sa.String(24), nullable=False),
        sa.Column("attempts", sa.Integer(), server_default="0", nullable=False),
        sa.Column("available_at", sa.DateTime(), nullable=False),
    )
    op.create_table(
        "eye_results",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column(
            "analysis_id", sa.Integer(), sa.ForeignKey("analyses.id", ondelete="CASCADE"), nullable=False
        ),
        sa.Column("exam_id", sa.Integer(), sa.ForeignKey("exams.id", ondelete="CASCADE"), nullable=False),
        sa.Column("side", sa.Text(), nullable=False),
        sa.Column("task", sa.String(24), nullable=False),
        sa.Column("mode", sa.String(24), nullable=False),
        sa.Column("bundle_id", sa.Integer(), sa.ForeignKey("bundles.id"), nullable=False),
        sa.Column("outcome", sa.String(24), nullable=False),
        sa.Column("probability", sa.Double(), nullable=True),
        sa.Column("uncertainty", sa.Double(), nullable=False),
        sa.Column("is_latest", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("ix_eye_results_analysis_id"), "eye_results", ["analysis_id"])
    op.create_index(
        op.f("ix_eye_results_bundle_id_is_latest_id"), "eye_results", ["bundle_id", "is_latest", "id"]
    )
    op.create_index(op.f("ix_eye_results_exam_id"), "eye_results", ["exam_id"])
    op.create_index(
        op.f("ix_eye_results_mode_is_latest_uncertainty"), "eye_results", ["mode", "is_latest", "uncertainty"]
    )
    op.create_table(
        "eye_devices",
        sa.Column(
            "eye_id", sa.Integer(), sa.ForeignKey("eye_results.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("device", sa.Text(), primary_key=True),
        sa.Column("modality", sa.String(24), primary_key=True),
        sa.Column("pictures", sa.Integer(), nullable=False),
        sa.Column("rejected", sa.Integer(), nullable=False),
        sa.Column("distance", sa.Double(), nullable=True),
    )
    op.create_index(op.f("ix_eye_devices_device_eye_id"), "eye_devices", ["device", "eye_id"])
    op.create_table(
        "secrets",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("value", sa.Text(), nullable=False),
    )
    op.create_table(
        "drift_baselines",
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("accepted_at", sa.DateTime(), nullable=False),
    )
    op.drop_table("labels")
    op.add_column("exams", sa.Column("name_key", sa.Text(), server_default="", nullable=False))
    op.add_column("analyses", sa.Column("form", sa.Text(), server_default="float32", nullable=False))
    op.add_column("exams", sa.Column("standing", sa.Integer(), server_default="60", nullable=False))
    op.add_column("exams", sa.Column("is_reviewed", sa.Boolean(), server_default=sa.false(), nullable=False))
    op.create_index(op.f("ix_exams_is_reviewed_standing_id"), "exams", ["is_reviewed", "standing", "id"])
    with op.batch_alter_table("jobs", table_kwargs={"sqlite_autoincrement": True}) as jobs:
        jobs.drop_constraint(op.f("fk_jobs_bundle_id"), type_="foreignkey")
        jobs.drop_column("bundle_id")
        jobs.drop_column("mode")


def _insert_eye_results() -> None:
    """Backfill from each exam's latest report. Drift needs `eye_devices` rows, so it starts afterwards."""
    connection, schema = op.get_bind(), sa.MetaData()
    exams, revisions, analyses, eyes = (
        sa.Table(name, schema, autoload_with=connection)
        for name in ("exams", "revisions", "analyses", "eye_results")
    )
    latest = connection.scalars(
        sa.select(sa.func.max(analyses.c.id))
        .join(revisions)
        .group_by(revisions.c.exam_id)
        .order_by(revisions.c.exam_id)
    ).all()
    columns = analyses.c["id", "bundle_id", "results", "created_at"]
    reports = sa.select(*columns, revisions.c.exam_id, exams.c.task).select_from(
        analyses.join(revisions).join(exams)
    )
    for start in range(0, len(latest), 500):
        rows, priorities = [], []
        for report in connection.execute(reports.where(analyses.c.id.in_(latest[start : start + 500]))).all():
            rows += [_build_eye_row(report, result) for result in report.results]
            outcomes = [result["finding"]["outcome"] for result in report.results] or ["indeterminate"]
            priorities.append(
                {
                    "exam": report.exam_id,
                    "standing": min(_WORKLIST_PRIORITIES[report.task][outcome] for outcome in outcomes),
                }
            )
        if rows:
            connection.execute(eyes.insert(), rows)
        connection.execute(exams.update().where(exams.c.id == sa.bindparam("exam")), priorities)
    # Such an exam has images that its report does not cover.
    incomplete = "SELECT exam_id FROM jobs WHERE state = 'incomplete'"
    op.execute(
        f"UPDATE exams SET standing = {_UNREPORTED} WHERE standing = {_CLEAR} AND id IN ({incomplete})"
    )
    is_empty = "NOT EXISTS (SELECT 1 FROM images WHERE images.exam_id = exams.id)"
    op.execute(f"UPDATE exams SET standing = {_WITHDRAWN} WHERE {is_empty}")
    op.execute(
        f"DELETE FROM eye_results WHERE exam_id IN (SELECT id FROM exams WHERE standing = {_WITHDRAWN})"
    )


def _build_eye_row(report: sa.Row, result: dict) -> dict:
    outcome, details = result["finding"]["outcome"], result["finding"]["details"]
    if details is None or outcome == "ungradable":
        probability = None
    else:
        probability = (
            details["exam_score"] if report.task == "fk" else 1 - details["fused"]["probabilities"]["none"]
        )
    ambiguity = 0 if probability is None else min(probability, 1 - probability, 0.499)
    return {
        "analysis_id": report.id,
        "exam_id": report.exam_id,
        "side": result["eye"] or result["series_uid"] or "",
        "task": report.task,
        "mode": "active",
        "bundle_id": report.bundle_id,
        "outcome": outcome,
        "probability": probability,
        "uncertainty": ambiguity + 0.5 * (outcome == "indeterminate"),
        "is_latest": True,
        "created_at": report.created_at,
    }
