"""Messages to the health record."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def _build_foreign_key(column: str, target: str) -> sa.ForeignKeyConstraint:
    name = op.f(f"fk_record_messages_{column}")
    return sa.ForeignKeyConstraint([column], [target], name=name, ondelete="CASCADE")


def upgrade() -> None:
    op.create_table(
        "record_messages",
        sa.Column("object_id", sa.Integer(), nullable=False),
        sa.Column("exam_id", sa.Integer(), nullable=False),
        sa.Column("order_id", sa.Text(), nullable=False),
        sa.Column("status", sa.String(length=24), nullable=False),
        sa.Column("content", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("restored_at", sa.DateTime(), nullable=True),
        _build_foreign_key("object_id", "report_objects.id"),
        _build_foreign_key("exam_id", "exams.id"),
        sa.PrimaryKeyConstraint("object_id", name=op.f("pk_record_messages")),
    )
    for column in ("exam_id", "order_id"):
        op.create_index(op.f(f"ix_record_messages_{column}"), "record_messages", [column])
