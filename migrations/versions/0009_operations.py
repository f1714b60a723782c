"""Removal records, erased studies, model load errors, and the times of delivery errors and resolutions."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

_READ_ERROR = "its file in the spool cannot be read"


def upgrade() -> None:
    op.add_column(
        "deliveries", sa.Column("unstored_attempts", sa.Integer(), nullable=False, server_default="0")
    )
    op.add_column("deliveries", sa.Column("failed_at", sa.DateTime()))
    op.add_column("holds", sa.Column("resolved_at", sa.DateTime()))
    op.add_column("model_loads", sa.Column("error", sa.Text(), nullable=False, server_default=""))
    op.create_table(
        "erased_studies",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_erased_studies")),
    )
    removals = op.create_table(
        "removals",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("exam_id", sa.Integer(), nullable=False),
        sa.Column("destination", sa.Text(), nullable=False),
        sa.Column("object_type", sa.Text(), nullable=False),
        sa.Column("study_uid", sa.Text(), nullable=False),
        sa.Column("sop_instance_uid", sa.Text(), nullable=False),
        sa.Column("is_confirmed", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(
            ["exam_id"], ["exams.id"], name=op.f("fk_removals_exam_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_removals")),
        sa.UniqueConstraint(
            "sop_instance_uid", "destination", name=op.f("uq_removals_sop_instance_uid_destination")
        ),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("ix_removals_exam_id"), "removals", ["exam_id"])
    op.bulk_insert(removals, _list_removals(op.get_bind()))
    # Earlier releases appended a code location to this message.
    statement = sa.text("UPDATE deliveries SET error = :message WHERE error LIKE :message || ':%'")
    op.execute(statement.bindparams(message=_READ_ERROR))


def _list_removals(connection: sa.Connection) -> list[dict[str, object]]:
    """Every attempt counts as transmitted: earlier releases did not record whether it connected."""
    query = sa.text("SELECT details FROM events WHERE action = 'confirm removal from the PACS'")
    events = connection.scalars(query.columns(details=sa.JSON))
    confirmed_ids = {report_id for details in events for report_id in details["reports"]}
    exam_ids = {row.id: row.exam_id for row in connection.execute(sa.text("SELECT id, exam_id FROM images"))}
    query = sa.text(
        "SELECT d.exam_id, d.destination, o.id, o.kind, o.study_uid, o.sop_instance_uid, r.image_ids, "
        "a.id IN (SELECT analysis_id FROM prior_references WHERE is_withdrawn) AS is_quoting "
        "FROM deliveries d JOIN report_objects o ON o.id = d.object_id "
        "JOIN analyses a ON a.id = o.analysis_id JOIN revisions r ON r.id = a.revision_id "
        "WHERE d.attempts > 0 ORDER BY d.id"
    )
    return [
        {
            "exam_id": row.exam_id,
            "destination": row.destination,
            "object_type": row.kind,
            "study_uid": row.study_uid,
            "sop_instance_uid": row.sop_instance_uid,
            "is_confirmed": row.id in confirmed_ids,
        }
        for row in connection.execute(query.columns(image_ids=sa.JSON))
        if row.is_quoting or any(exam_ids.get(image_id) != row.exam_id for image_id in row.image_ids)
    ]
